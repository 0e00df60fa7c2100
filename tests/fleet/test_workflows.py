"""The activity in a team's own workflow: the manual's example, in Temporal's sandbox."""

import asyncio
import importlib
import re
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowFailureError
from temporalio.worker import Replayer, Worker

from code_agent.fleet.workflows import log_id
from code_agent.testing import say, stall, write

PAGE = Path(__file__).parents[2] / "docs/temporal-workflows.md"


async def test_the_manuals_workflow_runs_replays_and_cancels(fleet, tmp_path, monkeypatch):
    (tmp_path / "tickets.py").write_text(re.search(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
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
