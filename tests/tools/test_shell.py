import asyncio
import os
import tracemalloc

import psutil
import pytest

from code_agent.tools.builtin import Bash, BashOutput, KillShell

SLEEPER = "sleep 60 & echo $! > pid.new; mv pid.new pid; echo started; wait"


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


async def sleeper(folder):
    await until((folder / "pid").exists)
    return int((folder / "pid").read_text())


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_output_is_merged_and_a_failure_states_its_code(call):
    output = await call(Bash, command=r"echo a; echo b >&2; cat; printf 'caf\xe9'; exit 3", description="x")
    assert (output.text, output.is_error) == ("a\nb\ncaf\ufffd\nExit code 3", True)
    assert (await call(Bash, command="kill -9 $$")).text == "Exit code 137"


async def test_it_gets_the_wrapper_and_only_the_given_environment(call, monkeypatch):
    monkeypatch.setenv("HOSTS", "leak")
    within = {"wrapper": ["/usr/bin/env", "WRAPPED=yes"], "env": {"GIVEN": "1"}}
    output = await call(Bash, within, command="echo $WRAPPED,$GIVEN,$HOSTS", dangerouslyDisableSandbox=True)
    assert output.text == "yes,1,\n"


async def test_workdir(call, folder):
    (folder / "it's $(here)").mkdir()
    assert (await call(Bash, command="pwd", workdir="it's $(here)")).text == f"{folder}/it's $(here)\n"
    assert (await call(Bash, command=f"touch {folder}/ran", workdir="absent")).is_error
    assert not (folder / "ran").exists()


async def test_a_command_too_long_for_an_argument(call, folder):
    body = "é $HOME `x` \\ '\n" * 30_000
    output = await call(Bash, command=f"cat > a <<'END'\n{body}END\ncat; exit 4")
    assert output.text == "Exit code 4"
    assert (folder / "a").read_text() == body


async def test_a_gigabyte_of_output_keeps_its_ends(call):
    tracemalloc.start()
    try:
        output = await call(Bash, command=f"echo first; head -c {2**30} /dev/zero; echo last")
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()
    assert output.text.startswith("first\n")
    assert output.text.endswith("last\n")
    assert f"({2**30 + 11 - 30_000} bytes left out)" in output.text


async def test_it_returns_although_a_detached_child_keeps_the_pipe(call, folder):
    async with asyncio.timeout(10):
        output = await call(Bash, command="set -m; sleep 60 & echo $! > pid; echo done")
    os.kill(await sleeper(folder), 9)
    assert output.text == "done\n"


async def test_a_timeout_kills_the_group_and_keeps_the_output(call, folder):
    output = await call(Bash, command=SLEEPER, timeout=1000)
    assert output.is_error
    assert output.text.startswith("started\nKilled after 1 s")
    pid = await sleeper(folder)
    await until(lambda: gone(pid))


async def test_cancelling_kills_the_group(call, folder):
    running = asyncio.create_task(call(Bash, command=SLEEPER))
    pid = await sleeper(folder)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    await until(lambda: gone(pid))


async def test_cancelling_at_any_moment_leaves_nothing(call):
    await call(Bash, command="true")
    me = psutil.Process()
    children, descriptors = set(me.children()), me.num_fds()
    for delay in range(30):
        running = asyncio.create_task(call(Bash, command="sleep 60"))
        await asyncio.sleep(delay / 5000)
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
    assert set(me.children()) <= children
    assert me.num_fds() <= descriptors


async def test_background_output_comes_once_and_kill_ends_it(call, folder):
    assert (
        "bash_1" in (await call(Bash, command=f"echo one; echo two; {SLEEPER}", run_in_background=True)).text
    )
    pid = await sleeper(folder)
    assert (await call(BashOutput, bash_id="bash_1", filter="two|three")).text == "two\nStill running."
    assert "two" not in (await call(BashOutput, bash_id="bash_1")).text
    await call(KillShell, shell_id="bash_1")
    await until(lambda: gone(pid))
    assert (await call(BashOutput, bash_id="bash_1")).text.endswith("Killed.")
    assert "The ids are: bash_1" in (await call(KillShell, shell_id="other")).text


async def test_a_background_command_reports_its_exit(call):
    await call(Bash, command="exit 2", run_in_background=True)
    while (output := await call(BashOutput, bash_id="bash_1")).text == "Still running.":
        await asyncio.sleep(0.01)
    assert (output.text, output.is_error) == ("Exit code 2", True)


async def test_background_commands_end_with_the_task(call, context, folder):
    await call(Bash, command=SLEEPER, run_in_background=True)
    pid = await sleeper(folder)
    await context.exits.aclose()
    await until(lambda: gone(pid))


@pytest.mark.parametrize("background", [False, True])
async def test_a_command_that_cannot_start(call, background):
    output = await call(Bash, {"wrapper": ["/absent"]}, command="true", run_in_background=background)
    assert (output.text, output.is_error) == ("No such file or directory: /absent", True)
    assert "NUL" in (await call(Bash, command="a\0")).text
