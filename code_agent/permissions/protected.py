"""What `strict` and `auto` keep from the model, without any rule."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from code_agent.programs import state_folder

_STORES = """
.ssh .aws .azure .gnupg .kube .netrc .git-credentials .pgpass .pypirc .npmrc .vault-token .password-store
.docker/config.json .cargo/credentials.toml .terraform.d/credentials.tfrc.json .cache/huggingface/token
.config/gcloud .config/gh .config/git/credentials .config/code-agent .local/share/keyrings Library/Keychains
.claude .claude.json .claude/.credentials.json .codex .codex/auth.json
""".split()  # noqa: SIM905
_TOPS = {name.partition("/")[0] for name in _STORES}
_MOVED_STORES = """
CLAUDE_CONFIG_DIR CODEX_HOME CODE_AGENT_CONFIG AWS_SHARED_CREDENTIALS_FILE GOOGLE_APPLICATION_CREDENTIALS
KUBECONFIG GNUPGHOME GH_CONFIG_DIR CLOUDSDK_CONFIG
""".split()  # noqa: SIM905

_MODEL_KEY = re.compile(
    r"(ANTHROPIC|CLAUDE_CODE|OPENAI|CODEX|GEMINI|DEEPSEEK|GROQ|MISTRAL)_\w*(KEY|TOKEN|HEADERS)"
)
_SECRET = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|TOKEN(?!IZER)|(API|ACCESS|PRIVATE)KEY"
    r"|(^|_)(KEYS?|PASS|PAT|AUTH|AUTHORIZATION|COOKIE|DSN|JWT|WEBHOOK)(_|$)|_PWD$|(DATABASE|DB)_UR[LI]"
    r"|CONNECTION_STRING",
    re.I,
)
_GIT_SETTING = re.compile(r"GIT_CONFIG_KEY_\d+")  # git refuses to start when one of these is missing

MIN_KEY_LENGTH = 12
"""A shorter key is a placeholder such as `ollama`, and also occurs in text that is no secret."""


def credential_stores(folders: Sequence[Path], more: Sequence[Path] = ()) -> list[Path]:
    """The well-known places of secrets, but for one that the caller put a workspace in."""
    home = os.path.join(os.path.realpath(Path.home()), "")
    # Each task's start waits for this, and only what exists can be a link.
    there = {top for top in _TOPS if os.path.lexists(home + top)}
    real = [
        os.path.realpath(home + name) if name.partition("/")[0] in there else home + name for name in _STORES
    ]
    moved = [Path(place) for name in _MOVED_STORES if (place := os.environ.get(name))]
    real += (os.path.realpath(place) for place in (state_folder(), *more, *moved))
    holding = {str(each) for folder in folders for each in (folder, *folder.parents)}
    return [Path(place) for place in dict.fromkeys(real) if place not in holding]


def inherited_variables(host: Mapping[str, str], *, secrets: bool, keys: Sequence[str]) -> dict[str, str]:
    """The host's variables that commands get. A model's key is never among them, under any name."""
    return {
        name: value
        for name, value in host.items()
        if not _MODEL_KEY.fullmatch(name)
        and not any(key in value for key in keys)
        and (secrets or not _SECRET.search(name) or _GIT_SETTING.fullmatch(name))
    }
