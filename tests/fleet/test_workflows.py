"""The manual's examples, the activity in a team's own workflow, and histories that are stored."""

import ast
import asyncio
import importlib
import json
import re
from pathlib import Path

import pytest
from temporalio import workflow as temporal_workflow
from temporalio.client import Client, WorkflowFailureError, WorkflowHistory
from temporalio.worker import Replayer, Worker

from code_agent import create_agent
from code_agent.fleet.connection import pollers
from code_agent.fleet.log import TaskLog
from code_agent.fleet.result import result_of
from code_agent.fleet.workflows import LogWorkflow, Summary, TaskWorkflow, log_id, run_task
from code_agent.testing import say, stall, write

ROOT = Path(__file__).parents[2]


def blocks(page, language="py"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


async def test_the_manuals_caller_and_worker(fleet, scripted_model, tmp_path, monkeypatch):
    """Only the server's address is changed. Git's `insteadOf` makes the URL a folder."""

    def ticket() -> str:
        """Read the ticket."""
        return "It is broken."

    def run(code):
        code = code.replace("localhost:7233", fleet.address)
        names = {"create_agent": create_agent, "ticket": ticket}
        return eval(compile(code, "scaling.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)

    (caller, worker), (config,) = blocks("scaling.md"), blocks("scaling.md", "toml")
    folder, url = fleet.repo()
    monkeypatch.chdir(tmp_path)
    fleet.git(tmp_path, "clone", "-q", url, "path/to/your/clone")
    (Path.home() / ".gitconfig").write_text(
        f'[url "{folder}"]\ninsteadOf = https://github.com/acme/app.git\n'
    )
    Path("worker.toml").write_text(config)
    Path("servers.json").write_text('{"mcpServers": {}}')
    scripted_model.script(write("app.py", "x = 2\n"), say("Fixed."))
    serving, client = asyncio.create_task(run(worker)), await Client.connect(fleet.address)
    try:
        while not await pollers(client, "code-agent"):
            await asyncio.wait([serving], timeout=0.05)
            assert not serving.done(), serving.result()
        await run(caller)
    finally:
        serving.cancel()
        await asyncio.wait([serving])
    assert Path("path/to/your/clone/app.py").read_text() == "x = 2\n"


async def test_the_manuals_workflow_runs_replays_and_cancels(fleet, tmp_path, monkeypatch):
    (code,) = blocks("temporal-workflows.md")
    (tmp_path / "tickets.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    workflow = importlib.import_module("tickets").FixTicket
    _, url = fleet.repo()
    fleet.model.script(write("fix.py", "fixed = True\n"), say("Fixed."), when="ticket 1")
    fleet.model.script(stall(), when="ticket 2")
    client = await Client.connect(fleet.address)
    async with Worker(client, task_queue="tickets", workflows=[workflow]), fleet.agent() as agent:
        first, second = [
            await client.start_workflow(workflow.run, args=[id, url, "shared"], id=id, task_queue="tickets")
            for id in ("ticket 1", "ticket 2")
        ]
        assert "+fixed = True" in await first.result()
        await Replayer(workflows=[workflow]).replay_workflow(history := await first.fetch_history())
        assert len(history.events) < 30

        while not any("ticket 2" in each.user_text for each in fleet.model.ledger):
            await asyncio.sleep(0.02)
        (scheduled,) = [
            each.activity_task_scheduled_event_attributes
            for each in (await second.fetch_history()).events
            if each.HasField("activity_task_scheduled_event_attributes")
        ]
        (job,) = await client.data_converter.decode(scheduled.input.payloads)
        task = await agent.attach(job["task_id"])
        await second.cancel()
        assert (await task.wait(5)).status == "cancelled"
        with pytest.raises(WorkflowFailureError):
            await second.result()
        await client.get_workflow_handle(log_id(task.id)).result()


@temporal_workflow.defn(sandboxed=False)
class Named:
    @temporal_workflow.run
    async def run(self, url: str, more: dict) -> Summary:
        return await run_task("Named task", repo_url=url, task_queue="shared", task_id="named", **more)


async def test_a_task_id_runs_once(fleet):
    _, url = fleet.repo()
    fleet.model.script(write("a", "1\n"), stall(), when="Named task")
    client = await Client.connect(fleet.address)

    def start(id, **more):
        return client.start_workflow(Named.run, args=[url, more], id=id, task_queue="named")

    async with Worker(client, task_queue="named", workflows=[Named]), fleet.agent() as agent:
        first = await start("first")
        while sum("Named task" in each.user_text for each in fleet.model.ledger) < 2:
            await asyncio.sleep(0.02)
        assert "an id of its own" in (await (await start("second")).result()).error["message"]
        await agent.cancel("named")
        summary = await first.result()
        assert b"+1" in summary.patch and await (await start("third")).result() == summary
        for more, message in [
            ({"attempts": 0}, "1 or more"),
            ({"options": {"api_key": "a"}}, "enter history"),
        ]:
            with pytest.raises(WorkflowFailureError) as raised:
                await (await start("bad", **more)).result()
            assert message in raised.value.cause.message


async def test_stored_histories_replay_and_read(monkeypatch):
    """Never record this file again: fleets have such histories open when they upgrade."""
    stored = json.loads((ROOT / "fixtures/fleet-v1.json").read_text())
    runs = {id: [WorkflowHistory.from_json(id, each) for each in its] for id, its in stored.items()}
    replayer = Replayer(workflows=[TaskWorkflow, LogWorkflow])
    for run in (run for its in runs.values() for run in its):
        await replayer.replay_workflow(run)

    async def history(handle):
        its = runs[handle.id]
        for event in next((run for run in its if run.run_id == handle.run_id), its[-1]).events:
            yield event

    monkeypatch.setattr("code_agent.fleet.log.history", history)
    client, results = await Client.connect("127.0.0.1:1", lazy=True), {}
    for id in ("moved", "cancelled", "lost"):
        async for _ in (log := TaskLog(client, id, "code-agent")).follow():
            pass
        results[id] = result_of(id, log.state, None)
    moved, cancelled, lost = results.values()
    assert (moved.status, moved.text, moved.attempts, moved.usage.requests) == ("completed", "Done.", 2, 4)
    assert [(each.name, each.is_error) for each in moved.tool_calls] == [
        ("Write", False),
        ("wait", True),
        ("Write", False),
    ]
    assert moved.diff.endswith("\n+second\n") and "first" not in moved.diff
    assert cancelled.status == "cancelled" and cancelled.diff.endswith("\n+first\n")
    assert lost.error.code == "crashed" and lost.diff.endswith("\n+first\n")
