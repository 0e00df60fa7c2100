"""The errors that callers see.

CodeAgentError
├── ConfigError         the call is wrong; raised before any work
├── UnsupportedError    this adapter or machine cannot honour an option; raised before any work
├── TaskError           why a task failed; it is `Result.error`
└── ConflictError       a patch no longer fits the files; nothing was changed
"""

import difflib
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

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


class Setting(NamedTuple):
    """An option that a message names, perhaps with a value. The command line shows its flag instead."""

    option: str
    """Such as `max_turns` or `tools.deny`."""
    value: str | bool | None = None

    def __str__(self) -> str:
        section, dot, key = self.option.partition(".")
        if self.value is None:
            return self.option
        value = f'"{self.value}"' if isinstance(self.value, str) else self.value
        return f'{section}={{"{key}": [{value}]}}' if dot else f"{self.option}={value}"


class Advice(NamedTuple):
    """What a Python caller can do about an error, where the command line has another way."""

    kind: Literal["approver", "api_key", "local_model", "binary", "per_adapter", "per_agent", "repo_url"]
    text: str

    def __str__(self) -> str:
        return self.text


Part = str | Setting | Advice


class CodeAgentError(Exception):
    """The root of every error that this package raises.

    Its message is given in `parts`. Another error among them stands for that one's parts.
    """

    def __init__(self, *parts: "Part | CodeAgentError") -> None:
        self.parts: tuple[Part, ...] = tuple(
            part for each in parts for part in (each.parts if isinstance(each, CodeAgentError) else [each])
        )
        self.message = "".join(map(str, self.parts))
        super().__init__(self.message)

    @property
    def options(self) -> tuple[str, ...]:
        """The options that the message names. For a limit that was reached, it is that limit's."""
        return tuple(dict.fromkeys(part.option for part in self.parts if isinstance(part, Setting)))


class ConfigError(CodeAgentError):
    """An option, a config file or the credentials are wrong."""


class UnsupportedError(CodeAgentError):
    """An option cannot be honoured here, and is refused rather than ignored."""


class TaskError(CodeAgentError):
    """Why a task failed. The message says what to do next."""

    def __init__(self, code: ErrorCode, *parts: Part, status: int | None = None) -> None:
        super().__init__(*parts)
        self.args = (code, self.message)
        self.code: ErrorCode = code
        self.status = status
        """The model server's HTTP status, if it gave one."""

    def edited(self, edit: Callable[[str], str]) -> "TaskError":
        """A copy with no traceback or cause, and with `edit` applied to its text."""
        parts = (edit(part) if isinstance(part, str) else part for part in self.parts)
        return TaskError(self.code, *parts, status=self.status)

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


def unknown(kind: Part, name: str, known: Iterable[str], where: Part = "") -> ConfigError:
    """The error for a misspelt name, with the nearest valid one."""
    names = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    advice = f"use one of {', '.join(names.values())}." if names else "none is accepted there."
    if nearest:
        advice = f'did you mean "{names[nearest[0]]}"?'
    return ConfigError("Unknown ", kind, f' "{name}"', " in " if where else "", where, f"; {advice}")
