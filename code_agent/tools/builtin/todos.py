"""TodoWrite and TodoRead."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import MinLen

from code_agent.events import Todo, TodoEvent
from code_agent.tools.builtin.declare import Declared
from code_agent.tools.tool import ToolContext

Status = Literal["pending", "in_progress", "completed"]


@dataclass
class TodoInput:
    __pydantic_config__ = {"extra": "ignore"}

    content: Annotated[str, "What is to be done.", MinLen(1)]
    status: Status


async def todo_write(context: ToolContext, todos: Annotated[list[TodoInput], "The whole plan."]) -> str:
    """Set your plan for a task of several steps; the user sees it. Send the whole list each time, and
    update it as you start and finish each step."""
    context.state[__name__] = todos
    context.emit(TodoEvent(todos=[Todo(each.content, each.status) for each in todos]))
    return f"The plan is saved: {sum(each.status == 'completed' for each in todos)} of {len(todos)} done."


async def todo_read(
    context: ToolContext,
    status: Annotated[Status | None, "Only the steps with this status."] = None,
    contains: Annotated[str, "Only the steps that hold this text, in any case."] = "",
) -> str:
    """Show the plan that you last set with TodoWrite."""
    todos: list[TodoInput] = context.state.get(__name__, [])
    lines = [
        f"{number}. [{each.status}] {each.content}"
        for number, each in enumerate(todos, 1)
        if status in (None, each.status) and contains.casefold() in each.content.casefold()
    ]
    return "\n".join(lines) or ("No step matches." if todos else "There is no plan yet.")


TodoRead = Declared("TodoRead", todo_read, read_only=True).tool
TodoWrite = Declared("TodoWrite", todo_write, read_only=True).tool
