"""An `on_approval` that asks a model whether a call fits what the user asked for."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from code_agent._runtime.slots import close_if_idle
from code_agent._system.callbacks import invoke
from code_agent.adapter.choices import Choice
from code_agent.agent import Agent, _running
from code_agent.create import create_agent
from code_agent.errors import CodeAgentError, ConfigError
from code_agent.permissions.calls import Allow, ApprovalRequest, Deny

if TYPE_CHECKING:
    from code_agent.approver.judge import Ruling

log = logging.getLogger("code_agent")


class ModelApprover:
    """An `on_approval` callback that asks a model to allow or deny each call.

    Any other answer goes to `fallback`.
    """

    def __init__(
        self,
        judge: Agent | Choice | Sequence[Choice] = "native",
        /,
        *,
        fallback: Callable[..., Any] | None = None,
        timeout: float = 60,
        **options: Any,
    ) -> None:
        """`judge` is an agent, or with `options` such as `model` what `create_agent` takes.

        Doubt goes to `fallback`, which is any `on_approval`; without one it denies. The model has `timeout`
        seconds to answer.
        """
        if fallback is not None and not callable(fallback):
            raise ConfigError("The fallback must be a function that takes the request, like on_approval.")
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
            raise ConfigError("The approver's timeout must be a number of seconds above 0.")
        if isinstance(judge, Agent) and options:
            raise ConfigError(f"Give {', '.join(options)} to the agent, or name an adapter in its place.")
        self._agent = judge if isinstance(judge, Agent) else create_agent(judge, **options)
        self._fallback, self._timeout = fallback, timeout

    async def __call__(self, request: ApprovalRequest) -> Any:
        verdict, reason = await self._ruling(request)
        log.debug("The approving model's verdict on call %s: %s.", request.call_id, verdict)
        if verdict == "allow":
            return Allow()
        if verdict == "deny":
            return Deny(f"The approving model refused it: {reason}")
        doubt = f"{request.reason}, and the approving model left it open ({reason.rstrip('.')})"
        if self._fallback is None:
            return Deny(f"It needs approval, because {doubt}.")
        return await invoke(self._fallback, replace(request, reason=doubt))

    async def aclose(self) -> None:
        """End the judge's idle processes now, rather than after a minute or at exit."""
        await asyncio.gather(*map(close_if_idle, self._agent.adapters))

    async def _ruling(self, request: ApprovalRequest) -> "Ruling":
        run = next((task._run for task in list(_running) if task.id == request.task_id), None)
        # Only the adapters and their accounts are used. With every tool denied, a hosted one is refused.
        options = {"tools": {"deny": ["*"]}}
        try:
            async with asyncio.timeout(self._timeout):
                prepared = await asyncio.to_thread(self._agent.prepare, "-", options)
                from code_agent.approver.judge import judge

                return await judge(prepared.plan, request, run)
        except TimeoutError:
            problem = f"it gave no answer within {self._timeout:g} s"
        except Exception as error:
            problem = f"it failed: {error if isinstance(error, CodeAgentError) else type(error).__name__}"
        log.warning("The approving model could not judge a %s call; %s", request.name, problem)
        return "doubt", problem
