"""Clones a task's repo on the worker."""

import asyncio
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from urllib.parse import unquote

from code_agent import processes
from code_agent._system.programs import find_program
from code_agent.errors import ConfigError, Setting
from code_agent.fleet.request import check_repo

TIMEOUT = 600.0
ANSWER_S = 15.0

_COMMIT = re.compile(r"[\da-f]{7,64}")
_OTHER_REPOSITORY = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|NAMESPACE|\w*OBJECT_DIRECTOR\w+)")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_SETTINGS = (
    "core.hooksPath=/dev/null",  # a relative one of the worker's would run the repo's own files
    "core.fsmonitor=false",
    "core.logAllRefUpdates=false",  # the log names the URL after `insteadOf`, which may add a token
    "maintenance.auto=false",
    "gc.auto=0",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=60",
)


def new_folder() -> Path:
    """A path for one clone, which other tasks' commands cannot see, and which goes when this process does."""
    return processes.temp_root() / f"clone-{os.urandom(8).hex()}"


def check_allowed(url: str, repos: Sequence[str]) -> None:
    """`repos` are the URLs at or under which a worker clones."""
    place = _place(url)
    if ".." not in re.split(r"[/:\\]", place):
        for start in (_place(each).rstrip("/") for each in repos):
            if place in (start, f"{start}.git") or place.startswith(
                start if start[-1:] == ":" else f"{start}/"
            ):
                return
    raise ConfigError(f"The repo {url} is above this worker's ceiling: its --repos does not cover that URL.")


def _place(url: str) -> str:
    if url.startswith(("file://", "/")):
        return f"file://{os.path.realpath(unquote(url.removeprefix('file://')))}"
    return unquote(url)


async def clone(
    url: str, ref: str | None, folder: Path, *, repos: Sequence[str], timeout: float = TIMEOUT
) -> str:
    """Make `folder` a checkout of `ref`, with its history, and return the commit. Raises ConfigError."""
    check_repo(url, ref)
    check_allowed(url, repos)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ConfigError(f"Cannot clone into {folder}, which is not empty.")
    git = _Git(folder, url)
    try:
        try:
            async with asyncio.timeout(timeout):
                return await _check_out_unless_silent(git, url, ref)
        except TimeoutError:
            raise ConfigError(f"Cannot clone {url}: it took more than {timeout:g} s.") from None
    except BaseException:
        await asyncio.shield(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))
        raise


async def _check_out_unless_silent(git: "_Git", url: str, ref: str | None) -> str:
    """Git waits minutes for a host that drops packets. A second, small call tells that from a large repo."""
    work = asyncio.create_task(_check_out(git, url, ref))
    try:
        if not (await asyncio.wait([work], timeout=ANSWER_S / 3))[0]:
            try:
                await asyncio.wait_for(git.run("ls-remote", "--", url, "HEAD"), ANSWER_S * 2 / 3)
            except TimeoutError:
                if not work.done():
                    raise ConfigError(f"Cannot clone {url}: its host does not answer the worker.") from None
        return await work
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)


async def _check_out(git: "_Git", url: str, ref: str | None) -> str:
    start = ("clone", "--quiet", "--template=", "--no-recurse-submodules", "--origin=origin")
    if ref is None or not (_COMMIT.fullmatch(ref) or ref == "HEAD" or ref.startswith("refs/")):
        await git(*start, "--single-branch", *([f"--branch={ref}"] if ref else []), "--", url, ".")
    else:
        await git(*start, "--no-checkout", "--", url, ".")
        commit = await git.commit(ref) or await git.commit(f"origin/{ref}")
        if not commit:  # on no branch, as a pull request's head is
            await git("fetch", "--quiet", "--no-recurse-submodules", "--", "origin", ref)
            commit = await git.commit("FETCH_HEAD")
            (git.folder / ".git/FETCH_HEAD").unlink()
        if not commit:
            raise ConfigError(f"The ref {ref} of {url} is not a commit.")
        await git("checkout", "--quiet", "--detach", commit)
    if head := await git.commit("HEAD"):
        return head
    raise ConfigError(
        f"The repo {url} has no commit on its default branch; push one, or pass ", Setting("ref"), "."
    )


class _Git:
    """Runs git with the worker's own settings and credentials, and with prompts turned off."""

    def __init__(self, folder: Path, url: str) -> None:
        self.folder, self._url = folder, url
        self._env = {
            name: value for name, value in os.environ.items() if not _OTHER_REPOSITORY.fullmatch(name)
        }
        self._env |= {
            "LC_ALL": "C",
            "GIT_TERMINAL_PROMPT": "0",
            "GCM_INTERACTIVE": "never",
            "SSH_ASKPASS_REQUIRE": "never",
            "GIT_LFS_SKIP_SMUDGE": "1",  # the repo's .lfsconfig chooses the address
            "GIT_ALLOW_PROTOCOL": "http:https:ssh:git:file",
        }

    async def __call__(self, *args: str) -> None:
        status, _, complaint = await self.run(*args)
        if status:
            text = _CREDENTIALS.sub("", complaint.decode(errors="replace"))
            text = text.partition("\nfatal: Could not read from remote")[0]  # stock advice follows
            words = " ".join(
                line.removeprefix("fatal: ").strip() for line in text.splitlines() if line.strip()
            )
            advice = "Check the URL and the ref, and that the worker's git can read the repo."
            raise ConfigError(f"Cannot clone {self._url}: {words[-500:].rstrip('.')}. {advice}")

    async def commit(self, name: str) -> str:
        """The commit that the name resolves to, if any."""
        _, output, _ = await self.run("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}")
        return output.decode().strip()

    async def run(self, *args: str) -> tuple[int | None, bytes, bytes]:
        program = await asyncio.to_thread(find_program, "git")
        if program is None:
            raise ConfigError("This worker has no git to clone with; install it.")
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        process = await processes.spawn(
            [program, *settings, *args],
            env=self._env,
            cwd=self.folder,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
        )
        try:
            output, complaint = await process.communicate()
        finally:
            await processes.kill(process)
        return process.returncode, output, complaint
