"""Vertex AI's project and login. The login is always a file: no metadata server is asked."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from code_agent.adapter import AccountRefused, Auth, ConfigError, check_login
from code_agent_native.providers import Route

_FILE = "GOOGLE_APPLICATION_CREDENTIALS"


@dataclass(frozen=True, slots=True)
class Vertex:
    url: str
    """That of the project's location."""
    file: Path | None = None
    source: str = ""


def find_vertex(target: Route, auth: Auth, env: Mapping[str, str], *, keyed: bool) -> Vertex:
    """With an API key, the project is the key's own."""
    if keyed:
        return Vertex(target.base_url)
    variables = {**os.environ, **env}
    project = variables.get("GOOGLE_CLOUD_PROJECT", "").strip()
    location = variables.get("GOOGLE_CLOUD_LOCATION", "").strip() or "global"
    if not re.fullmatch(r"[\w.:-]+", project):
        raise ConfigError("Vertex AI needs a project. Set GOOGLE_CLOUD_PROJECT to its id.")
    if not re.fullmatch(r"[a-z0-9-]+", location):
        raise ConfigError('GOOGLE_CLOUD_LOCATION must be a location, such as "global" or "us-central1".')
    base_url = target.base_url
    if target.official and location != "global":
        host = f"aiplatform.{location}.rep" if location in ("us", "eu") else f"{location}-aiplatform"
        base_url = f"https://{host}.googleapis.com/v1"
    url = f"{base_url}/projects/{project}/locations/{location}"
    # An address is completed with the API's version, which the caller need not have listed.
    listed = [each.rstrip("/").removesuffix("/v1") for each in auth.send_login_to]
    if target.base_url.removesuffix("/v1") not in listed:
        if not (target.at_home or target.address_in_env):
            return Vertex(url)
        check_login("the Google login", target.base_url, r"[\w.-]+\.googleapis\.com", auth)
    if env.get(_FILE) == "":
        raise AccountRefused(f"{_FILE} in env is empty. Name a file, or leave the variable out.")
    named = variables.get(_FILE)
    gcloud = Path(variables.get("CLOUDSDK_CONFIG") or "~/.config/gcloud").expanduser()
    file = Path(named) if named else gcloud / "application_default_credentials.json"
    if not os.path.isfile(file):
        raise ConfigError(
            f"Vertex AI has no credentials: there is no file {file}. "
            f"Set {_FILE}, or run: gcloud auth application-default login"
        )
    return Vertex(url, file, _FILE if named else "the gcloud login")
