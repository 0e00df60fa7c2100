"""TodoWrite."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import MinLen

from code_agent.events import Todo, TodoEvent
from code_agent.tools.builtin.declare import Declared
from code_agent.tools.tool import ToolContext


@dataclass
class Entry:
    __pydantic_config__ = {"extra": "ignore"}  # noqa: RUF012 (models add ids and labels)

    content: Annotated[str, "What is to be done.", MinLen(1)]
    status: Literal["pending", "in_progress", "completed"]


async def todo_write(context: ToolContext, todos: Annotated[list[Entry], "The whole plan."]) -> str:
    """Set your plan for a task of several steps; the user sees it. Send the whole list each time, and
    update it as you start and finish each step."""
    context.emit(TodoEvent(todos=[Todo(each.content, each.status) for each in todos]))
    return f"The plan is saved: {sum(each.status == 'completed' for each in todos)} of {len(todos)} done."


TodoWrite = Declared("TodoWrite", todo_write, read_only=True).tool
