"""What a task's commands may see of their worker: its variables and its files."""

import os
import re
from collections.abc import Sequence

from code_agent.errors import ConfigError
from code_agent.permissions.protected import is_model_key
from code_agent.permissions.rules import exact_rule

USUAL_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG(UAGE)?|LC_[A-Z]+|XDG_[A-Z]+_HOME|(DY)?LD_LIBRARY_PATH"
    r"|SSL_CERT_(FILE|DIR)|VIRTUAL_ENV|CONDA_PREFIX|(JAVA|CARGO|RUSTUP)_HOME|GO(PATH|ROOT)|PYENV_ROOT|NVM_DIR"
    r"|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)"
)
"""The variables that programs need to run at all. Commands get no others, unless they are shared."""
NO_GIT_CONFIG = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
"""Git fails on a config that it cannot read."""

# Git's `insteadOf` and `extraHeader` often hold a token.
_OWN_PATHS = (
    *("~/.config/temporalio", "~/Library/Application Support/temporalio", "~/.config/fsspec"),
    *("~/.gitconfig", "~/.config/git/config", "/etc/gitconfig"),
)
_NAMED_BY = (
    *("TEMPORAL_CONFIG_FILE", "TEMPORAL_TLS_CLIENT_KEY_PATH", "FSSPEC_CONFIG_DIR"),
    *("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"),
)


def shared_variables(names: Sequence[str]) -> dict[str, str]:
    """Raises ConfigError."""
    for name in names:
        if name not in os.environ or is_model_key(name):
            why = "it is a model's key" if name in os.environ else "it is not set"
            raise ConfigError(f"The variable {name} cannot be shared with tasks: {why}.")
    return {name: os.environ[name] for name in names}


def hiding_rules(hidden: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Deny rules for these paths, and for the settings of Temporal, git and the storage."""
    named = filter(None, map(os.environ.get, _NAMED_BY))
    paths = (os.path.realpath(os.path.expanduser(path)) for path in (*hidden, *_OWN_PATHS, *named))
    return [exact_rule("Read", path) for path in paths if os.path.exists(path) and path != os.devnull]
