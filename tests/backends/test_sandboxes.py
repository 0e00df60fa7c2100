"""The sandbox backend, on openai-agents' local client."""

import asyncio
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from code_agent import ConfigError, SandboxBackend, UnsupportedError
from code_agent.testing import call, edit, read, shell, write
from code_agent.testing.conformance.rigging import replay, running, tree, until


@pytest.fixture
def seconds():
    """For `sleep`, and unlike any other process's argument."""
    return f"60.{secrets.randbelow(10**9)}"


async def test_shell_edits_are_in_the_diff(run, sandbox, repo):
    seed = {
        ".gitignore": "*.log\n",
        "a.py": "a\n",
        "b.py": "b\n",
        "dir/c": "c\n",
        "json.py": "raise Exception",
    }
    box = await sandbox(seed)
    root, long = Path(box.folder), "line\n" * 30_000
    start = tree(root)
    result = await run(
        shell("echo A > a.py; chmod +x b.py; rm -r dir; echo d > dir; ln -s a.py link; echo > x.log; exit 3"),
        edit(root / "b.py", "b", "B"),
        write("long.txt", long),
        shell(f"wc -l < long.txt # {long.replace(chr(10), ' ')}"),
        shell("head -c 1000000 /dev/zero | tr '\\0' x"),
        read("link"),
        backend=box,
    )
    outputs = [each.output for each in result.tool_calls]
    assert (outputs[0], outputs[3].strip()) == ("Exit code 3", "30000")
    assert "(970000 bytes left out)" in outputs[4]
    assert f"not followed here; use {root}/a.py" in outputs[5]
    first = [event.path for event in run.events if event.type == "file_write"][:5]
    assert first == ["a.py", "b.py", "dir", "dir/c", "link"]
    (root / "x.log").unlink()
    assert replay(start, result.patch) == tree(root)
    await result.undo()
    assert tree(root) == start
    assert await box.session.running()
    assert sorted(os.listdir(repo)) == [".git", "host.txt"]


async def test_an_ignored_folder_is_passed_over_but_for_the_files_that_were_named(run, sandbox):
    box = await sandbox({".gitignore": "lib/\n", "lib/a": "a\n", "lib/b": "b\n"})
    result = await run(write("lib/a", "A\n"), shell("echo more | tee -a lib/a lib/b"), backend=box)
    assert [(file.path, file.hunks[0].lines) for file in result.files] == [("lib/a", ["-a", "+A", "+more"])]
    listed = await asyncio.to_thread(box.walk_without, "/", ["/lib"])
    assert [info.path for info in listed] == ["/.gitignore"]


async def test_large_files_and_long_lists_come_in_pieces(sandbox):
    files = {"a": b"a", "big": os.urandom(5 * 2**20), **{f"many/{n}": b"%d" % n for n in range(1100)}}
    box = await sandbox(files)
    paths = sorted(info.path for info in await asyncio.to_thread(box.walk, "/"))
    found = await asyncio.to_thread(dict, box.read_many([*paths, "/gone"]))
    assert found == {f"/{path}": data for path, data in files.items()}


async def test_commands_get_no_secret_of_the_hosts(run, sandbox, scripted_model, monkeypatch):
    monkeypatch.setenv("INNOCENT", "from the host")
    monkeypatch.setenv("DECLARED", "from the host")
    box = await sandbox(environment={"DECLARED": "in the manifest"})
    result = await run(shell("env"), backend=box, env={"GIVEN": "it's $HOME"}, permission_mode="permissive")
    shown = result.tool_calls[0].output
    assert {"DECLARED=in the manifest", "GIVEN=it's $HOME"} <= set(shown.splitlines())
    assert not any(word in shown for word in ("from the host", "API_KEY", "[key]"))


async def test_a_timeout_and_the_tasks_end_stop_commands(run, sandbox, seconds):
    async def printed() -> str:
        await until(lambda: running(seconds))
        return "It runs."

    result = await run(
        shell(
            f"echo begun; (env -i setsid sleep {seconds} &); setsid sleep {seconds} & sleep {seconds}",
            timeout=1,
        ),
        shell(f"sleep {seconds} & kill -9 $PPID; wait"),  # the worker that runs it
        call("Bash", command=f"touch late; sleep {seconds}", run_in_background=True),
        call("printed"),
        call("BashOutput", bash_id="bash_1"),
        backend=await sandbox(),
        custom_tools=[printed],
    )
    assert result.tool_calls[0].output.startswith("begun\nKilled after 1 s.")
    assert result.tool_calls[4].output == "Still running."
    assert ([file.path for file in result.files], running(seconds)) == (["late"], [])


async def test_cancel_stops_a_command_and_keeps_its_diff(agent, scripted_model, sandbox, seconds):
    scripted_model.script(shell(f"touch made; setsid sleep {seconds} & sleep {seconds}"))
    task = await agent.run("Go.", backend=await sandbox())
    await until(lambda: len(running(seconds)) == 2)
    result = await task.cancel()
    assert (result.status, [file.path for file in result.files], running(seconds)) == (
        "cancelled",
        ["made"],
        [],
    )


async def test_many_reads_do_not_starve_the_session_of_threads(run, sandbox):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    result = await run([read("a")] * 4, backend=await sandbox({"a": "x"}))
    assert [each.output for each in result.tool_calls] == ["     1\tx"] * 4


async def test_what_cannot_be_promised_is_refused_or_asked(agent, run, sandbox):
    loose, box = await sandbox(name="loose", isolated=False), await sandbox()
    for message, options in {
        "isolated=True": {"backend": loose},
        "strict mode cannot": {"backend": box, "permission_mode": "strict"},
        "cannot bind": {"backend": box, "permission_mode": "permissive", "tools": {"deny": ["Read(.env)"]}},
        "environment box": {"backend": {"box": box}, "tools": {"deny": ["Edit(//box/a)"]}},
    }.items():
        with pytest.raises(UnsupportedError, match=message):
            await agent.run("Go.", **options)
    asked = []
    await run(shell("touch no"), backend=loose, on_approval=asked.append)
    assert ([each.reason for each in asked], os.listdir(loose.folder)) == (
        ["there is no sandbox in this backend"],
        [],
    )


async def test_a_session_must_be_running(agent, sandbox, scripted_model):
    with pytest.raises(ConfigError, match="needs a session"):
        SandboxBackend("docker")
    box = await sandbox()
    with pytest.raises(ConnectionError, match="from a thread"):
        box.walk("/")
    await box.session.aclose()
    result = await agent.prompt("Go.", backend=box)
    assert ("not running" in result.error.message, len(scripted_model.ledger)) == (True, 0)
