"""Python tools, the built-in tools that are lent, and images."""

import base64
import contextvars
import json
import os
import threading
from typing import Any

import pytest
from pydantic import BaseModel

from code_agent import ConfigError, Image, Todo, ToolContext, ToolOutput, tool
from code_agent.testing import call, edit, read, shell, write
from code_agent.testing.conformance.rigging import Rig, until, web_server

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
TENANT: contextvars.ContextVar[str] = contextvars.ContextVar("tenant", default="nobody")


class Ticket(BaseModel):
    number: int
    title: str


@pytest.mark.asyncio
class TestTools:
    """Built-in and Python tools."""

    async def test_functions_run_with_checked_arguments_and_any_kind_of_result(self, rig: Rig) -> None:
        def add(a: int, b: int = 1) -> int:
            """Add two numbers."""
            return a + b

        @tool(name="find_ticket")
        async def find(number: int) -> Ticket:
            return Ticket(number=number, title="Flaky test")

        def broken() -> None:
            raise LookupError("no such customer")

        def labelled() -> ToolOutput:
            return ToolOutput("A picture.", images=[Image(PNG)], title="Screenshot", metadata={"width": 1})

        rig.agent.add_tool(add)
        result = await rig.run(
            *(call("add", a=40, b=2), call("add", a="many"), call("find_ticket", number=7)),
            *(call("broken"), call("labelled")),
            custom_tools=[find, broken, labelled],
        )
        assert [(each.name, each.is_error) for each in result.tool_calls] == [
            *(("add", False), ("add", True), ("find_ticket", False), ("broken", True), ("labelled", False))
        ]
        assert result.tool_calls[0].output == "42"
        assert json.loads(result.tool_calls[2].output) == {"number": 7, "title": "Flaky test"}
        assert all(text in rig.told for text in ("Add two numbers.", "Flaky test", "no such customer"))
        assert (rig.of("tool_result")[-1].title, rig.of("tool_result")[-1].metadata) == (
            "Screenshot",
            {"width": 1},
        )
        assert len(rig.model.ledger[-1].images) == 1

    async def test_a_function_has_its_context_and_its_writes_are_in_the_diff(self, rig: Rig) -> None:
        def stamp(context: ToolContext) -> str:
            (context.workspace / "stamp").write_text(TENANT.get())
            return context.task_id

        await rig.agent.warm(custom_tools=[stamp])
        TENANT.set("acme")
        result = await rig.run(call("stamp"), custom_tools=[stamp])
        assert (result.tool_calls[0].output, (rig.repo / "stamp").read_text()) == (result.task_id, "acme")
        assert [event.path for event in rig.of("diff")] == ["stamp"]

    async def test_the_policy_covers_functions(self, rig: Rig) -> None:
        ran: list[str] = []
        tools = [
            tool(lambda: ran.append("look"), name="look", read_only=True),
            tool(lambda: ran.append("deploy"), name="deploy"),
        ]
        cases: list[tuple[dict[str, Any], list[str]]] = [
            ({"tools": {"allow": []}}, ["look", "deploy"]),
            ({"permission_mode": "strict"}, ["look"]),
            ({"permission_mode": "strict", "tools": {"auto_approve": ["deploy"]}}, ["look", "deploy"]),
            ({"permission_mode": "permissive", "tools": {"deny": ["dep*"]}}, ["look"]),
        ]
        for options, expected in cases:
            ran.clear()
            result = await rig.run(call("look"), call("deploy"), custom_tools=tools, **options)
            assert (ran, len(result.denials)) == (expected, 2 - len(expected))

    async def test_cancel_tells_a_function_that_blocks(self, rig: Rig) -> None:
        started, told = threading.Event(), threading.Event()

        def linger(context: ToolContext) -> None:
            started.set()
            if context.cancelled.wait(30):
                told.set()

        task = await rig.start(call("linger"), custom_tools=[linger])
        await until(started.is_set)
        await task.cancel()
        assert (await rig.finish(task)).status == "cancelled"
        await until(told.is_set)

    async def test_calls_of_one_reply_run_in_order(self, rig: Rig) -> None:
        steps = [shell("sleep 0.2; echo 1 >> log"), write("between", "1\n"), shell("cat between >> log")]
        await rig.run([*steps, *(shell(f"echo {number} >> log") for number in (2, 3, 4))])
        assert (rig.repo / "log").read_text().split() == ["1", "1", "2", "3", "4"]

    async def test_file_tools_alone_make_a_working_agent(self, rig: Rig) -> None:
        result = await rig.run(
            *(read("app.py"), edit("app.py", "y = 2", "y = 3"), write("new", "1\n"), shell("touch marker")),
            tools={"allow": ["Read", "Write", "Edit"], "deny": ["Bash"]},
        )
        assert [file.path for file in result.files] == ["app.py", "new"]
        assert "x = 1" in rig.model.ledger[1].tool_results[0]

    async def test_an_edit_keeps_every_byte_that_it_does_not_change(self, rig: Rig) -> None:
        (path := rig.repo / "old.txt").write_bytes(b"\xef\xbb\xbfcaf\xe9\r\none\r\ntwo\r\nend")
        await rig.run(
            read("old.txt"), call("Edit", file_path="old.txt", old_string="one\ntwo", new_string="1\n2")
        )
        assert path.read_bytes() == b"\xef\xbb\xbfcaf\xe9\r\n1\r\n2\r\nend"

    async def test_the_other_file_tools_and_their_rules(self, rig: Rig) -> None:
        rig.put(".env", "made-up secret\n")
        (rig.outside / "link").symlink_to(rig.repo / "app.py")
        result = await rig.run(
            call("MultiEdit", file_path="app.py", edits=[{"old_string": "x = 1", "new_string": "x = 3"}]),
            call("Copy", file_path="app.py", destination="a/copy.py"),
            call("Move", file_path="a/copy.py", destination="a/moved.py"),
            call("ReadMany", file_paths=["app.py", "a/moved.py"]),
            call("Tree"),
            call("Copy", file_path=".env", destination="plain"),
            call("Move", file_path=".env", destination="plain"),
            call("ReadMany", file_paths=["app.py", ".env"]),
            call("Copy", file_path="app.py", destination="../outside/copy"),
            call("Delete", file_path="../outside/link"),
            call("Delete", file_path="app.py"),
            tools={"deny": ["Read(.env)"]},
        )
        assert [each.is_error for each in result.tool_calls] == [False] * 5 + [True] * 5 + [False]
        assert len(result.denials) == 5
        assert (rig.repo / "a/moved.py").read_text() == "x = 3\ny = 2\n"
        assert (os.listdir(rig.outside), "made-up secret" in rig.told) == (["link"], False)

    async def test_todos(self, rig: Rig) -> None:
        plans = [[{"content": "Fix it", "status": status}] for status in ("in_progress", "completed")]
        result = await rig.run(*(call("TodoWrite", todos=plan) for plan in plans), call("TodoRead"))
        assert [event.todos[0].status for event in rig.of("todo")] == ["in_progress", "completed"]
        assert result.todos == [Todo("Fix it", "completed")]
        assert "Fix it" in result.tool_calls[-1].output

    async def test_a_background_command_ends_with_its_task(self, rig: Rig) -> None:
        result = await rig.run(
            call("Bash", command="echo ready; echo > up; sleep 60; echo > late", run_in_background=True),
            shell("until [ -e up ]; do sleep 0.01; done"),
            call("BashOutput", bash_id="bash_1"),
        )
        assert "ready" in result.tool_calls[-1].output
        assert sorted(os.listdir(rig.repo)) == [".git", "app.py", "up"]

    async def test_web_fetch_refuses_private_addresses_unless_allowed(self, rig: Rig) -> None:
        rig.put(rig.outside / "page.html", "<h1>Release notes</h1>")
        with web_server(rig.outside) as (url, fetched):
            await rig.run(call("WebFetch", url=f"{url}/page.html"), network=True)
            assert fetched == []
            await rig.run(call("WebFetch", url=f"{url}/page.html"), network=True, private_addresses=True)
        assert "# Release notes" in rig.told

    async def test_images_from_a_path_bytes_a_url_and_read(self, rig: Rig) -> None:
        (path := rig.repo / "dot.png").write_bytes(PNG)
        with web_server(rig.repo) as (url, _):
            prompt = ["What are these?", Image.from_path(path), Image(PNG), Image.from_url(f"{url}/dot.png")]
            await rig.run(read("dot.png"), prompt=prompt)
            with pytest.raises(ConfigError, match="HTTP 404"):
                await rig.agent.run([Image.from_url(f"{url}/absent.png")])
        assert [len(request.images) for request in rig.model.ledger] == [3, 4]
        assert all(image.startswith("data:image/") for image in rig.model.ledger[1].images)

    async def test_two_hundred_tools_are_all_offered(self, rig: Rig) -> None:
        def numbered(number: int) -> Any:
            return tool(lambda: f"ran {number}", name=f"tool_{number}")

        result = await rig.run(call("tool_199"), custom_tools=[*map(numbered, range(200))])
        assert result.tool_calls[0].output == "ran 199"
        assert sum("tool_" in name for name in rig.model.ledger[0].tools) >= 200
