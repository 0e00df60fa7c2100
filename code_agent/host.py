"""The core's side of a connection: every tool call passes through here, from the gate to its diff."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import PydanticSerializationError, to_json

from code_agent.adapter import Step
from code_agent.arguments import MAX_DEPTH, too_deep
from code_agent.callbacks import being_cancelled
from code_agent.errors import TaskError
from code_agent.events import MAX_EVENT_TEXT, ErrorEvent, Event, StatusEvent, ToolCallEvent, ToolResultEvent
from code_agent.permissions.calls import BUILT_IN, MEMORY, OUTPUT, TEAM, WRITERS, Call, Decision, accesses
from code_agent.permissions.gate import BadInput, Refusal
from code_agent.permissions.policy import Reach
from code_agent.permissions.sandbox import Sandbox
from code_agent.permissions.witness import Witness, witness
from code_agent.result import Denial, ToolCall
from code_agent.tools.builtin.seen import after_vendors_write, before_vendors_write
from code_agent.tools.tool import Tool, ToolContext, ToolOutput
from code_agent.workspace.reporter import Reporter
from code_agent.workspace.scopes import Scope

if TYPE_CHECKING:
    from code_agent.run import Run

_PAUSES = ("retrying", "compacting")
"""Phases whose end no vendor reports. They are over when the model speaks."""


@dataclass(slots=True)
class _Open:
    """A call that has no result yet."""

    call: Call
    reach: Reach | None = None
    """Set once the gate has let it through."""
    sandbox: Sandbox | None = None
    """That of a command on the host."""
    targets: Sequence[Path] = ()
    writing: Sequence[tuple[Reporter, Scope]] = ()
    background: asyncio.Future[Any] | None = None

    def goes_on(self, work: asyncio.Future[Any]) -> None:
        self.background = work


class TaskHost:
    """Implements `adapter.Host`, which documents its methods."""

    def __init__(self, run: "Run", tools: Mapping[str, Tool], parent_call_id: str | None = None) -> None:
        self._run, self._tools, self._parent = run, tools, parent_call_id
        self._read_only = {tool.name for tool in tools.values() if tool.read_only}
        self._state = run.tool_state if parent_call_id is None else {}
        self._open: dict[str, _Open] = {}
        self._ended: set[str] = set()
        self._reading: list[asyncio.Event] = []
        self._unreported: Step | None = None
        self._message_id: str | None = None
        self._message: list[str] = []
        self._before = ""
        self._closed = False
        self._recorded = 0
        """How many pieces of the current message the session has."""
        self._goes_on = False
        """Whether another request follows the reply that is not reported yet, for calls or steering."""
        self._said_this_turn = False
        self._all_ended = asyncio.Event()
        self._untold: list[str] = []
        """Notes about background commands, which go to the model with the next result."""
        self.heard = False
        """Whether the vendor has reported anything."""

    @property
    def text(self) -> str:
        """The model's last message."""
        return "".join(self._message) or self._before

    @property
    def fresh_text(self) -> str:
        """The last message, if it belongs to the latest turn and no call came after it."""
        return self.text if self._said_this_turn else ""

    def begin_turn(self) -> None:
        self._said_this_turn = False

    def steered(self) -> None:
        self.record_text()
        self._goes_on = True

    def record_text(self) -> None:
        """Keep in the session what the model has said so far."""
        if self._parent is None and (pieces := self._message[self._recorded :]):
            self._run.recorder.assistant(self._run.conceal("".join(pieces)))
        self._recorded = len(self._message)

    async def tools_ended(self) -> None:
        """Wait for the calls that are running."""
        while any(entry.reach for entry in self._open.values()):
            self._all_ended.clear()
            await self._all_ended.wait()

    def emit(self, event: Event) -> None:
        if self._closed:
            return
        event.parent_call_id, self.heard = self._parent, True
        if self._run.stream.phase in _PAUSES and event.type in ("token", "reasoning", "tool_call"):
            self._run.stream.push(StatusEvent(phase="running", parent_call_id=self._parent))
        if event.type == "token" or event.type == "reasoning":
            if not event.content.isascii():
                event.content = event.content.encode(errors="replace").decode()
            if event.type == "token":
                if event.message_id != self._message_id:
                    self.record_text()
                    self._before, self._message_id = self.text, event.message_id
                    self._message, self._recorded = [], 0
                    self._run.note_token()
                self._message.append(event.content)
                self._said_this_turn = True
            self._run.stream.push(event)
        else:
            self._run.report(event)

    def retrying(self, error: TaskError, message_id: str | None = None) -> None:
        if message_id is not None and message_id == self._message_id:
            self._message, self._recorded = [], 0
        self.emit(ErrorEvent(code=error.code, message=self._run.conceal(error.message), retryable=True))
        self.emit(StatusEvent(phase="retrying", detail=error.code, message_id=message_id))

    def spent(self, step: Step) -> None:
        self._report_step(now=True)
        self.record_text()
        self._run.meter.add(step)
        self._run.log.debug(
            "Step on %s: %d tokens in, %d out.", step.model, step.input_tokens, step.output_tokens
        )
        if self._run.trace:
            self._run.trace.step(step, self._parent)
        self._unreported = step
        self._report_step()

    def stderr(self, line: str) -> None:
        self._run.log.stderr(line)

    async def decide(self, call: Call, *, lent: bool = False) -> Decision:
        run = self._run
        if self._closed or run.ended.is_set():
            return Decision(False, "The task has ended.")
        if call.name in BUILT_IN and call.name not in self._tools and run.plan.policy.offers(call.name):
            self.rejected(call, reason := f"{call.name} is not among this agent's tools.")
            return Decision(False, reason)
        try:
            if too_deep(call.input):
                raise BadInput(f"The arguments are nested over {MAX_DEPTH} deep. Call again.")
            call = run.gate.canonical(_encodable(call))
        except BadInput as error:
            self.rejected(call, str(error))
            return Decision(False, str(error))
        entry = self._begin(call)
        run.limits.patient.add(self._key(call))  # an approval has its own timeout
        try:
            with run.inside():
                permit = await run.gate.admit(call, read_only=self._reads_only(call))
            entry.call = permit.call
            why = f"approved, since {', and '.join(permit.asked)}" if permit.asked else "no approval needed"
            run.log.debug("Call %s is allowed in %s mode: %s.", call.id, run.plan.policy.mode, why)
            where = permit.call, run.plan.policy.folders[0], self._state
            if not lent and (stale := await asyncio.to_thread(before_vendors_write, *where)):
                self.rejected(call, stale)
                return Decision(False, stale)
            wrapper = await self._clear_the_way(entry, permit.reach)
        except Refusal as refusal:
            return Decision(False, self._deny(entry, call, refusal))
        if self._closed or run.ended.is_set():
            return Decision(False, "The task has ended.")
        if call.name != "Bash" and "." not in call.name:  # so do commands and MCP calls
            run.limits.resume(self._key(call))
        entry.reach = permit.reach
        return Decision(
            True, input=permit.call.input, changed=permit.call.input != call.input, wrapper=wrapper
        )

    async def finish(self, call_id: str, output: str, *, is_error: bool = False) -> str:
        if (entry := self._open.get(call_id)) and entry.reach and entry.targets:
            workspace = self._run.plan.policy.folders[0]
            await asyncio.to_thread(after_vendors_write, entry.call, workspace, self._state)
        return await self._finish(call_id, ToolOutput(output, is_error))

    def rejected(self, call: Call, message: str) -> None:
        if call.id in self._ended or self._closed:
            return
        entry = self._open.get(call.id) or self._begin(
            replace(call, input={}) if too_deep(call.input) else _encodable(call)
        )
        # A tool that the policy switches off is not offered, so the vendor refuses it before the gate can.
        if denial := self._run.plan.policy.switched_off(call.name):
            self._deny(entry, call, Refusal(denial))
        else:
            self._end(entry, ToolOutput(message, is_error=True))
            self._report_step()
        if entry.writing:
            self._in_the_background(entry)

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any], *, call_id: str, vendor_name: str | None = None
    ) -> ToolOutput:
        tool = self._tools.get(name)
        call = Call(call_id, tool.name if tool else name, dict(arguments), vendor_name or name)
        if tool is None:
            self.rejected(call, message := f"There is no tool {name}. Use one of {', '.join(self._tools)}.")
            return ToolOutput(message, is_error=True)
        if not tool.read_only:
            return await self._lend(tool, call, [])
        earlier = list(self._reading)
        self._reading.append(ended := asyncio.Event())
        try:
            return await self._lend(tool, call, earlier)
        finally:
            self._reading.remove(ended)
            ended.set()

    async def _lend(self, tool: Tool, call: Call, earlier: list[asyncio.Event]) -> ToolOutput:
        run, call_id = self._run, call.id
        decision = await self.decide(call, lent=True)
        if not decision.allowed:
            return ToolOutput(decision.reason, is_error=True)
        context = ToolContext(
            task_id=run.task_id,
            call_id=call_id,
            workspace=run.plan.policy.folders[0],
            cancelled=run.ended,
            env=run.sandbox.env,
            wrapper=decision.wrapper,
            unreadable=run.plan.policy.unreadable,
            mounts=run.plan.policy.mounts,
            private_addresses=run.plan.options.private_addresses,
            emit=self.emit,
            state=self._state,
            exits=run.tool_exits,
            goes_on=self._open.get(call_id, _Open(call)).goes_on,
        )
        try:
            with run.inside(), run.trace.running(call_id, self._parent) if run.trace else nullcontext():
                output = await tool.run(decision.input, context)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            run.log.debug("The tool %s raised.", tool.name, error=error)
            output = ToolOutput(f"{type(error).__name__}: {error}", is_error=True)
        # Reads that run together report in the order given, whichever ends first.
        for ended in earlier:
            await ended.wait()
        note = await self._finish(call_id, output)
        return replace(output, text="\n\n".join(filter(None, [run.conceal(output.text), note])))

    def close(self) -> None:
        """Give every call that is still open its result. Nothing more is reported afterwards."""
        for entry in list(self._open.values()):
            self._end(entry, ToolOutput("Interrupted before it ended.", is_error=True))
        self.record_text()
        self._goes_on = False
        self._report_step(now=True)
        self._closed = True

    def _deny(self, entry: _Open, call: Call, refusal: Refusal) -> str:
        """End a call as denied. Returns what the model is to be told."""
        self._run.denials.append(
            Denial(
                call_id=call.id, name=call.name, input=call.input, reason=refusal.reason, rule=refusal.rule
            )
        )
        message = f"Permission denied for {call.name}. {refusal.reason}"
        self._end(entry, ToolOutput(message, is_error=True), denied=True)
        self._report_step()
        return message

    async def _clear_the_way(self, entry: _Open, reach: Reach) -> tuple[str, ...]:
        """Have the baseline and the sandbox ready for a call that the gate lets through."""
        run, call = self._run, entry.call
        try:
            reporter = run.reporter if self._may_write(call) else None
            if reporter:
                await reporter.ready()
            wrapper: tuple[str, ...] = ()
            seen = None
            if call.name == "Bash" and run.plan.policy.runs_here(call.input):
                entry.sandbox = run.sandbox
                wrapper, seen = await asyncio.to_thread(self._enter, run.sandbox, call, reach, reporter)
            touched, real = accesses(call.name, call.input), run.plan.policy.real
            entry.targets = [*{Path(real(*each)): None for each in touched if each[1] != "read"}]
            if reporter:
                # A hook, such as a formatter, may change other files too.
                hooks = run.plan.overrides.hooks.get("PostToolUse", ())
                hooked = any(hook.matches(call.name, call.vendor_name) for hook in hooks)
                scope = Scope() if hooked else Scope(entry.targets or None, seen)
                for each in (reporter, *(run.left_behind if call.name not in BUILT_IN else ())):
                    await each.before_write(scope, entry.targets)
                    entry.writing = [*entry.writing, (each, scope)]
        except TaskError as error:
            run.stop(error)
            raise Refusal(error.message) from error
        except Exception as error:
            raise Refusal(f"The sandbox cannot be set up: {error}.") from error
        return wrapper

    def _enter(
        self, sandbox: Sandbox, call: Call, reach: Reach, reporter: Reporter | None
    ) -> tuple[tuple[str, ...], Witness | None]:
        words, policy, site = sandbox.enter(self._key(call), reach), self._run.plan.policy, self._run.site
        watched = reporter and not reporter.alone and sandbox.confines(reach)
        seen = witness(policy.folders, sandbox.env, site.folder) if site and watched else None
        return (*(seen.words if seen else ()), *words), seen

    async def _finish(self, call_id: str, output: ToolOutput) -> str:
        run, entry = self._run, self._open.get(call_id)
        if self._closed or (entry is None and (call_id in self._ended or output.is_error)):
            return ""
        if entry is None or (entry.reach is None and not output.is_error):
            error = TaskError("internal", "A tool ran without passing the gate, so the task was stopped.")
            run.stop(error)
            raise error
        self._end(entry, output)
        call = entry.call
        notes, self._untold = self._untold, []
        if entry.targets and not output.is_error:
            await asyncio.to_thread(run.sandbox.keep, entry.targets)
        goes_on = entry.background or (
            call.name == "Bash" and call.input.get("run_in_background") and not output.is_error
        )
        if entry.sandbox and entry.reach:
            if not goes_on:
                notes.append(await asyncio.to_thread(entry.sandbox.leave, self._key(call)))
            notes.append(entry.sandbox.explain(entry.reach, output.text))
        if entry.reach:
            try:
                with run.inside():
                    notes.append(await run.gate.after(call, run.conceal(output.text)))
            except TaskError as error:
                run.stop(error)
        if entry.background:
            entry.background.add_done_callback(lambda _: self._in_the_background(entry))
        elif not goes_on:
            await self._report_writes(entry)
        self._report_step()
        return "\n".join(filter(None, notes))

    async def _report_writes(self, entry: _Open) -> None:
        for reporter, scope in entry.writing:
            try:
                await reporter.after_write(scope, self._emit_late)
            except TaskError as error:
                self._run.stop(error)

    def _in_the_background(self, entry: _Open) -> None:
        """Note the end of work that no call waits for. At the task's end, its own tidying does that."""

        async def note() -> None:
            if entry.sandbox and (
                text := await asyncio.to_thread(entry.sandbox.leave, self._key(entry.call))
            ):
                self._untold.append(text)
            await self._report_writes(entry)

        if not self._run.ended.is_set():
            self._run.afterwards.add(task := asyncio.create_task(note()))
            task.add_done_callback(self._run.afterwards.discard)

    def _emit_late(self, event: Event) -> None:
        event.parent_call_id = self._parent
        self._run.report(event)

    def _may_write(self, call: Call) -> bool:
        if call.name in BUILT_IN:
            return call.name in WRITERS or call.name == "Bash"
        plan = self._run.plan
        ours = (OUTPUT, *(TEAM if plan.team else ()), *(MEMORY if plan.memory else ()))
        return not self._reads_only(call) and call.name not in ours

    def _reads_only(self, call: Call) -> bool:
        return call.read_only or call.name in self._read_only

    def _key(self, call: Call) -> str:
        return f"{self._parent}/{call.id}"

    def _begin(self, call: Call) -> _Open:
        self.record_text()
        self._goes_on, self._said_this_turn = True, False
        self._ended.discard(call.id)
        self._open[call.id] = entry = _Open(call)
        self.emit(
            ToolCallEvent(
                call_id=call.id, name=call.name, input=dict(call.input), vendor_name=call.vendor_name
            )
        )
        return entry

    def _end(self, entry: _Open, output: ToolOutput, *, denied: bool = False) -> None:
        call = entry.call
        if self._open.pop(call.id, None) is None:
            return
        self._ended.add(call.id)
        self._all_ended.set()
        self._run.limits.resume(self._key(call))
        text = self._run.conceal(output.text)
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
        self.emit(event)
        self._run.tool_calls.append(
            ToolCall(
                call_id=call.id,
                name=call.name,
                input=call.input,
                output=event.output,
                is_error=output.is_error,
                denied=denied,
                parent_call_id=self._parent,
            )
        )

    def _report_step(self, *, now: bool = False) -> None:
        """Vendors give a reply's usage before, among or after its calls; its metrics always come after."""
        step = self._unreported
        if step and (now or self._ended.issuperset(step.call_ids)):
            self._unreported = None
            self._run.stream.push_when(
                self._run.meter.ready(), lambda: self._run.meter.metrics(step, self._parent)
            )
            goes_on, self._goes_on = self._goes_on, False
            if goes_on and (error := self._run.limits.reached()):
                self._run.stop(error)


def _encodable(call: Call) -> Call:
    """JSON can spell half of a surrogate pair, which no file, event or request can hold."""
    try:
        to_json(dict(call.input), serialize_unknown=True)
    except PydanticSerializationError:
        text = json.dumps(dict(call.input), ensure_ascii=False)
        return replace(call, input=json.loads(text.encode(errors="replace")))
    return call
