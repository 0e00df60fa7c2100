"""Our agent and each peer, in one shape: a prompt and a folder in, pieces of text out.

Each imports only its own SDK, so `python -m benchmarks.clients PEER PROMPT FOLDER` is a one-shot script.
"""

import asyncio
import json
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

Pieces = AsyncGenerator[str, None]
Stream = Callable[[str, Path], Pieces]
Client = Callable[[], AbstractAsyncContextManager[Stream]]

MODELS = {"claude": "claude-sonnet-5-6", "codex": "gpt-5.5", "native": "gpt-5.5"}

files_read: list[str] = []


def agent(adapter: str, **options: Any) -> Any:
    from code_agent import create_agent

    return create_agent(adapter, model=MODELS[adapter], **options)


@asynccontextmanager
async def ours(adapter: str, **options: Any) -> AsyncIterator[Stream]:
    async def stream(prompt: str, repo: Path) -> Pieces:
        task = await running.run(prompt, repo_path=repo)
        async for event in task.stream:
            if event.type == "token":
                yield event.content
            elif event.type == "tool_result" and event.name == "Read" and not event.is_error:
                files_read.append(event.call_id)
        (await task.wait()).raise_for_status()

    async with agent(adapter, **options) as running:
        yield stream


def _claude_options(repo: Path) -> Any:
    from claude_agent_sdk import ClaudeAgentOptions

    return ClaudeAgentOptions(
        cwd=repo,
        model=MODELS["claude"],
        system_prompt={"type": "preset", "preset": "claude_code"},
        include_partial_messages=True,
    )


async def _claude_text(messages: AsyncIterator[Any]) -> Pieces:
    async for message in messages:
        if text := getattr(message, "event", {}).get("delta", {}).get("text"):
            yield text


@asynccontextmanager
async def claude_query() -> AsyncIterator[Stream]:
    from claude_agent_sdk import query

    yield lambda prompt, repo: _claude_text(query(prompt=prompt, options=_claude_options(repo)))


@asynccontextmanager
async def claude_connected(repo: Path) -> AsyncIterator[Stream]:
    """A client that its caller connected ahead of one task."""
    from claude_agent_sdk import ClaudeSDKClient

    async def stream(prompt: str, _: Path) -> Pieces:
        await client.query(prompt)
        async for text in _claude_text(client.receive_response()):
            yield text

    async with ClaudeSDKClient(_claude_options(repo)) as client:
        yield stream


def _codex_settings() -> tuple[str, ...]:
    url = json.dumps(os.environ["OPENAI_BASE_URL"])
    # Codex would otherwise call GitHub and chatgpt.com.
    offline = ("plugins", "apps", "api_key_model_discovery", "workspace_dependencies")
    return (
        f'model="{MODELS["codex"]}"',
        'model_provider="scripted"',
        f'model_providers.scripted={{name="scripted",base_url={url},env_key="OPENAI_API_KEY"}}',
        "analytics.enabled=false",
        *(f"features.{name}=false" for name in offline),
    )


@asynccontextmanager
async def codex_sdk() -> AsyncIterator[Stream]:
    from openai_codex import AsyncCodex, CodexConfig, Sandbox

    async def stream(prompt: str, repo: Path) -> Pieces:
        thread = await codex.thread_start(cwd=str(repo), sandbox=Sandbox.workspace_write)
        event: Any
        async for event in (await thread.turn(prompt)).stream():
            if event.method == "item/agentMessage/delta":
                yield event.payload.delta

    async with AsyncCodex(CodexConfig(config_overrides=_codex_settings())) as codex:
        yield stream


@asynccontextmanager
async def codex_exec() -> AsyncIterator[Stream]:
    from codex_cli_bin import bundled_codex_path

    async def stream(prompt: str, repo: Path) -> Pieces:
        child = await asyncio.create_subprocess_exec(
            *(bundled_codex_path(), "exec", "--json", "--sandbox=workspace-write"),
            *(*(f"--config={each}" for each in _codex_settings()), prompt),
            cwd=repo,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        assert child.stdout
        try:
            async for line in child.stdout:
                if (item := json.loads(line).get("item", {})).get("type") == "agent_message":
                    yield item["text"]
        except BaseException:
            child.kill()
            raise
        finally:
            await child.wait()

    yield stream


def _reader(repo: Path) -> Callable[[str], str]:
    def Read(file_path: str) -> str:
        """Read a file."""
        text = (repo / file_path).read_text()
        files_read.append(file_path)
        return text

    return Read


@asynccontextmanager
async def openai_agents() -> AsyncIterator[Stream]:
    from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool
    from openai import AsyncOpenAI

    async def stream(prompt: str, repo: Path) -> Pieces:
        model = OpenAIResponsesModel(MODELS["native"], client)
        coder = Agent(name="Coder", model=model, tools=[function_tool(_reader(repo))])
        run = Runner.run_streamed(coder, prompt, max_turns=1000, run_config=RunConfig(tracing_disabled=True))
        async for event in run.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    async with AsyncOpenAI() as client:
        yield stream


@asynccontextmanager
async def pydantic_ai() -> AsyncIterator[Stream]:
    from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
    from pydantic_ai.models.openai import OpenAIResponsesModel

    async def stream(prompt: str, repo: Path) -> Pieces:
        coder = Agent(model, tools=[_reader(repo)])
        async with coder.run_stream_events(prompt, usage_limits=UsageLimits(request_limit=1000)) as events:
            async for event in events:
                match event:
                    case PartStartEvent(part=TextPart(content=text)):
                        yield text
                    case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                        yield text

    model = OpenAIResponsesModel(MODELS["native"])
    yield stream


@asynccontextmanager
async def deepagents() -> AsyncIterator[Stream]:
    from deepagents import create_deep_agent
    from langchain_openai import ChatOpenAI

    async def stream(prompt: str, repo: Path) -> Pieces:
        if repo not in graphs:
            graphs[repo] = create_deep_agent(model, tools=[_reader(repo)])
        messages = {"messages": [{"role": "user", "content": prompt}]}
        async for message, _ in graphs[repo].astream(messages, stream_mode="messages"):
            if message.type == "AIMessageChunk":
                yield str(message.text)

    graphs: dict[Path, Any] = {}
    model = ChatOpenAI(model=MODELS["native"], use_responses_api=True)
    yield stream


PEERS: dict[str, tuple[str, Client]] = {
    "claude": ("`claude_agent_sdk.query`", claude_query),
    "codex": ("`openai-codex`", codex_sdk),
    "native": ("openai-agents", openai_agents),
}


async def _one_shot(adapter: str, prompt: str, repo: str) -> None:
    async with PEERS[adapter][1]() as stream:
        async for text in stream(prompt, Path(repo)):
            print(text, end="", flush=True)


if __name__ == "__main__":
    asyncio.run(_one_shot(*sys.argv[1:]))
