"""Runs the tool calls of each reply through the host."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from agents import FunctionTool, ModelResponse, RunHooks, ToolOutputImage, ToolOutputText
from agents.run_config import ToolErrorFormatterArgs
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from code_agent.adapter import Host
from code_agent.errors import unknown
from code_agent.permissions.calls import HARMLESS, Call
from code_agent.tools.tool import Tool, ToolOutput


class Calls(RunHooks[None]):
    """Runs a reply's calls as soon as it ends; the Runner's tools then only collect the results.

    The Runner would start them all at once, writes too, and answer unknown ones out of turn.
    """

    def __init__(self, tools: Mapping[str, Tool], host: Host) -> None:
        self._tools = tools
        self._host = host
        self._results: dict[str, ToolOutput] = {}
        self._mends: dict[str, dict[str, str]] = {}

    def offered(self) -> list[FunctionTool]:
        return [
            FunctionTool(name, tool.description, tool.schema, self._collect, strict_json_schema=False)
            for name, tool in self._tools.items()
        ]

    def collect_unknown(self, arguments: ToolErrorFormatterArgs[None]) -> str:
        return self._results.pop(arguments.call_id).text

    async def _collect(self, context: ToolContext[Any], arguments: str) -> object:
        result = self._results.pop(context.tool_call_id)
        text = result.text or "(no text)"
        images = [ToolOutputImage(image_url=image.data_url) for image in result.images]
        return [ToolOutputText(text=text), *images] if images else text

    async def on_llm_end(self, context: object, agent: object, response: ModelResponse) -> None:
        items = [item for item in response.output if isinstance(item, ResponseFunctionToolCall)]
        calls = [self._parse(item) for item in items]
        for together, group in groupby(calls, lambda each: not each[1] and self._reads(each[0])):
            if together:
                await self._run_together([call for call, _ in group])
                continue
            for call, problem in group:
                if problem:
                    self._host.rejected(call, problem)
                    self._results[call.id] = ToolOutput(problem, is_error=True)
                else:
                    await self._run(call)

    def _reads(self, call: Call) -> bool:
        # The harmless tools leave files alone, but change the task's state.
        return self._tools[call.vendor_name].read_only and call.name not in HARMLESS

    async def _run_together(self, calls: list[Call]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for call in calls:
                    group.create_task(self._run(call))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _run(self, call: Call) -> None:
        name = call.vendor_name
        self._results[call.id] = await self._host.call_tool(
            name, call.input, call_id=call.id, vendor_name=name
        )

    def _parse(self, item: ResponseFunctionToolCall) -> tuple[Call, str | None]:
        """The call, and why it cannot run."""
        name, text, problem = item.name, item.arguments.strip(), None
        mends: dict[str, str] = {}
        try:
            arguments = json.loads(text or "{}")
            if not isinstance(arguments, dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            arguments = {}
            problem = f"The arguments are not a JSON object ({error}). Call again. They began: {text[:200]}"
        if not arguments and item.arguments != "{}":
            mends["arguments"] = "{}"
        if item.status == "incomplete":
            mends["status"] = "completed"
            problem = "The reply was cut off during this call, so it did not run. Send it in smaller parts."
        tool = self._tools.get(name)
        if tool is None:
            mends["name"] = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64] or "unnamed"
            problem = str(unknown("tool", name, self._tools))
        if mends:
            self._mends[item.call_id] = mends
        return Call(item.call_id, tool.name if tool else name, arguments, name), problem

    def mend(self, history: Sequence[Any]) -> list[Any]:
        """Make past calls valid, or servers refuse the whole conversation."""
        items: list[Any] = []
        places: dict[str, int] = {}
        for kind, group in groupby(history, lambda item: item.get("type")):
            if kind == "function_call":
                for call in group:
                    places[call["call_id"]] = len(items)
                    items.append(call | self._mends.get(call["call_id"], {}))
            elif kind == "function_call_output":
                # The Runner puts unknown tools' results last, and many chat templates pair by position.
                items += sorted(group, key=lambda result: places[result["call_id"]])
            else:
                items += group
        return items
