"""Access tokens for Vertex AI, from a credentials file. Everything here blocks."""

import json
import threading
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx2
from google.auth import exceptions
from google.auth.impersonated_credentials import Credentials as Impersonated
from google.oauth2 import credentials, service_account

from code_agent.adapter import ConfigError
from code_agent_native.failures import Failure
from code_agent_native.pools import tls_context

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# Not `google.auth.default`, nor external accounts: they ask metadata servers and run programs.
_KINDS: dict[str, Any] = {
    "service_account": service_account.Credentials.from_service_account_info,
    "authorized_user": credentials.Credentials.from_authorized_user_info,
    "impersonated_service_account": Impersonated.from_impersonated_service_account_info,
}
_refreshing = threading.Lock()


def load(file: Path) -> Any:
    """The file's login, which keeps its token until the file changes."""
    try:
        return _load(file, file.stat().st_mtime_ns)
    except (OSError, ValueError, LookupError, TypeError, exceptions.GoogleAuthError):
        # Not chained: the cause may quote the file.
        raise ConfigError(
            f"{file} is not a readable service account key or gcloud login. "
            "Download the key again, or run: gcloud auth application-default login"
        ) from None


@lru_cache(maxsize=16)
def _load(file: Path, changed: int) -> Any:
    info = json.loads(file.read_bytes())
    # A user's login has the scopes that they granted; asking for others is refused.
    return _KINDS[info["type"]](info, scopes=None if info["type"] == "authorized_user" else _SCOPES)


def authorize(file: Path) -> dict[str, str]:
    """A request's headers, with a fresh token."""
    headers: dict[str, str] = {}
    try:
        login = load(file)
        with _refreshing:
            if not login.valid:
                login.refresh(_request)
            login.apply(headers)
    except (ConfigError, exceptions.GoogleAuthError) as error:
        status = 503 if getattr(error, "retryable", False) else 401
        raise Failure(f"Google gave no access token: {error.args[0]}", status) from None
    return headers


def _request(
    url: str, method: str = "GET", body: bytes | None = None, headers: Any = None, **_: Any
) -> object:
    response = httpx2.request(method, url, content=body, headers=headers, timeout=20, verify=tls_context())
    return SimpleNamespace(status=response.status_code, headers=response.headers, data=response.content)
