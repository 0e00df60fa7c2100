"""One task's backends as the tree that its model sees."""

import asyncio
import os
import posixpath
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from code_agent.backends.composite import Routes, checked, is_host, place_of, store_of, within
from code_agent.backends.protocol import Backend, Shell
from code_agent.errors import ConfigError
from code_agent.permissions.calls import BadInput, Call, path_arguments

T = TypeVar("T")

NAME = r"[A-Za-z][\w-]*"


class Mounts(Routes):
    """The host's disk keeps its paths. So does a lone sandbox, so that file tools and commands agree.

    Any other default backend is at `/`, and a named environment is at `/name`.
    """

    def __init__(self, backend: object, repo: Path, env: Mapping[str, str]) -> None:
        self.env = env
        """All that commands in a backend get from us: the caller's option."""
        self.named = isinstance(backend, Mapping)
        self.environments: dict[str, str] = {}
        """The prefix of each, by name. With no names given, there is one, whose name is empty."""
        self.shells: dict[str, Shell] = {}
        table: list[tuple[str, Backend]] = []
        for name, each in _environments(backend).items():
            routes = Routes([("", each)]).table
            default, base = routes.pop(""), f"/{name}"
            if is_host(default) and not table:
                base = "/"
            if isinstance(default, Shell):
                self.shells[name] = default
            home = default.folder if isinstance(default, Shell) and not name else base
            self.environments[name] = home.rstrip("/")
            table += [(home, default), *((base.rstrip("/") + rest, other) for rest, other in routes.items())]
        super().__init__(table)
        if len(self.table) < len(table):
            raise ConfigError("Two backends are at the same path; rename a route or an environment.")
        self.default = next(iter(self.environments))
        self.local = is_host(table[0][1])
        """Whether the host's disk is among them."""
        self.workspace = repo if self.local else Path(self.environments[self.default] or "/")
        self.top = "/" if self.named and not self.local else str(self.workspace)
        """What the paths in the patch start from."""
        self.virtual = {prefix: each for prefix, each in self.table.items() if not is_host(each)}
        self.changing = threading.Lock()
        self.instructions = ""
        self.other_writers = False
        """Whether the caller's own code may change a backend on the task's behalf."""

    @property
    def stores(self) -> list[Path]:
        """Where the backends keep their files on the host's disk."""
        return [place for each in self.virtual.values() if (place := store_of(each))]

    @property
    def claimed(self) -> list[Path]:
        """The folders that a task which can write must lock."""
        return [*map(place_of, self.virtual.values())]

    def on_host(self, path: str | Path) -> bool:
        return self.local and self.prefix(str(path)) == ""

    def owner(self, path: str) -> str:
        """The name of the environment that holds a path."""
        names = (name for name, prefix in self.environments.items() if prefix and within(path, prefix))
        return next(names, self.default)

    def runs_commands(self, name: str) -> bool:
        return name in self.shells or (self.local and name == self.default)

    def to_thread(self, work: Callable[..., T], /, *arguments: Any, **named: Any) -> "asyncio.Future[T]":
        """Not on the event loop's own threads: a sandbox needs those for the answer that this waits for."""
        thread = ThreadPoolExecutor(1, "code-agent-backend")
        try:
            return asyncio.wrap_future(thread.submit(work, *arguments, **named))
        finally:
            thread.shutdown(wait=False)

    def address(self, call: Call) -> Call:
        """The call with its backends' paths made absolute, by their text alone. Raises BadInput."""
        if not (call.kind == "execute" or path_arguments(call.name)):
            return call
        input = dict(call.input)
        chosen = input.pop("environment", None) or None
        if chosen is not None and not (isinstance(chosen, str) and chosen in self.environments):
            advice = f"use one of {', '.join(self.environments)}" if self.named else "leave that argument out"
            raise BadInput(f'There is no environment "{chosen}"; {advice}.')
        if call.kind == "execute":
            name, workdir = chosen or self.default, input.get("workdir")
            if chosen is None and isinstance(workdir, str) and workdir.startswith("/"):
                name = self.owner(posixpath.normpath(workdir))
            if workdir and name in self.shells:
                input["workdir"] = folder = self._locate(workdir, name or None)
                if isinstance(folder, str) and self.prefix(folder) != self.environments[name]:
                    raise BadInput(f"Only the file tools reach {workdir}; choose another workdir.")
            return replace(call, input=input | ({"environment": name} if self.named else {}))
        for key in path_arguments(call.name):
            written = input.get(key) or ("." if key == "path" else None)
            if isinstance(written, list):
                input[key] = [self._locate(each, chosen) for each in written]
            elif written:
                input[key] = self._locate(written, chosen)
        return replace(call, input=input)

    def _locate(self, written: object, chosen: str | None) -> object:
        if not isinstance(written, str) or not written:
            return written  # the gate says what is wrong with it
        name = chosen or self.default
        on_host = self.local and name == self.default
        home = str(self.workspace) if on_host else self.environments[name] or "/"
        joined = posixpath.join(home, os.path.expanduser(written) if on_host else written)
        # A path that a command has printed, unless it is one of this tree's too.
        known = within(joined, home) or (not chosen and self.prefix(joined) is not None)
        if (shell := self.shells.get(name)) and within(joined, shell.folder) and not known:
            joined = f"{home}/{joined[len(shell.folder) :]}"
        path, escapes = "/", not on_host and written.split("/")[0] == "~"
        for part in joined.split("/"):
            escapes |= part == ".." and path.rstrip("/") in self.virtual
            path = posixpath.normpath(posixpath.join(path, part))
        if escapes or self.prefix(path) is None:
            roots = " or ".join(sorted(f"{prefix}/" for prefix in self.virtual))
            raise BadInput(f"{written} leads outside the backend's root; use a path inside {roots}.")
        if chosen and self.owner(path) != chosen:
            raise BadInput(f"{written} is outside the environment {chosen}; use a path inside {home}.")
        return joined if self.on_host(path) else path


def _environments(backend: object) -> dict[str, Backend]:
    if not isinstance(backend, Mapping):
        return {"": checked(backend, "The option backend")}
    if not backend:
        raise ConfigError("The option backend names no environment; give at least one.")
    for name in backend:
        if not (isinstance(name, str) and re.fullmatch(NAME, name, re.ASCII)):
            raise ConfigError(
                f'"{name}" cannot name an environment; use a letter, then letters, digits, - and _. '
                "To put a backend at a path, use CompositeBackend."
            )
    return {name: checked(each, f'The environment "{name}"') for name, each in backend.items()}
