"""Declares a built-in tool from its function, at next to no cost until it is called."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from code_agent.tools.builtin.disk import ToolFiles
from code_agent.tools.functions import Arguments
from code_agent.tools.tool import Tool, ToolContext, ToolOutput

MAX_TEXT = 60_000
"""The most characters that a tool which can be asked for the rest gives at once."""

_TYPES = {str: "string", int: "integer", bool: "boolean"}


class Refusal(Exception):
    """A call that cannot be done. The message tells the model what to do instead."""


class Declared:
    """A function of `(context, **arguments)`. The model reads its docstring and `Annotated` texts."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        read_only: bool = False,
        flags: Mapping[str, str] = {},
        unlisted: str = "",
    ) -> None:
        """`unlisted` is an argument that the schema gets only in the tasks where it has a use."""
        self.function = function
        _, *rest = inspect.signature(function).parameters.values()
        parameters = {flags.get(each.name, each.name): each for each in rest}
        self._arguments = cache(lambda: Arguments(name, parameters))
        schema = _object(
            {key: each.annotation for key, each in parameters.items() if key != unlisted},
            [key for key, each in parameters.items() if each.default is each.empty],
        )
        self.tool = Tool(name, " ".join((function.__doc__ or name).split()), schema, self._run, read_only)

    def check(self, input: Mapping[str, Any]) -> dict[str, Any]:
        try:
            # Some models send null for each argument that they leave out.
            return self._arguments().check({key: value for key, value in input.items() if value is not None})
        except ValueError as error:
            raise Refusal(str(error)) from error

    async def _run(self, input: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        try:
            arguments = await asyncio.to_thread(self.check, input)
            if inspect.iscoroutinefunction(self.function):
                answer = await self.function(context, **arguments)
            else:
                answer = await self._in_thread(context, arguments)
        except Refusal as error:
            return ToolOutput(str(error), is_error=True)
        except OSError as error:
            where = f": {error.filename}" if error.filename else ""
            return ToolOutput(readable(f"{error.strerror or error}{where}"), is_error=True)
        return answer if isinstance(answer, ToolOutput) else ToolOutput(answer)

    async def _in_thread(self, context: ToolContext, arguments: dict[str, Any]) -> Any:
        work = asyncio.ensure_future(disk_of(context).to_thread(self.function, context, **arguments))
        if self.tool.read_only:
            return await work
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            # A write that landed after the task's last diff would be missing from the patch.
            await asyncio.gather(work, return_exceptions=True)
            raise


def disk_of(context: ToolContext) -> ToolFiles:
    return ToolFiles(context.workspace, context.mounts)


def readable(text: str) -> str:
    """`text` with U+FFFD for each byte that was not UTF-8, so that it can go into JSON."""
    return text if text.isascii() else text.translate(_UNDECODED)


_UNDECODED = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


def _object(hints: Mapping[str, Any], required: list[str]) -> dict[str, Any]:
    properties = {key: _schema(hint) for key, hint in hints.items()}
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _schema(hint: Any) -> dict[str, Any]:
    # Not pydantic's generator, which would cost every task's start some 30 ms.
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return {**_schema(parts[0]), "description": parts[1]}
    if origin is Union:  # with None, which means left out
        return _schema(parts[0])
    if origin is Literal:
        return {"type": "string", "enum": list(parts)}
    if origin is list:
        return {"type": "array", "items": _schema(parts[0])}
    if hint in _TYPES:
        return {"type": _TYPES[hint]}
    fields = inspect.signature(hint).parameters.values()
    return _object(
        {each.name: each.annotation for each in fields},
        [each.name for each in fields if each.default is each.empty],
    )
