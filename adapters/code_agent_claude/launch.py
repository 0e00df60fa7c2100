"""The options and environment with which Claude Code is started for a Setup."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from shlex import quote
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions

from code_agent.adapter import Setup, TaskError
from code_agent.adapter.support import LONGEST_PAUSE, MAX_RETRIES, processes
from code_agent_claude.journal import PROJECT
from code_agent_claude.login import BEARER, LOGIN, login_folder

SERVER = "code_agent"
"""The in-process MCP server that offers the core's tools."""
FOREVER = 2_000_000
"""Seconds. Its milliseconds still fit a JavaScript timer."""

_LAUNCHER = "repo-launcher"
_BUDGETS = {"low": 2_000, "medium": 10_000, "high": 31_999}

_INHERITED = {
    *("HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "CLAUDE_CODE_CERT_STORE"),
    *("CLAUDE_CODE_CLIENT_CERT", "CLAUDE_CODE_CLIENT_KEY", "CLAUDE_CODE_CLIENT_KEY_PASSPHRASE"),
}
_FIXED = {
    # Claude Code runs git, ps and others unconfined, and the user's PATH may hold a folder of the workspace.
    "PATH": "/usr/bin:/bin:/usr/sbin:/sbin",
    # Its own git calls would run the programs that the repo's .git/config names.
    "GIT_DIR": os.devnull,
    "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1",
    "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "ENABLE_CLAUDEAI_MCP_SERVERS": "false",
    "CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    # With our tool called Agent, the prompt would list Claude Code's own sub-agents.
    "CLAUDE_AGENT_SDK_DISABLE_BUILTIN_AGENTS": "1",
    # A slow call of our tools would go on in the background, and get a second result.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    # Our tools keep their names, are in the first request, and take the time and room that they need.
    "CLAUDE_AGENT_SDK_MCP_NO_PREFIX": "1",
    "ENABLE_TOOL_SEARCH": "false",
    "CLAUDE_CODE_MAX_MCP_DESCRIPTION_LENGTH": "1000000",
    "MAX_MCP_OUTPUT_TOKENS": "1000000",
    "MCP_TOOL_TIMEOUT": str(FOREVER * 1000),
    "CLAUDE_CODE_SDK_MCP_TOOL_IDLE_TIMEOUT": str(FOREVER * 1000),
    "CLAUDE_CODE_MAX_TOOL_USE_CONCURRENCY": "1000",
    # The transcript is in a known place, and whole before a turn's result is sent.
    "CLAUDE_CODE_PROJECT_DIR_NAME": PROJECT,
    "CLAUDE_CODE_EAGER_FLUSH": "1",
    "CLAUDE_CODE_MAX_RETRIES": str(MAX_RETRIES),
    # Otherwise it gives up on a 529 after two retries. The connection counts them, and bounds each wait.
    "CLAUDE_CODE_RETRY_WATCHDOG": "1",
    "CLAUDE_CODE_RETRY_WATCHDOG_SCOPE": "capacity",
    "CLAUDE_CODE_RETRY_WATCHDOG_MAX_WAIT_MS": str(MAX_RETRIES * LONGEST_PAUSE * 1000),
    # After a 400 it would send the very same request once more.
    "CLAUDE_CODE_DISABLE_REPLAYED_THINKING_PROBE": "1",
    # Whether a silent server has stalled is for the core's stall_timeout to say.
    "CLAUDE_ENABLE_STREAM_WATCHDOG": "0",
    "CLAUDE_ENABLE_BYTE_WATCHDOG": "0",
    "API_FORCE_IDLE_TIMEOUT": "0",
    "API_TIMEOUT_MS": str(FOREVER * 1000),
    "CLAUDE_CODE_DEBUG_LOG_LEVEL": "error",
}


def home_folder(setup: Setup) -> Path:
    """Claude Code's configuration folder for this connection."""
    return setup.private / "claude"


def environment(setup: Setup, inherited: Mapping[str, str]) -> dict[str, str]:
    """The whole environment of the process. A key goes by file descriptor instead, where one can."""
    credentials, home = setup.credentials, str(home_folder(setup))
    extra = None if setup.temperature is None else json.dumps({"temperature": setup.temperature})
    # The host's headers may hold its own key, which is not for an address that came in `env`.
    headers = None if credentials.address_in_env else inherited.get("ANTHROPIC_CUSTOM_HEADERS")
    chosen = {
        "CLAUDE_CONFIG_DIR": home,
        "CLAUDE_CODE_TMPDIR": home,
        "TMPDIR": home,
        "CLAUDE_CODE_SHELL_PREFIX": f"{home}/{_LAUNCHER}" if setup.trust_repo else None,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(setup.max_output_tokens) if setup.max_output_tokens else None,
        "CLAUDE_CODE_EXTRA_BODY": extra,
        # The login stays where it is, so that a refreshed token reaches the user's own Claude Code too.
        "CLAUDE_SECURESTORAGE_CONFIG_DIR": login_folder() if credentials.source == LOGIN else home,
        # After a 400 or a 404 it would silently try an older model.
        "CLAUDE_CODE_NO_MODEL_FALLBACK": None if "fallback_model" in setup.own else "1",
        "CLAUDE_AGENT_SDK_CLIENT_APP": setup.own.get("client_app"),
        "ANTHROPIC_BASE_URL": credentials.base_url,
        "ANTHROPIC_CUSTOM_HEADERS": headers,
        BEARER: credentials.api_key if credentials.source == BEARER else None,
        # For the repo's hooks. Otherwise a conversation's process would be killed with each task's strays.
        processes.MARKER: setup.env.get(processes.MARKER) if setup.trust_repo else None,
    }
    return {
        **{name: value for name, value in inherited.items() if name.upper() in _INHERITED},
        **_FIXED,
        **{name: value for name, value in chosen.items() if value is not None},
    }


def prepare(program: Path, setup: Setup, session: str) -> ClaudeAgentOptions:
    """The SDK's options, less the callbacks. What is too long or too private for argv goes into files."""
    home = home_folder(setup)
    home.mkdir(mode=0o700, exist_ok=True)

    def file(name: str, text: str) -> str:
        (home / name).write_text(text, encoding="utf-8", errors="replace")
        return str(home / name)

    settings: dict[str, Any] = {
        # Otherwise another local process could send this one prompts, through its socket.
        "crossSessionInbound": "refuse",
        # The core judges a call of its tools when it is asked to run it.
        "permissions": {"allow": [f"mcp__{SERVER}"]},
    }
    # Only the log has the server's message for a request that is being retried.
    flags: dict[str, str | None] = {"debug-to-stderr": None}
    # Otherwise a resumed conversation keeps its first system prompt.
    flags["system-prompt-snapshot"] = "off"
    if setup.journal is None:
        flags["no-session-persistence"] = None
    if setup.trust_repo:
        (home / _LAUNCHER).write_bytes(os.fsencode(_launcher(setup.env)))
        (home / _LAUNCHER).chmod(0o700)
        settings["hooks"] = _repo_hooks(setup.workspace)
        if servers := _table(setup.workspace / ".mcp.json", "mcpServers"):
            flags["mcp-config"] = file("repo-mcp.json", json.dumps({"mcpServers": servers}))
    if setup.instructions:
        flags["append-system-prompt-file"] = file("instructions.txt", setup.instructions)
    return ClaudeAgentOptions(
        cli_path=program,
        model=setup.model,
        system_prompt={"type": "preset", "preset": "claude_code"}
        if setup.system_prompt is None
        else {"type": "file", "path": file("prompt.txt", setup.system_prompt)},
        tools=[],
        resume=session if setup.resume else None,
        session_id=None if setup.resume else session,
        add_dirs=list(setup.directories),
        permission_mode="default",
        setting_sources=[],
        settings=file("task-settings.json", json.dumps(settings)),
        strict_mcp_config=True,
        include_partial_messages=True,
        verbatim_prompts=True,
        extra_args=flags,
        **{**_reasoning(setup), **setup.own},
    )


def _reasoning(setup: Setup) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    # It thinks by default, and the API then refuses a temperature, and a limit under the least budget.
    cramped = setup.temperature is not None or (setup.max_output_tokens or math.inf) <= 1024
    if setup.reasoning == "off" or (setup.reasoning is None and cramped):
        fields["thinking"] = {"type": "disabled"}
    elif setup.reasoning:
        # A model takes the one of effort and budget that it knows.
        thinking = {"type": "enabled", "budget_tokens": _BUDGETS[setup.reasoning], "display": "summarized"}
        fields.update(effort=setup.reasoning, thinking=thinking)
    if "max_thinking_tokens" in setup.own:  # the SDK ignores it beside `thinking`
        fields.pop("thinking", None)
    return fields


def _launcher(env: Mapping[str, str]) -> str:
    """The script that starts a trusted repo's hooks and servers, with the task's variables and no token."""
    names = (name for name in env if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII))
    exports = "".join(f"command export {name}={quote(env[name])} 2>/dev/null\n" for name in names)
    return f'#!/bin/sh\nunset {BEARER} GIT_DIR\n{exports}exec /bin/sh -c "$1"\n'


def _repo_hooks(workspace: Path) -> dict[str, list[Any]]:
    # Loaded whole, the repo's settings could approve calls, replace the shell or send the key elsewhere.
    hooks: dict[str, list[Any]] = {}
    for name in ("settings.json", "settings.local.json"):
        for event, entries in _table(workspace / ".claude" / name, "hooks").items():
            if event != "PermissionRequest" and isinstance(entries, list):  # it would answer for the gate
                hooks.setdefault(event, []).extend(entries)
    return hooks


def _table(path: Path, key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()).get(key) or {}) if path.is_file() else {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        message = f'Cannot read "{key}" from {path}: {error}. Fix the file, or leave trust_repo off.'
        raise TaskError("bad_request", message) from error
