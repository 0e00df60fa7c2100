"""claude-agent-sdk's `query`, on any adapter. Importing this does not import the SDK."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from code_agent.adapter import load
from code_agent.errors import ConfigError, UnsupportedError

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions, Message

    from code_agent.adapter.choices import Choice


def query(
    *,
    prompt: str | AsyncIterable[dict[str, Any]],
    options: "ClaudeAgentOptions | None" = None,
    adapter: "Choice | Sequence[Choice]" = "claude",
    transport: None = None,
    **run_options: Any,
) -> "AsyncGenerator[Message, None]":
    """Run a prompt with claude-agent-sdk's options, and yield its messages. See docs/migrating.md.

    `adapter` is anything that `create_agent` takes. `run_options` are code_agent's own, and beat `options`.
    Leaving the loop cancels the task.
    """
    if find_spec("claude_agent_sdk") is None:
        raise ConfigError('query needs claude-agent-sdk\'s types. Run: pip install "code-agent-sdk[claude]"')
    if transport is not None:
        raise UnsupportedError("query cannot take a transport; choose the backend with adapter=.")
    return _messages(prompt, options, adapter, run_options)


async def _messages(
    prompt: str | AsyncIterable[dict[str, Any]],
    options: "ClaudeAgentOptions | None",
    adapter: "Choice | Sequence[Choice]",
    run_options: dict[str, Any],
) -> "AsyncGenerator[Message, None]":
    await asyncio.to_thread(load, "code_agent_claude.dropin_messages")
    from code_agent_claude.dropin_messages import MessageTranslator, turns
    from code_agent_claude.dropin_options import in_process_tools, translate

    agent, mapped, approvals = await asyncio.to_thread(translate, options, adapter, run_options)
    options, translator = approvals.options, MessageTranslator(approvals)
    mapped["custom_tools"] = await in_process_tools(options)
    if options.continue_conversation and not options.resume:
        folder = run_options.get("repo_path") or options.cwd or "."
        latest = await agent.sessions.list(folder, limit=1)
        mapped |= {"resume": latest[0].id} if latest else {"fork": False}
    async with agent, agent.conversation(**mapped) as conversation:
        async for turn in turns(prompt):
            # The SDK's budget is for the whole query, and ours for one task.
            left = options.max_budget_usd and options.max_budget_usd - (translator.cost or 0)
            if left is not None and left <= 0:
                yield translator.out_of_budget()
                break
            approvals.task = task = await conversation.run(turn, **{"max_cost_usd": left, **run_options})
            translator.follow(task)
            async for event in task.stream:
                for message in translator.tell(event):
                    yield message
            for message in translator.conclude(await task.wait()):
                yield message
    translator.raise_for_status()
