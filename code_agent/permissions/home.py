"""Which paths are closed with no rule: the home folder's hidden entries, and our own stores."""

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

from code_agent._system.footprints import all_footprints
from code_agent.permissions import toolchains
from code_agent.permissions.protected import clean_settings

Mark = Literal["open", "closed", "home"]
"""`home` closes the entries whose names start with a dot."""

_SYSTEM = ("/dev/", "/proc/", "/sys/", "/usr/", "/etc/", "/opt/", "/nix/", "/bin/", "/lib/", "/snap/")
_NAMED = (
    r"(?im)^\s*(path|cert|\w*ca_?(?:file|info|bundle|filepath)|ssl_verify|(?:excludes|attributes)file"
    r"""|hookspath|template)\s*[=:]\s*["']?([^"'\r\n]+)"""
)
"""Settings that name a file which the tool needs too."""
_MAX_SETTINGS = 2**20


@dataclass(slots=True)
class Secrets:
    """The disk as it was when it was looked at. The nearest mark at or above a real path decides."""

    marks: dict[str, Mark] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """The symbolic links that lead to what is open, with their text."""
    cleaned: dict[str, bytes] = field(default_factory=dict)
    """Settings that are closed for their credentials, with the rest of their text."""
    variables: dict[str, str] = field(default_factory=dict)
    """The variable that makes a tool read another file in place of one of those."""

    def closes(self, path: str) -> bool:
        name = ""
        while (mark := self.marks.get(path or "/")) is None:
            if not path:
                return False
            path, _, name = path.rpartition("/")
        return mark == "closed" or (mark == "home" and name.startswith("."))

    def covers(self, path: str) -> bool:
        """Whether the path would be closed if it had no mark of its own."""
        return self.closes(f"{path}\0")

    def add_copy(self, root: str, of: str) -> None:
        """What is closed in the folder `of` is also closed in its copy below `root`."""
        self.marks |= {root + path: mark for path, mark in self.marks.items() if _within(path, of)}
        self.marks.setdefault(root, "open")


def stores_only(folders: Sequence[Path], stores: Iterable[Path]) -> Secrets:
    """A store that holds the workspace is closed but for that."""
    secrets = Secrets(dict.fromkeys(map(str, folders), "open"))
    home = os.path.realpath(Path.home())
    for store in map(str, stores):
        holds_workspace = any(_within(str(folder), store) for folder in folders)
        if not _within(home, store) and not (holds_workspace and store.count("/") < 2):
            secrets.marks.setdefault(store, "closed")
    return secrets


def survey(
    folders: Sequence[Path], stores: Iterable[Path], opened: Iterable[str], given: Mapping[str, str]
) -> Secrets:
    """Look at the home folder. `opened` is what the user's rules open, and `given` the user's variables."""
    return _Survey(folders, stores_only(folders, stores)).run(opened, given)


class _Survey:
    """Of two marks for one path the first holds, so the order of the steps matters."""

    def __init__(self, folders: Sequence[Path], secrets: Secrets) -> None:
        self._folders, self._secrets, self._marks = [*map(str, folders)], secrets, secrets.marks
        self._home = os.path.realpath(Path.home())
        self._listings: dict[str, dict[str, bool]] = {}
        self._seen: set[str] = set()
        self._shared = {name: [f"{self._home}/{name}"] for name in toolchains.SHARED}
        for name, variable in toolchains.SHARED.items():
            others = os.environ.get(variable), toolchains.TWINS.get(name)
            self._shared[name] += {os.path.join(self._home, each) for each in others if each} - {
                *self._shared[name]
            }

    def run(self, opened: Iterable[str], given: Mapping[str, str]) -> Secrets:
        self._marks[self._home] = "home"
        for path in opened:
            self._open(path, missing=True)
        self._close_credentials()
        self._close_shared()
        in_workspace = self._in_workspace(self._home)
        for name in (*toolchains.PROGRAMS, *(toolchains.PROJECT if in_workspace else ())):
            for path in self._places(name, missing=in_workspace):
                self._open(path, missing=in_workspace)
        for path in (sys.prefix, sys.base_prefix):
            self._open(path)
        for folder in filter(self._secrets.covers, self._folders):  # the rest of its project
            above = (Path(folder), *Path(folder).parents)
            self._open(next((str(each) for each in above if os.path.lexists(each / ".git")), ""))
        for env in (os.environ, given):
            self._open_programs(env)
        self._open_linked_programs()
        for variable in filter(None, toolchains.SETTINGS.values()):
            if path := given.get(variable) or given.get(variable.lower(), ""):
                self._open(path)
            elif path := os.environ.get(variable) or os.environ.get(variable.lower(), ""):
                self._settings(path, variable)
        for name, variable in toolchains.SETTINGS.items():
            for path in self._places(name):
                self._settings(path, "" if variable in os.environ or variable in given else variable)
        self._own_settings([*_paths(os.environ.get("PATH", "")), *_paths(given.get("PATH", ""))])
        self._close_links()
        return self._secrets

    def _own_settings(self, search_path: Sequence[str]) -> None:
        """Such as `npm config set --global` and `pip config set --site` write into an installation."""
        tops = {os.path.dirname(entry) for entry in search_path if entry.startswith(f"{self._home}/.")}
        for folder in (each for name in toolchains.INSTALLATIONS for each in self._places(name)):
            tops |= {f"{folder}/{name}" for name in self._list(folder)}
        for path in (f"{top}/{name}" for top in tops for name in toolchains.OWN_SETTINGS):
            if os.path.isfile(path) and not self._in_workspace(path):
                self._settings(path)

    def _close_credentials(self) -> None:
        vendors = all_footprints()
        variables = (*toolchains.CREDENTIAL_VARIABLES, *vendors.home_variables)
        named = [path for name in variables for path in _paths(os.environ.get(name, ""))]
        names = (*toolchains.CREDENTIALS, *vendors.home_paths)
        known = (path for name in names for path in self._places(name, missing=True))
        for path in (*named, *known):
            real = os.path.realpath(path) if self._may_exist(path) else path
            if not _within(self._home, real) and not real.startswith("/dev/"):
                self._marks.setdefault(real, "closed")
                for link in self._links_in(real):
                    self._close(os.path.realpath(link), even_in_workspace=True)

    def _close_shared(self) -> None:
        places = [path for paths in self._shared.values() for path in paths]
        for path in (f"{self._home}/.local", *places, *_paths(os.environ.get("XDG_RUNTIME_DIR", ""))):
            self._close(os.path.realpath(path) if self._may_exist(path) else path)

    def _close_links(self) -> None:
        """A dotfile is often a link into a folder of dotfiles that is not hidden."""
        links = [link for link in self._links_in(self._home) if link.rpartition("/")[2].startswith(".")]
        for name in (".config", ".local/share"):
            links += (link for folder in self._shared[name] for link in self._links_in(folder))
        for link in links:
            self._close(os.path.realpath(link))

    def _close(self, real: str, *, even_in_workspace: bool = False) -> None:
        is_public = real.count("/") < 2 or f"{real}/".startswith(_SYSTEM) or real == "/var/tmp"
        if _within(self._home, real) or (is_public and not _within(real, self._home)):
            return
        if even_in_workspace or not self._in_workspace(real) or self._secrets.closes(real):
            self._marks.setdefault(real, "closed")

    def _open_programs(self, env: Mapping[str, str]) -> None:
        for name in toolchains.PROGRAM_VARIABLES:
            self._open(env.get(name, ""))
        for entry in _paths(env.get("PATH", "")):
            if "/." in entry or self._secrets.closes(entry):
                self._open(entry)
                self._open_beside(entry)

    def _open_linked_programs(self) -> None:
        """An installer often leaves only a link on the PATH."""
        for link in (*self._links_in(f"{self._home}/.local/bin"), *self._links_in(f"{self._home}/bin")):
            real = self._follow(link)
            if real and self._secrets.closes(real) and os.path.isfile(real) and os.access(real, os.X_OK):
                self._open(real)
                self._open_beside(os.path.dirname(real))

    def _open_beside(self, programs: str) -> None:
        above, _, name = programs.rstrip("/").rpartition("/")
        if name in ("bin", "shims") and self._secrets.closes(os.path.realpath(above)):
            for each in self._list(above).keys() & toolchains.BESIDE_PROGRAMS:
                self._open(f"{above}/{each}")

    def _open(self, path: str, *, missing: bool = False) -> None:
        if real := self._follow(path):
            self._marks.setdefault(real, "open")
        elif missing and os.path.realpath(path) == path:
            self._marks.setdefault(path, "open")

    def _settings(self, path: str, variable: str = "") -> None:
        if not (real := self._follow(path)) or real in self._marks or real in self._seen:
            return
        self._seen.add(real)
        with suppress(OSError):
            status = os.stat(real)
            if stat.S_ISDIR(status.st_mode):
                for name in self._list(real):
                    self._settings(f"{real}/{name}")
            if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_SETTINGS:
                return
            text, changed = _read(
                real, os.path.basename(path), (status.st_ino, status.st_ctime_ns, status.st_size)
            )
            self._marks[real] = "closed" if changed else "open"
            if changed:
                self._secrets.cleaned[real] = os.fsencode(text)
                self._secrets.variables |= {variable: real} if variable else {}
            # The model may have written a file in the workspace, so that one's word opens nothing.
            for key, value in () if self._in_workspace(real) else re.findall(_NAMED, text):
                named = os.path.join(os.path.dirname(path), os.path.expanduser(value.strip()))
                if key.lower() == "path" and os.path.isfile(named):  # git's include
                    self._settings(named)
                elif key.lower() != "path" and not path.endswith("curlrc"):  # curl's `cert` may hold a key
                    self._open(named)

    def _follow(self, path: str) -> str | None:
        """The real path. None if it is missing, or behind a link that the model could have made."""
        if not path.startswith("/"):
            return None
        real, rest, links = "", path.split("/")[::-1], dict[str, str]()
        for _ in range(1000):
            if not rest:
                self._secrets.links |= links
                return real or None
            if (name := rest.pop()) in ("", ".", ".."):
                real = real.rpartition("/")[0] if name == ".." else real
                continue
            try:
                if not stat.S_ISLNK(os.lstat(step := f"{real}/{name}").st_mode):
                    real = step
                    continue
                text = links[step] = os.readlink(step)
            except (OSError, ValueError):
                return None
            if self._in_workspace(step):
                return None
            real = "" if text.startswith("/") else real
            rest += text.split("/")[::-1]
        return None

    def _places(self, name: str, *, missing: bool = False) -> Iterator[str]:
        shared, below, first = _split(name)
        for folder in self._shared[shared] if shared else [self._home]:
            if missing or first in self._list(folder):
                yield f"{folder}/{below}"

    def _may_exist(self, path: str) -> bool:
        """Most known names are not there, and one listing says so faster than a look at each."""
        below = path.removeprefix(f"{self._home}/")
        return below == path or below.partition("/")[0] in self._list(self._home)

    def _links_in(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name, is_link in self._list(folder).items() if is_link]

    def _list(self, folder: str) -> dict[str, bool]:
        if folder not in self._listings:
            self._listings[folder] = {}
            if folder == self._home or self._may_exist(folder):
                with suppress(OSError), os.scandir(folder) as entries:
                    self._listings[folder] = {entry.name: entry.is_symlink() for entry in entries}
        return self._listings[folder]

    def _in_workspace(self, path: str) -> bool:
        return any(_within(path, folder) for folder in self._folders)


@cache
def _split(name: str) -> tuple[str, str, str]:
    """The shared folder that a known name is in, if any; the rest of the name; and that one's first part."""
    shared = next((each for each in toolchains.SHARED if name.startswith(f"{each}/")), "")
    below = name.removeprefix(f"{shared}/")
    return shared, below, below.partition("/")[0]


@lru_cache(maxsize=128)
def _read(path: str, name: str, version: object) -> tuple[str, bool]:
    text = os.fsdecode(Path(path).read_bytes())
    cleaned = clean_settings(name, text)
    return cleaned, cleaned != text


def _paths(value: str) -> list[str]:
    return [each for each in value.split(":") if each.startswith("/")]


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")
