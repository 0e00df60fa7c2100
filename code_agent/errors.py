"""The errors that callers see.

CodeAgentError
├── ConfigError         the call is wrong; raised before any work
├── UnsupportedError    this adapter or machine cannot honour an option; raised before any work
├── TaskError           why a task failed; it is `Result.error`
└── ConflictError       a patch no longer fits the files; nothing was changed
"""

import difflib
from collections.abc import Iterable, Sequence
from typing import Literal

ErrorCode = Literal[
    "auth",
    "rate_limit",
    "quota",
    "unavailable",
    "context_overflow",
    "bad_request",
    "limit",
    "timeout",
    "invalid_output",
    "mcp",
    "crashed",
    "internal",
]


class CodeAgentError(Exception):
    """The root of every error that this package raises."""


class ConfigError(CodeAgentError):
    """An option, a config file or the credentials are wrong."""


class UnsupportedError(CodeAgentError):
    """An option cannot be honoured here, and is refused rather than ignored."""


class TaskError(CodeAgentError):
    """Why a task failed. The message says what to do next."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code: ErrorCode = code
        self.message = message

    @property
    def retryable(self) -> bool:
        """Whether the same request may succeed later."""
        return self.code in ("rate_limit", "unavailable")

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class ConflictError(CodeAgentError):
    """Applying a patch would overwrite later edits to `files`."""

    def __init__(self, message: str, files: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.files = list(files)


def unknown(kind: str, name: str, known: Iterable[str], where: str = "") -> ConfigError:
    """The error for a misspelt name, with the nearest valid one."""
    names = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    advice = f"use one of {', '.join(names.values())}." if names else "none is accepted there."
    if nearest:
        advice = f'did you mean "{names[nearest[0]]}"?'
    return ConfigError(f'Unknown {kind} "{name}"{where and " in " + where}; {advice}')
