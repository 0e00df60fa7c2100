"""Vertex AI's project and login. The login is always a file: no metadata server is asked."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from code_agent.errors import ConfigError
from code_agent_native.providers import Route

_FILE = "GOOGLE_APPLICATION_CREDENTIALS"


@dataclass(frozen=True, slots=True)
class Vertex:
    url: str
    """That of the project's location."""
    file: Path | None = None
    source: str = ""


def find_vertex(target: Route, *, keyed: bool) -> Vertex:
    """With an API key, the project is the key's own."""
    if keyed:
        return Vertex(target.base_url)
    project = os.environ.get("GOOGLE_CLOUD_PROJECT", "").strip()
    location = os.environ.get("GOOGLE_CLOUD_LOCATION", "").strip() or "global"
    if not re.fullmatch(r"[\w.:-]+", project):
        raise ConfigError("Vertex AI needs a project. Set GOOGLE_CLOUD_PROJECT to its id.")
    if not re.fullmatch(r"[a-z0-9-]+", location):
        raise ConfigError('GOOGLE_CLOUD_LOCATION must be a location, such as "global" or "us-central1".')
    base_url = target.base_url
    if target.official and location != "global":
        host = f"aiplatform.{location}.rep" if location in ("us", "eu") else f"{location}-aiplatform"
        base_url = f"https://{host}.googleapis.com/v1"
    url = f"{base_url}/projects/{project}/locations/{location}"
    if not target.at_home:
        return Vertex(url)
    named = os.environ.get(_FILE)
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or "~/.config/gcloud").expanduser()
    file = Path(named) if named else gcloud / "application_default_credentials.json"
    if not os.path.isfile(file):
        raise ConfigError(
            f"Vertex AI has no credentials: there is no file {file}. "
            f"Set {_FILE}, or run: gcloud auth application-default login"
        )
    return Vertex(url, file, _FILE if named else "the gcloud login")
