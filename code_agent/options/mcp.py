"""The `mcp` option: which servers to use, and which of their tools."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from code_agent.options.file import read_config
from code_agent.options.section import Amount, Section

WORKSPACE = "${workspaceFolder}"
"""Stands for the task's workspace in `command`, `args`, `env` and `cwd`."""

_ID = re.compile(r"[^\s.*()]+( [^\s.*()]+)*")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_KEYS = ("servers", "mcpServers", "mcp_servers", "allow_tools", "allowTools")
_MIN_SECRET = 6  # a shorter value, such as `1` or `debug`, also occurs in text that is no secret


class Server(Section):
    """One MCP server: a `command` to start, or a `url` to connect to."""

    id: str
    transport: Literal["stdio", "http", "sse"] = "stdio"
    # A URL or an argument may hold an expanded variable.
    url: str | None = Field(default=None, repr=False)
    headers: dict[str, SecretStr] = {}
    command: str | None = None
    args: list[str] = Field(default=[], repr=False)
    env: dict[str, SecretStr] = {}
    cwd: Path | None = None
    """By default this program's folder: in the untrusted repo, `npx` or `python -m` would run its code."""
    optional: bool = False
    timeout: Amount = 300
    """Seconds for each call."""
    startup_timeout: Amount = 60

    @model_validator(mode="before")
    @classmethod
    def _spellings(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        values = {key: value for key, value in given.items() if value is not None}
        spelt = [values.pop(key) for key in ("transport", "type") if key in values]
        named = {re.sub(r"^streamable[-_]?http$", "http", str(each).lower()) for each in spelt}
        if len(named) > 1:
            raise ValueError(
                f'the server "{values.get("id")}" has a type and a different transport; keep one'
            )
        url = str(values.get("url", "")).partition("?")[0].rstrip("/")
        inferred = "sse" if url.endswith("/sse") else "http" if "url" in values else "stdio"
        return {**values, "transport": named.pop() if named else inferred}

    @field_validator("headers", "env", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {
            name: str(value) if type(value) in (int, float) or isinstance(value, Path) else value
            for name, value in given.items()
        }

    @field_validator("command", "args", mode="before")
    @classmethod
    def _paths(cls, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [cls._paths(each) for each in given]
        return str(given) if isinstance(given, Path) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (_ID.fullmatch(self.id) and self.id.isprintable()):
            raise ValueError(
                f"{self.id!r} cannot be a server's id, since its tools are called id.tool; "
                "give it a name without . * ( or )"
            )
        if problem := self._contradiction() or self._bad_text():
            raise ValueError(f'the server "{self.id}" {problem}')
        return self

    def _contradiction(self) -> str | None:
        if self.url and self.command:
            return "has both a command and a url; keep one"
        if not self.url and not self.command:
            return "needs a command or a url"
        foreign = ("url", "headers") if self.transport == "stdio" else ("command", "args", "env", "cwd")
        if name := next((name for name in foreign if getattr(self, name)), None):
            return f"has {name}, which the {self.transport} transport does not use; remove it"
        return None

    def _bad_text(self) -> str | None:
        if self.url and not _is_url(self.url):
            return "needs a url such as https://example.com/mcp"
        for name, secret in self.headers.items():
            value = secret.get_secret_value().strip()
            if not _HEADER_NAME.fullmatch(name):
                return "has a header whose name is empty, or holds a space, a colon or the like"
            if not (value.isascii() and value.isprintable()):
                return f"has a header {name} that is not one line of ASCII text"
        if any(not name or "=" in name for name in self.env):
            return "has a variable whose name is empty or holds ="
        values = [value.get_secret_value() for value in self.env.values()]
        if "\0" in "".join([self.command or "", *self.args, *self.env, *values, str(self.cwd)]):
            return "has a NUL in its command, args, env or cwd"
        return None

    def placed(self, workspace: Path) -> Self:
        """The server as it is started for a task in `workspace`. Equal servers can share a process."""
        if self.command is None:
            return self

        def fill(text: str) -> str:
            return text.replace(WORKSPACE, str(workspace))

        update = {
            "command": os.path.expanduser(fill(self.command)),
            "args": [fill(each) for each in self.args],
            "env": {name: SecretStr(fill(value.get_secret_value())) for name, value in self.env.items()},
            "cwd": Path(os.path.expanduser(fill(str(self.cwd or ".")))).absolute(),
        }
        return self.model_copy(update=update)

    def conceal(self, text: str) -> str:
        """The text without the values of `headers` and `env`, or the URL's query and password."""
        values = [secret.get_secret_value().strip() for secret in self.headers.values()]
        values += [value.partition(" ")[2] for value in values]  # the token of `Bearer token`
        values += [secret.get_secret_value().strip() for secret in self.env.values()]
        url = urlsplit(self.url or "")
        for value in sorted([*values, url.query, url.password or ""], key=len, reverse=True):
            if len(value) >= _MIN_SECRET:
                text = text.replace(value, "[hidden]")
        return text


class Mcp(Section):
    """MCP servers and the tools of theirs that a task may use. See docs/mcp.md."""

    servers: list[Server] = []
    allow_tools: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _usual_forms(cls, given: Any) -> Any:
        if isinstance(given, str | Path):
            path, given = given, read_config(Path(given))
            if not isinstance(given, Mapping) or not given.keys() & _KEYS:
                raise ValueError(f'the file {path} has no "mcpServers"')
            if any(isinstance(given.get(key), str) for key in _KEYS[:3]):
                raise ValueError(f"the file {path} names another file; it must list the servers itself")
        if isinstance(given, list | tuple):
            return {"servers": given}
        if not isinstance(given, Mapping):
            return given
        values = dict(given)
        if "mcpServers" in values:
            # An application's file has other settings too. A misspelt key of ours stays, to be refused.
            values = {
                key: values[key] for key in values if difflib.get_close_matches(str(key), _KEYS, 1, 0.7)
            }
        groups = [values.pop(key) for key in _KEYS[:3] if key in values]
        if groups:
            values["servers"] = [server for group in groups for server in _listed(group)]
        return values

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        for name, count in Counter(server.id for server in self.servers).items():
            if count > 1:
                raise ValueError(f'two servers have the id "{name}"; rename one')
        return self


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and text.isprintable()
    except ValueError:
        return False


def _listed(group: Any) -> list[Any]:
    if isinstance(group, str | Path):
        return list(Mcp.model_validate(group).servers)
    if isinstance(group, list | tuple | None):
        return list(group or ())
    if not isinstance(group, Mapping):
        raise ValueError("servers must be a list, a mapping by id, or the path of a file")
    servers = []
    for name, entry in group.items():
        if not isinstance(entry, Mapping):
            raise ValueError(f'the server "{name}" must be a mapping with a command or a url')
        fields = {key: value for key, value in entry.items() if key != "description"}
        if not isinstance(disabled := fields.pop("disabled", False), bool):
            raise ValueError(f'"disabled" of the server "{name}" must be true or false')
        if fields.setdefault("id", name) != name:
            raise ValueError(f'the server "{name}" also has the id "{fields["id"]}"; keep one')
        if not disabled:
            servers.append(_expanded(fields, name))
    return servers


def _expanded(value: Any, server: str) -> Any:
    def variable(match: re.Match[str]) -> str:
        name, default = match.groups()
        if match[0] == WORKSPACE:
            return WORKSPACE
        found = str(Path.home()) if name == "userHome" else os.environ.get(name)
        if default is not None:
            return found or default
        if found is None:
            raise ValueError(f'the server "{server}" uses the variable {name}, which is not set')
        return found

    if isinstance(value, Mapping):
        return {key: _expanded(each, server) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_expanded(each, server) for each in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value
