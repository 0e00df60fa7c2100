import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from code_agent._workspace import snapshot
from code_agent._workspace.tracker import Tracker
from code_agent._workspace.undo import undo


class Folder:
    """A folder that a test edits, and judges by what is on disk."""

    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name):
        return self.path / name

    def sub(self, name):
        return Folder(self.path / name)

    def git(self, *args, check=True, stdin=None):
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        options = ["user.name=t", "user.email=t@example.com", "protocol.file.allow=always", "gc.auto=0"]
        command = ["git", *(word for option in options for word in ("-c", option)), *args]
        env.update(GIT_CONFIG_NOSYSTEM="1", GIT_CONFIG_GLOBAL=os.devnull)
        done = subprocess.run(command, cwd=self.path, env=env, input=stdin, capture_output=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def write(self, files):
        for name, content in files.items():
            (self / name).parent.mkdir(parents=True, exist_ok=True)
            (self / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self

    def init(self, *options):
        self.git("init", "-q", "--template=", "-b", "main", *options)
        return self

    def commit(self, files=None):
        if not (self / ".git").exists():
            self.init()
        self.write(files or {})
        self.git("add", "-A")
        self.git("commit", "-qm", "c", "--allow-empty")
        return self

    def age(self):
        """Make the index trust its timestamps, as in a repository that was not made a moment ago."""
        for name in self.tree():
            os.utime(self / name, (1e9, 1e9), follow_symlinks=False)
        self.git("update-index", "-q", "--refresh", check=False)
        return self

    def tree(self):
        files = {}
        for parent, folders, names in os.walk(self.path):
            folders[:] = [name for name in folders if name != ".git"]
            for path in (Path(parent, name) for name in (*folders, *names) if name != ".git"):
                mode, name = path.lstat().st_mode, str(path.relative_to(self.path))
                if stat.S_ISLNK(mode):
                    files[name] = ("link", os.readlink(path))
                elif stat.S_ISREG(mode):
                    files[name] = ("executable" if mode & 0o100 else "file", path.read_bytes())
        return files

    async def track(self, edit, **options):
        """The net change that `edit` makes."""
        tracker = Tracker(self.path, **options)
        try:
            await tracker.start()
            edit()
            await tracker.step()
            return await tracker.finish()
        finally:
            await tracker.aclose()

    async def check(self, patch, start, *init_options):
        """`patch` turns `start` into the present tree, and undoing it gives `start` back."""
        with tempfile.TemporaryDirectory() as scratch:
            copy = Folder(Path(scratch)).init(*init_options)
            copy.write({".git/info/attributes": "* -text -ident !working-tree-encoding\n"})
            for name, (kind, content) in start.items():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                if kind == "link":
                    (copy / name).symlink_to(content)
                else:
                    (copy / name).write_bytes(content)
                    (copy / name).chmod(0o755 if kind == "executable" else 0o644)
            if patch:
                copy.git("apply", stdin=patch)
            assert copy.tree() == self.tree()
        await undo(self.path, patch)
        assert self.tree() == start

    async def round_trip(self, edit):
        """Check that the patch of `edit` is exact both ways, and return what happened to each file."""
        start = self.tree()
        changes = await self.track(edit)
        await self.check(changes.patch, start)
        return {file.path: file.change for file in changes.files}

    def remove(self, name):
        path = self / name
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return Folder(tmp_path / "home")


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "work")


@pytest.fixture(params=["copied", "indexed"])
def baseline(request, monkeypatch):
    """Both kinds of baseline: that of a small workspace, and that of a large one."""
    if request.param == "indexed":
        monkeypatch.setattr(snapshot, "SMALL_FILES", -1)
    return request.param


@pytest.fixture
async def start():
    """Start a tracker that is closed after the test."""
    trackers = []

    async def start(folder, **options):
        trackers.append(Tracker(folder.path, **options))
        await trackers[-1].start()
        return trackers[-1]

    yield start
    for tracker in trackers:
        await tracker.aclose()
