"""The server's command line and environment, and a thread's parameters."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from code_agent.adapter import Image, Setup
from code_agent.adapter.support import MAX_RETRIES
from code_agent_codex.fixed import FIXED

Json = dict[str, Any]

GATE = "code_agent_gate"
"""The MCP server that Codex's hooks call."""
RETRY_LOG = "codex_core::responses_retry"
_PROVIDER = "code_agent"
_FOR_EVER = 30 * 24 * 3600  # seconds; the core times approvals out


def arguments() -> list[str]:
    settings = [f"{key}={json.dumps(value)}" for key, value in FIXED.items()]
    settings += [
        _hook("PreToolUse", "*", "before", "tool_input"),
        _hook("PostToolUse", "^(apply_patch|mcp__.*)$", "after", "tool_response"),
    ]
    return ["app-server", *(f"--config={setting}" for setting in settings)]


def _hook(event: str, matcher: str, tool: str, subject: str) -> str:
    fields = f'id="${{tool_use_id}}",name="${{tool_name}}",subject="${{{subject}}}"'
    handler = f'type="mcp_tool",server="{GATE}",tool="{tool}",timeout={_FOR_EVER},input={{{fields}}}'
    blocking = ',onFailure="block"' if event == "PreToolUse" else ""
    return f'hooks.{event}=[{{matcher="{matcher}",hooks=[{{{handler}{blocking}}}]}}]'


def environment(host: Mapping[str, str], home: Path, *, trust_repo: bool) -> dict[str, str]:
    """The host's variables, less those that steer Codex or hold a model key."""
    dropped = ("CODEX_", "OPENAI_", "ANTHROPIC_", "CLAUDE", "OTEL_", "RUST_LOG", "TRACEPARENT", "TRACESTATE")
    kept = ("CODEX_CA_CERTIFICATE", "CODEX_REFRESH_TOKEN_URL_OVERRIDE")
    env = {name: value for name, value in host.items() if name in kept or not name.startswith(dropped)}
    if not trust_repo:
        # Codex runs `git status` outside any sandbox, and that would run the repo's filters.
        env["GIT_DIR"] = os.devnull
    # Only the log says how long Codex will wait before a retry, and it would wait for hours.
    env["RUST_LOG"] = f"error,{RETRY_LOG}=warn"
    # A proxy would otherwise be sent the hooks' calls.
    direct = ",".join(filter(None, [host.get("NO_PROXY") or host.get("no_proxy"), "127.0.0.1"]))
    return env | {"CODEX_HOME": str(home), "NO_PROXY": direct, "no_proxy": direct, "NO_COLOR": "1"}


def thread(setup: Setup, *, tools: list[Json], login: bool, gate: str, hooks: Json) -> Json:
    """The parameters of `thread/start`. `gate` is the hooks' URL, and `hooks` their hashes."""
    config: Json = {}
    if setup.reasoning == "off":
        config = {"model_reasoning_effort": "none"}
    elif setup.reasoning:
        config = {"model_reasoning_effort": setup.reasoning, "model_reasoning_summary": "auto"}
    config |= {key.removeprefix("config."): value for key, value in setup.own.items() if key != "verbose"}
    config |= {
        f"model_providers.{_PROVIDER}": _provider(setup, login),
        # Left unset, Codex would come to trust the folder by itself.
        "projects": {str(setup.workspace): {"trust_level": "trusted" if setup.trust_repo else "untrusted"}},
        "bypass_hook_trust": setup.trust_repo,
        # A hook whose hash is not listed is skipped in silence.
        "hooks.state": hooks,
        f"mcp_servers.{GATE}": {
            "url": gate,
            "enabled": True,
            "required": True,
            "enabled_tools": ["before", "after"],
            "tool_timeout_sec": _FOR_EVER,
        },
    }
    surroundings = f"The working directory is {setup.workspace}. The shell is bash."
    return {
        "cwd": str(setup.workspace),
        "model": setup.model,
        "modelProvider": _PROVIDER,
        "baseInstructions": setup.system_prompt,
        "developerInstructions": f"{surroundings}\n\n{setup.instructions}".rstrip(),
        "dynamicTools": tools,
        # Codex runs no command here. So set, it asks before every patch and needs no sandbox of its own.
        "approvalPolicy": "untrusted",
        "approvalsReviewer": "user",
        "sandbox": "danger-full-access",
        "ephemeral": True,
        "experimentalRawEvents": True,
        "config": config,
    }


def _provider(setup: Setup, login: bool) -> Json:
    key, url = setup.credentials.api_key, setup.credentials.base_url
    return {
        # The name turns on what only OpenAI's servers have, such as remote compaction.
        "name": "custom" if url else "OpenAI",
        "requires_openai_auth": login,
        # Only stream retries are announced, and the two counts multiply.
        "request_max_retries": 0,
        "stream_max_retries": MAX_RETRIES,
        **({"base_url": url} if url else {}),
        **({"experimental_bearer_token": key} if key else {}),
    }


def today() -> Json:
    content = [{"type": "input_text", "text": f"Today is {date.today()}."}]
    return {"type": "message", "role": "developer", "content": content}


def user_input(prompt: Sequence[str | Image]) -> list[Json]:
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "url": part.data_url}
        for part in prompt
    ]
