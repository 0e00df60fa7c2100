"""For mypy only. A line with `type: ignore` must be an error: strict mode reports an unused one."""

from pathlib import Path
from typing import Any

from agents.models.interface import Model
from claude_agent_sdk import HookMatcher
from pydantic import BaseModel

from code_agent import (
    Allow,
    ApprovalRequest,
    ClaudeCodeAgent,
    CodexAgent,
    CompositeBackend,
    FilesystemBackend,
    MemoryStore,
    ModelApprover,
    NativeAgent,
    RunOptions,
    StateBackend,
    create_agent,
    race,
    run_batch,
    tool,
)


class Answer(BaseModel):
    text: str


@tool
def look(path: str) -> str:
    return path


async def approve(request: ApprovalRequest) -> Allow:
    return Allow()


def hook(payload: dict[str, Any]) -> None: ...


async def accepted(key: str | None, model: Model, composite: CompositeBackend) -> None:
    agent = create_agent("native", max_concurrency=2, store=MemoryStore(), temporal="host:7233", adapter=None)
    rules = {"deny": ["Bash(git push:*)"]}
    await agent.run("Go", repo_path="src", additional_directories=[Path("a"), "b"], tools=rules, api_key=key)
    await agent.prompt("Go", model=model, max_turns=None, timeout=30, max_cost_usd=0.5, env={"A": "1"})
    await agent.warm(system_prompt={"replace": "Be brief."}, output_schema=Answer, team=True)
    agent.prompt_sync("Go", custom_tools=[look, hook], on_approval=approve, on_event=print, mcp="mcp.json")
    await agent.run("Go", on_approval=ModelApprover(), mcp={"servers": [{"id": "a", "command": "b"}]})
    await agent.run("Go", repo_url="https://example.com/a.git", ref="main", mcp=["a"], custom_tools=["b"])
    await agent.run(
        "Go", hooks={"PreToolUse": [{"matcher": "Edit", "hooks": [hook]}], "Stop": [HookMatcher()]}
    )
    await agent.conversation(backend=StateBackend()).prompt("Go", agents={"a": {"prompt": "b"}})
    careful: RunOptions = {"permission_mode": "strict", "backend": composite}
    await race(["claude", agent], "Go", check="pytest -q", first=True)
    await run_batch(agent, "tasks.jsonl", "out", **careful)
    ClaudeCodeAgent(binary="claude", vendor={"anthropic": {"effort": "low"}})
    NativeAgent(backend={"spec": StateBackend()})
    CodexAgent(reasoning="high", auth={"openai_api_key": key})
    NativeAgent(backend=FilesystemBackend("."), context_window=8000, compaction={"threshold": 0.5})


async def rejected() -> None:
    agent = create_agent(permision_mode="auto")  # type: ignore[call-arg]
    await agent.run("Go", permision_mode="auto")  # type: ignore[call-arg]
    await agent.prompt("Go", max_turns="many")  # type: ignore[arg-type]
    agent.prompt_sync("Go", permission_mode="lax")  # type: ignore[arg-type]
    await agent.warm(store=None)  # type: ignore[call-arg]
    await agent.conversation(max_turns="many").run("Go")  # type: ignore[arg-type]
    await agent.conversation().run("Go", model=5)  # type: ignore[arg-type]
    await agent.conversation().prompt("Go", hooks={"Stopp": []})  # type: ignore[arg-type]
    await race(["claude"], "Go", max_turns="many")  # type: ignore[arg-type]
    await run_batch(agent, "tasks.jsonl", "out", permision_mode="auto")  # type: ignore[call-arg]
    ClaudeCodeAgent(max_turns="many")  # type: ignore[arg-type]
    CodexAgent(max_turns="many")  # type: ignore[arg-type]
    NativeAgent(permision_mode="auto")  # type: ignore[call-arg]
