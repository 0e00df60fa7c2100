"""Workers that die, freeze or are told to leave, in the middle of tasks."""

import asyncio
import signal

from temporalio.client import Client

from code_agent.fleet import Ceiling, Worker
from code_agent.testing import call, say, shell, stall, write

ADAPTERS = ["native", "codex", "claude"]
QUICK = {"heartbeat_timeout": 3, "attempts": 10}
FILES = {"app.py": "x = 1\n", "old.txt": "old\n", ".gitignore": "*.env\n"}
WORK = [
    call("whoami"),
    shell(r"printf '\0\1\2' > data.bin; rm old.txt; echo 'x = 2' > app.py"),
    write("local.env", "ignored\n"),
    shell("echo 'y = 1' >> app.py"),
]


async def start(fleet, agent, prompt, *replies, **options):
    """A task that has done `WORK` and is in a long command, and the worker that runs it."""
    folder, url = fleet.repo(FILES)
    fleet.model.script(*WORK, shell("sleep 600"), *replies, when=prompt)
    task = await agent.run(prompt, repo_url=url, custom_tools=["whoami"], **options)
    pid = (await fleet.until(task, "tool_result", name="whoami")).output
    async for event in task.stream:
        if event.type == "tool_call" and "sleep" in event.input.get("command", ""):
            break
    while task.usage.requests <= len(WORK):
        await asyncio.sleep(0.02)
    (folder / "later.txt").write_text("The branch moves on.\n")
    fleet.commit(folder)
    return task, fleet.worker(pid), folder


async def check_work(fleet, task, folder, app="x = 2\ny = 1\n"):
    result = await task.wait()
    fleet.sound(task)
    assert result.commit == fleet.git(folder, "rev-parse", "HEAD~")
    files = [(each.path, each.change) for each in result.files]
    assert files == [
        ("app.py", "modified"),
        ("data.bin", "added"),
        ("local.env", "added"),
        ("old.txt", "deleted"),
    ]
    await result.apply(folder)
    assert ((folder / "app.py").read_text(), (folder / "data.bin").read_bytes()) == (app, b"\0\1\2")
    return result


async def test_another_worker_continues_the_tasks_of_a_killed_one(fleet):
    finish = [shell("echo 'z = 1' >> app.py; ls; cat local.env"), say("Finished.")]
    native, codex, claude = (fleet.agent(name, QUICK) for name in ADAPTERS)
    once = fleet.agent("native", QUICK | {"attempts": 1})
    async with native, codex, claude, once:
        started = await asyncio.gather(
            start(fleet, native, "Killed on native", *finish),
            start(fleet, codex, "Killed on codex", *finish),
            start(fleet, claude, "Killed on claude", *finish),
            start(fleet, native, "Killed near a limit", shell("true"), say("Never."), max_turns=6),
            start(fleet, once, "Killed for good"),
        )
        clones = [task.workspace for task, _, _ in started]
        for _, worker, _ in started:
            worker.kill()
            worker.wait()
        fleet.replenish(wait=False)

        for (task, _, folder), name in zip(started, ADAPTERS, strict=False):
            result = await check_work(fleet, task, folder, "x = 2\ny = 1\nz = 1\n")
            assert (result.status, result.text) == ("completed", "Finished.") and result.attempts > 1
            cut, last = result.tool_calls[-2:]
            assert cut.is_error and "worker stopped" in cut.output
            assert last.output.split() == ["app.py", "data.bin", "local.env", "ignored"]
            requests = [each for each in fleet.model.ledger if f"Killed on {name}" in each.user_text]
            assert "y = 1" in requests[-1].user_text and "was cut off" in requests[-1].user_text
            assert result.usage.requests == len(requests) == 7
            assert result.usage.output_tokens == sum(each.usage.output_tokens for each in requests)

        limited = await check_work(fleet, *started[3][::2])
        assert (limited.error.code, limited.usage.requests) == ("limit", 6)
        lost = await check_work(fleet, *started[4][::2])
        assert lost.error.code == "crashed" and "within its 1 attempts" in lost.error.message
        assert (lost.attempts, lost.patch) == (1, limited.patch)
    assert not any(clone.exists() for clone in clones)


async def test_a_frozen_worker_cannot_disturb_its_successor_which_drains(fleet):
    while not all(worker.ready.exists() for worker in fleet.workers):
        await asyncio.sleep(0.02)
    async with fleet.agent("native", QUICK) as agent:
        replies = [shell("printf second"), stall(), say("Third.")]
        task, frozen, folder = await start(fleet, agent, "Frozen", *replies)
        (second,) = set(fleet.workers) - {frozen}
        first_clone = task.workspace
        frozen.send_signal(signal.SIGSTOP)
        try:
            await fleet.until(task, "tool_result", output="second")
        finally:
            frozen.send_signal(signal.SIGCONT)
        while first_clone.exists() or sum("Frozen" in each.user_text for each in fleet.model.ledger) < 7:
            await asyncio.sleep(0.02)
        assert task.status == "running"

        second.terminate()
        result = await check_work(fleet, task, folder)
        assert (result.status, result.text) == ("completed", "Third.")
        assert await asyncio.to_thread(second.wait) == 0

        fleet.model.script(stall(), when="Terminated")
        task = await agent.run("Terminated", repo_url=folder.as_uri())
        await fleet.until(task, "status", phase="running")
        await task.detach()  # so that only the worker can notice
        client = await Client.connect(fleet.address)
        await client.get_workflow_handle(task.id).terminate()
        await client.get_workflow_handle(f"{task.id}/log").result()
        task = await agent.attach(task.id)
        assert "ended from outside" in (await task.wait()).error.message
        fleet.sound(task)


async def test_drains_use_no_attempt_and_limits_carry_over(fleet, scripted_model):
    _, url = fleet.repo()
    temporal, waiting = fleet.temporal | {"task_queue": "rolling", "attempts": 1}, asyncio.Queue()

    async def wait() -> str:
        """Wait until the worker leaves."""
        waiting.put_nowait(None)
        await asyncio.Event().wait()

    def worker():
        return Worker(temporal, Ceiling("auto", "native", repos=[url], tools=[wait]), concurrency=8, grace=0)

    async def start(prompt, *replies, **options):
        scripted_model.script(*replies, when=prompt)
        return await agent.run(prompt, custom_tools=["wait"], **options)

    async with fleet.agent(temporal=temporal, repo_url=url) as agent:
        async with worker():
            one = (await (await start("Measure", call("Glob", pattern="*"), max_turns=1)).wait()).usage
            rolled = await start("Rolled", write("a", "1\n"), call("wait"), call("wait"), say("Done."))
            # Each would finish if it began again from nothing.
            replies = [call("wait"), call("Glob", pattern="*"), say("Never.")]
            tokens = await start(
                "Tokens", *replies, max_total_tokens=(one.input_tokens + one.output_tokens) * 3 // 2
            )
            # Scripted costs grow with each request. This lies above any one of these ten, and below any two.
            cost = await start("Cost", *replies, max_cost_usd=one.cost_usd * 2.2)
            time = await start("Time", call("wait"), [stall(3), say("Never.")], timeout=6)
            for _ in range(4):
                await waiting.get()
            await asyncio.sleep(3.1)
        async with worker():
            for task, limit in ((tokens, "max_total_tokens"), (cost, "max_cost_usd")):
                result = await task.wait()
                assert limit in result.error.message and result.usage.requests == 2
            assert (await time.wait()).error.message == "The task ran for its whole timeout of 6 s. Raise it."
            left = await start("Left", write("b", "1\n"), call("wait"))
            for _ in range(2):
                await waiting.get()
        async with asyncio.timeout(30):  # it waits for no worker, since its own said that it left
            assert [each.path for each in (await left.cancel()).files] == ["b"]
        async with worker():
            result = await rolled.wait()
    assert (result.error, result.attempts, [each.path for each in result.files]) == (None, 3, ["a"])


async def test_a_file_too_large_for_a_patch(fleet, scripted_model, monkeypatch):
    monkeypatch.setattr("code_agent._workspace.sizes.MAX_FILE_BYTES", 1_000_000)
    _, url = fleet.repo()
    temporal, large = fleet.temporal | {"task_queue": "large"}, "head -c 2000000 /dev/zero >"
    first, second = (Worker(temporal, Ceiling("auto", "native", repos=[url]), grace=0) for _ in range(2))
    scripted_model.script(
        shell(f"touch kept; {large} early"), shell("sleep 600"), shell(f"{large} late"), say("Done.")
    )
    async with fleet.agent(temporal=temporal, repo_url=url) as agent:
        async with first:
            task = await agent.run("Go")
            await fleet.until(task, "tool_call", input={"command": "sleep 600"})
        async with second:
            result = await task.wait()
    errors = [each.message for each in fleet.sound(task) if each.type == "error"]
    assert any("early. They were lost when the task moved" in each for each in errors)
    assert result.status == "failed" and "too large for a patch: late." in result.error.message
    assert [each.path for each in result.files] == ["kept", "late"]
