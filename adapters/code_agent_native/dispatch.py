"""Runs the tool calls of each reply through the host."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from code_agent.adapter import Call, Host, Place, Tool, ToolOutput, unknown
from code_agent.adapter.support import parse_arguments
from code_agent_native.reply import Json
from code_agent_native.vision import Viewer

_INTERRUPTED = ToolOutput("Interrupted: this call did not run, or did not run to its end.", is_error=True)


@dataclass(slots=True)
class PendingCall:
    """One call of a reply, and its answer."""

    call: Call
    item: Json
    """The call for the history, made valid, or servers would refuse the whole conversation."""
    problem: str | None
    """Why it cannot run."""
    output: ToolOutput = _INTERRUPTED


class ToolDispatcher:
    """Checks a reply's calls, and runs each when the core's scheduler lets it."""

    def __init__(self, tools: Mapping[str, Tool], host: Host, viewer: Viewer | None) -> None:
        self._tools = tools
        self._viewers = {viewer.name: viewer} if viewer else {}
        self._host = host

    def parse(self, item: Json) -> PendingCall:
        name, text, problem = item["name"], item["arguments"].strip(), None
        repairs: dict[str, str] = {}
        try:
            arguments = parse_arguments(text)
        except ValueError as error:
            arguments = {}
            problem = f"The arguments are not a JSON object ({error}). Call again. They began: {text[:200]}"
        repairs["arguments"] = text if arguments else "{}"
        if item.get("status") == "incomplete":
            repairs["status"] = "completed"
            problem = "The reply was cut off during this call, so it did not run. Send it in smaller parts."
        tool = self._tools.get(name)
        if tool is None and name not in self._viewers:
            repairs["name"] = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64] or "unnamed"
            problem = str(unknown("tool", name, [*self._tools, *self._viewers]))
        return PendingCall(
            Call(item["call_id"], tool.name if tool else name, arguments, name), item | repairs, problem
        )

    async def run(self, requests: Sequence[PendingCall]) -> None:
        """Fill in each output."""
        if len(requests) == 1:
            return await self._run(requests[0])
        try:
            async with asyncio.TaskGroup() as group:
                for request in requests:
                    place = self._host.line_up("" if request.problem else request.call.vendor_name)
                    group.create_task(self._in_turn(request, place))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _in_turn(self, request: PendingCall, place: Place) -> None:
        await place.reached()
        await self._run(request)
        place.end()

    async def _run(self, request: PendingCall) -> None:
        call, name = request.call, request.call.vendor_name
        if request.problem:
            self._host.rejected(call, request.problem)
            request.output = ToolOutput(request.problem, is_error=True)
        elif viewer := self._viewers.get(name):
            request.output = await viewer.run(call)
        else:
            request.output = await self._host.call_tool(name, call.input, call_id=call.id, vendor_name=name)
