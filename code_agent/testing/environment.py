"""A whole process environment that holds no real credential."""

import os
from pathlib import Path

from code_agent.testing.model import ScriptedModel

_FROM_HOST = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TMPDIR", "TZ", "LD_LIBRARY_PATH", "CODE_AGENT_BWRAP")
_FOLDERS = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "CODE_AGENT_HOME": ".code-agent",
}
_FIXED = {
    "NO_PROXY": "127.0.0.1,localhost,::1",
    "no_proxy": "127.0.0.1,localhost,::1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    # Cloud SDKs that find no credentials would otherwise ask the machine's metadata service.
    "AWS_EC2_METADATA_DISABLED": "true",
    "METADATA_SERVER_DETECTION": "none",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "Scripted Model",
    "GIT_AUTHOR_EMAIL": "scripted@example.invalid",
    "GIT_COMMITTER_NAME": "Scripted Model",
    "GIT_COMMITTER_EMAIL": "scripted@example.invalid",
}


def built_environment(model: ScriptedModel, home: str | os.PathLike[str]) -> dict[str, str]:
    """The whole environment for a run against `model`. `home` is a throwaway folder, made if missing."""
    root = Path(home).absolute()
    folders = {name: root / folder for name, folder in _FOLDERS.items()}
    for folder in folders.values():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return {
        "PATH": os.defpath,
        "LANG": "C.UTF-8",
        **{name: os.environ[name] for name in _FROM_HOST if name in os.environ},
        "HOME": str(root),
        **{name: str(folder) for name, folder in folders.items()},
        **_FIXED,
        **model.env,
    }
