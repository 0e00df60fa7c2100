"""The call pipeline. The scheduler orders a reply's calls; each is then prepared, executed and finalized."""

import asyncio
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from code_agent._runtime.gate import CallDenied, Gate, Permit
from code_agent._runtime.notices import Executing, Finalizing
from code_agent._runtime.replies import Replies
from code_agent._runtime.state import TaskState
from code_agent._runtime.workspace import Effects, Workspace
from code_agent._system.callbacks import being_cancelled
from code_agent.adapter.arguments import MAX_DEPTH, too_deep
from code_agent.errors import TaskError
from code_agent.events import MAX_EVENT_TEXT, Event, ToolCallEvent, ToolResultEvent
from code_agent.permissions.calls import BUILT_IN, BadInput, Call, Decision
from code_agent.result import Denial, ToolCall
from code_agent.tools.builtin.seen import after_vendors_write, before_vendors_write
from code_agent.tools.tool import Tool, ToolOutput

_PATIENCE = 0.25
"""Seconds for which reads wait for the rest of their group, which a vendor may be holding back."""
_ENDED = Decision(False, "The task has ended.")


@dataclass(slots=True, eq=False)
class _Place:
    """Implements `adapter.Place`."""

    line: "Scheduler"
    overlaps: bool
    asked: bool = False
    instead: Callable[[], None] | None = None
    due: asyncio.Event = field(default_factory=asyncio.Event)

    async def reached(self) -> None:
        self.asked = True
        asyncio.get_running_loop().call_soon(self.line.advance)  # once this waits too, so all wake in order
        await self.due.wait()

    def skip(self, instead: Callable[[], None]) -> None:
        self.overlaps, self.instead = False, instead
        self.line.advance()

    def end(self) -> None:
        self.line.remove(self)


class Scheduler:
    """Gives one connection's calls their turns in the model's order. Neighbouring reads share a turn."""

    def __init__(self) -> None:
        self._places: dict[_Place, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def line_up(self, *, overlaps: bool) -> _Place:
        self._places[place := _Place(self, overlaps)] = None
        return place

    def remove(self, place: _Place) -> None:
        if place in self._places:
            del self._places[place]
            place.due.set()
            self.advance()

    def advance(self, patient: bool = True) -> None:
        while (first := next(iter(self._places), None)) and first.instead:
            del self._places[first]
            first.due.set()
            first.instead()
        if self._timer:
            self._timer.cancel()
        if first is None:
            return
        group = list(takewhile(lambda place: place.overlaps, self._places)) or [first]
        ready = list(takewhile(lambda place: place.asked, group))
        if patient and 0 < len(ready) < len(group):
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE, self.advance, False)
            return
        for place in ready:
            place.due.set()


@dataclass(slots=True)
class _Open:
    """A call that has no result yet."""

    call: Call
    effects: Effects | None = None
    """Set once the gate has let it through."""
    context: str = ""
    """What `PreToolUse` hooks want the model to know."""


class Calls:
    """One connection's. Implements `adapter.CallHandler`, which documents its methods."""

    def __init__(
        self,
        task: TaskState,
        gate: Gate,
        workspace: Callable[[], Workspace],
        replies: Replies,
        tools: Mapping[str, Tool],
        tool_state: dict[str, Any],
        *,
        tracked: bool = True,
    ) -> None:
        """`workspace` gives the present one. Unless `tracked`, the caller takes the diffs itself."""
        self._task, self._gate, self._workspace, self.replies = task, gate, workspace, replies
        self._tools, self._tool_state, self._tracked = tools, tool_state, tracked
        self._by_name = {tool.name: tool for tool in tools.values()}
        self._open: dict[str, _Open] = {}
        self._reading: list[asyncio.Event] = []
        self._one_ended = asyncio.Event()
        self._untold: list[str] = []
        """Notes about background commands, which go to the model with the next result."""

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any], *, call_id: str, vendor_name: str | None = None
    ) -> ToolOutput:
        tool = self._tools.get(name)
        call = Call(call_id, tool.name if tool else name, dict(arguments), vendor_name or name)
        if tool is None:
            self.rejected(call, message := f"There is no tool {name}. Use one of {', '.join(self._tools)}.")
            return ToolOutput(message, is_error=True)
        earlier, ended = list(self._reading) if tool.read_only else [], asyncio.Event()
        self._reading += [ended] * tool.read_only
        try:
            decision = await self.prepare(call)
            if not decision.allowed:
                return ToolOutput(decision.reason, is_error=True)
            output = await self.execute(tool, self._open[call_id])
            for each in earlier:  # reads that run together report in the order given, whichever ends first
                await each.wait()
            note = await self.finalize(call_id, output)
            return replace(
                output, text="\n\n".join(filter(None, [self._task.plan.conceal(output.text), note]))
            )
        finally:
            self._reading = [each for each in self._reading if each is not ended]
            ended.set()

    async def decide(self, call: Call) -> Decision:
        decision = await self.prepare(call)
        if decision.allowed and call.kind == "edit":
            call, root = replace(call, input=decision.input), self._workspace().root
            if stale := await asyncio.to_thread(before_vendors_write, call, root, self._tool_state):
                self.rejected(call, stale)
                return Decision(False, stale)
        return decision

    async def finish(self, call_id: str, output: str, *, is_error: bool = False) -> str:
        if (entry := self._open.get(call_id)) and entry.effects and entry.call.kind == "edit":
            await asyncio.to_thread(after_vendors_write, entry.call, self._workspace().root, self._tool_state)
        return await self.finalize(call_id, ToolOutput(output, is_error))

    async def prepare(self, call: Call) -> Decision:
        """Announce a call, pass it through the gate, and have the workspace ready for it."""
        task, workspace = self._task, self._workspace()
        if self.replies.closed or task.ended.is_set():
            return _ENDED
        try:
            if (
                call.name in BUILT_IN
                and call.name not in self._by_name
                and workspace.policy.offers(call.name)
            ):
                raise BadInput(f"{call.name} is not among this agent's tools.")
            if too_deep(call.input):
                raise BadInput(f"The arguments are nested over {MAX_DEPTH} deep. Call again.")
            call = self._gate.canonical(_encodable(call), workspace)
        except BadInput as error:
            self.rejected(call, str(error))
            return Decision(False, str(error))
        entry, tool = self._begin(call), self._by_name.get(call.name)
        read_only = call.read_only or bool(tool and tool.read_only)
        task.limits.patient.add(self._key(call))  # an approval has its own timeout
        try:
            with workspace.inside():
                permit = await self._gate.admit(call, workspace, read_only=read_only)
            entry.call, entry.context = permit.call, permit.context
            why = f"approved, since {', and '.join(permit.asked)}" if permit.asked else "no approval needed"
            task.log.debug("Call %s is allowed in %s mode: %s.", call.id, workspace.policy.mode, why)
            writes = call.kind in ("edit", "execute") or (call.kind == "other" and not read_only)
            effects = await self._make_ready(
                workspace, permit, writes=writes and not (tool and tool.internal)
            )
        except CallDenied as refusal:
            return Decision(False, self._deny(entry, call, refusal))
        if self.replies.closed or task.ended.is_set():
            return _ENDED
        if call.kind != "execute" and "." not in call.name:  # commands and MCP calls have timeouts too
            task.limits.resume(self._key(call))
        entry.effects = effects
        changed = permit.call.input != call.input
        return Decision(True, input=permit.call.input, changed=changed, wrapper=effects.wrapper)

    async def execute(self, tool: Tool, entry: _Open) -> ToolOutput:
        """Run one of our tools. A vendor runs its own between `decide` and `finish`."""
        call, effects = entry.call, entry.effects
        assert effects
        context = effects.workspace.context(call.id, effects, self.replies.emit, self._tool_state)
        self._task.notify(Executing(call.id, self.replies.parent_call_id))
        try:
            with effects.workspace.inside():
                return await tool.run(call.input, context)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            self._task.log.debug("The tool %s raised.", tool.name, error=error)
            return ToolOutput(f"{type(error).__name__}: {error}", is_error=True)

    async def finalize(self, call_id: str, output: ToolOutput) -> str:
        """Report a call's result, run its hooks and take its diff. Returns notes for the model."""
        task, entry = self._task, self._open.get(call_id)
        if self.replies.closed or (
            entry is None and (call_id in self.replies.ended_calls or output.is_error)
        ):
            return ""
        if entry is None or (entry.effects is None and not output.is_error):
            error = TaskError("internal", "A tool ran without passing the gate, so the task was stopped.")
            task.stop(error)
            raise error
        task.notify(Finalizing(done=False))
        self._end(entry, output)
        notes, self._untold = [*self._untold, entry.context], []
        if effects := entry.effects:
            call = entry.call
            # An adapter that runs commands itself cannot say when one in the background ends.
            unwatched = call.kind == "execute" and call.input.get("run_in_background") and not output.is_error
            goes_on = bool(effects.background or unwatched)
            notes += await effects.ended(output, goes_on=goes_on)
            try:
                with effects.workspace.inside():
                    notes.append(
                        await self._gate.after(call, self._workspace(), task.plan.conceal(output.text))
                    )
            except TaskError as error:
                task.stop(error)
            if effects.background:
                effects.background.add_done_callback(lambda _: self._finalize_later(effects))
            elif not goes_on:
                await effects.report(self.emit_late)
        task.notify(Finalizing(done=True))
        self.replies.report_step()
        return "\n".join(filter(None, notes))

    def rejected(self, call: Call, message: str) -> None:
        if call.id in self.replies.ended_calls or self.replies.closed:
            return
        entry = self._open.get(call.id) or self._begin(
            replace(call, input={}) if too_deep(call.input) else _encodable(call)
        )
        # A tool that the policy switches off is not offered, so the vendor refuses it before the gate can.
        if denial := self._workspace().policy.switched_off(call.name):
            self._deny(entry, call, CallDenied(denial.reason, denial.cause))
        else:
            self._end(entry, ToolOutput(message, is_error=True))
            self.replies.report_step()
        if entry.effects:
            self._finalize_later(entry.effects)

    def emit_late(self, event: Event) -> None:
        """Report a diff, even once the connection has closed."""
        event.parent_call_id = self.replies.parent_call_id
        self._task.report(event)

    async def all_ended(self) -> None:
        """Wait for the calls that are running."""
        while any(entry.effects for entry in self._open.values()):
            self._one_ended.clear()
            await self._one_ended.wait()

    def close(self) -> None:
        """Give every call that is still open its result. Nothing more is reported afterwards."""
        for entry in list(self._open.values()):
            self._end(entry, ToolOutput("Interrupted before it ended.", is_error=True))
        self.replies.close()

    async def _make_ready(self, workspace: Workspace, permit: Permit, *, writes: bool) -> Effects:
        call = permit.call
        try:
            # A hook, such as a formatter, may change other files too.
            return await workspace.begin(
                call,
                self._key(call),
                permit.reach,
                writes=writes and self._tracked,
                anywhere=self._gate.follows(call),
            )
        except TaskError as error:
            self._task.stop(error)
            raise CallDenied(error.message) from error
        except Exception as error:
            raise CallDenied(f"The sandbox cannot be set up: {error}.") from error

    def _finalize_later(self, effects: Effects) -> None:
        """For work that no call waits for. Once the task has ended, its clean-up does this."""

        async def finalize() -> None:
            self._untold.append(await effects.leave())
            await effects.report(self.emit_late)

        if not self._task.ended.is_set():
            self._task.beside(finalize())

    def _key(self, call: Call) -> str:
        return f"{self.replies.parent_call_id}/{call.id}"

    def _begin(self, call: Call) -> _Open:
        self.replies.called(call.id)
        self._open[call.id] = entry = _Open(call)
        event = ToolCallEvent(
            call_id=call.id, name=call.name, input=dict(call.input), vendor_name=call.vendor_name
        )
        self.replies.emit(event)
        return entry

    def _deny(self, entry: _Open, call: Call, refusal: CallDenied) -> str:
        """End a call as denied. Returns what the model is to be told."""
        self._task.denials.append(
            Denial(
                call_id=call.id,
                name=call.name,
                input=call.input,
                reason=refusal.reason,
                rule=refusal.rule,
                causes=refusal.causes,
            )
        )
        message = f"Permission denied for {call.name}. {refusal.reason}"
        self._end(entry, ToolOutput(message, is_error=True), denied=True)
        self.replies.report_step()
        return message

    def _end(self, entry: _Open, output: ToolOutput, *, denied: bool = False) -> None:
        call, task = entry.call, self._task
        if self._open.pop(call.id, None) is None:
            return
        self.replies.ended_calls.add(call.id)
        self._one_ended.set()
        task.limits.resume(self._key(call))
        text = task.plan.conceal(output.text)
        event = ToolResultEvent(
            call_id=call.id,
            name=call.name,
            output=text[:MAX_EVENT_TEXT],
            is_error=output.is_error,
            denied=denied,
            truncated=len(text) > MAX_EVENT_TEXT,
            title=output.title,
            metadata=output.metadata,
        )
        self.replies.emit(event)
        task.tool_calls.append(
            ToolCall(
                call_id=call.id,
                name=call.name,
                input=call.input,
                output=event.output,
                is_error=output.is_error,
                denied=denied,
                parent_call_id=self.replies.parent_call_id,
            )
        )


def _encodable(call: Call) -> Call:
    """JSON can spell half of a surrogate pair, which no file, event or request can hold."""
    try:
        to_json(dict(call.input), serialize_unknown=True)
    except PydanticSerializationError:
        text = json.dumps(dict(call.input), ensure_ascii=False)
        return replace(call, input=json.loads(text.encode(errors="replace")))
    return call
