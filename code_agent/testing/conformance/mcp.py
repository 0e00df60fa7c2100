"""The MCP bridge, with a real server."""

import asyncio
import sys
from typing import Any

import psutil
import pytest

from code_agent import ElicitationRequest, create_agent
from code_agent.testing import call, say
from code_agent.testing.conformance.rigging import Rig, until


def server(name: str = "test", *arguments: str) -> dict[str, Any]:
    return {
        "id": name,
        "command": sys.executable,
        "args": ["-m", "code_agent.testing.mcp_server", *arguments],
    }


DEAD = {"id": "dead", "command": "sh", "args": ["-c", "echo the token is missing >&2; exit 1"]}


@pytest.mark.asyncio
class TestMcp:
    """MCP servers."""

    async def test_every_kind_of_result_name_and_question(self, rig: Rig) -> None:
        awkward = ["dotted.name", "with space/é", "same-name", "same_name", "long_" * 16 + "name"]

        def answer(request: ElicitationRequest) -> dict[str, str]:
            return {"answer": f"{request.server} asked {request.message}"}

        result = await rig.run(
            call("test.append", path=str(rig.repo / "log"), text="once"),
            call("test.structured", a=40, b=2),
            call("test.error", message="Out of stock."),
            call("test.image"),
            call("test.elicit", message="which?"),
            call("ListMcpResources"),
            call("ReadMcpResource", server="test", uri="test://greeting"),
            *(call(f"test.{name}") for name in awkward),
            mcp={"servers": [server()]},
            on_elicitation=answer,
        )
        append, structured, error, _, elicit, listed, resource, *named = result.tool_calls
        assert (append.name, (rig.repo / "log").read_text()) == ("test.append", "once\n")
        assert [event.path for event in rig.of("diff")] == ["log"]
        assert ("42" in structured.output, error.is_error, "Out of stock." in rig.told) == (True, True, True)
        assert len(rig.model.ledger[-1].images) == 1
        assert elicit.output == "accept: test asked which?"
        assert ("test://greeting" in listed.output, "Hello from a resource." in resource.output) == (
            True,
            True,
        )
        assert [(each.name, each.output) for each in named] == [(f"test.{name}", name) for name in awkward]

    async def test_a_kept_server_obeys_the_policy_and_comes_back_after_a_crash(self, rig: Rig) -> None:
        log = rig.put(rig.outside / "log", "")
        steps = (
            call("test.append", path=str(log), text="ran"),
            call("test.peek", path=str(log)),
            call("test.pid"),
        )
        async with create_agent(rig.adapter, repo_path=rig.repo, mcp={"servers": [server()]}) as rig.agent:
            cases: list[tuple[dict[str, Any], list[bool]]] = [
                ({"permission_mode": "strict"}, [True, False, True]),
                ({"tools": {"deny": ["test.*"]}, "permission_mode": "permissive"}, [True, True, True]),
                ({"tools": {"ask": ["test.append"]}}, [True, False, False]),
                ({"mcp": {"allow_tools": ["test.p*"]}}, [True, False, False]),
            ]
            results = [await rig.run(*steps, **options) for options, _ in cases]
            assert [[each.is_error for each in result.tool_calls] for result in results] == [
                e for _, e in cases
            ]
            assert log.read_text() == ""
            pid = results[2].tool_calls[2].output
            assert results[3].tool_calls[2].output == pid
            crashed = await rig.run(call("test.crash"), *steps)
            assert [each.is_error for each in crashed.tool_calls] == [True, False, False, False]
            assert (log.read_text(), crashed.tool_calls[-1].output == pid) == ("ran\n", False)
            for options, cause in (
                ({"mcp": {"allow_tools": ["test.absent"]}}, "test.echo"),
                ({"tools": {"deny": ["test.apend"]}}, '"test.append"'),
            ):
                failed = await rig.finish(await rig.start(**options))
                assert failed.error and (failed.error.code, cause in failed.error.message) == ("mcp", True)
        assert not psutil.pid_exists(int(crashed.tool_calls[-1].output))

    async def test_a_slow_server_is_waited_for_and_a_dead_one_is_named(self, rig: Rig) -> None:
        result = await rig.finish(await rig.start(mcp={"servers": [server("slow", "--delay", "4"), DEAD]}))
        assert result.error and result.error.code == "mcp"
        assert '"dead"' in result.error.message and "the token is missing" in result.error.message
        assert rig.model.ledger == []
        await rig.run(mcp={"servers": [server("slow", "--delay", "4"), DEAD | {"optional": True}]})
        assert any(name.endswith("slow__echo") for name in rig.model.ledger[0].tools)
        assert [(each.code, "dead" in each.message) for each in rig.of("error")] == [("mcp", True)]

    async def test_cancel_from_another_task_reaps_the_server(self, rig: Rig) -> None:
        progress = rig.outside / "progress"
        steps = call("test.pid"), call("test.slow", seconds=60, path=str(progress)), say("Never.")
        task = await rig.start(*steps, mcp={"servers": [server()]})
        await until(progress.exists)
        await asyncio.create_task(task.cancel())
        result = await rig.finish(task)
        assert result.status == "cancelled"
        assert not psutil.pid_exists(int(result.tool_calls[0].output))
