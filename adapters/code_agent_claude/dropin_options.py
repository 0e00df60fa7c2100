"""ClaudeAgentOptions as run options. A field that is not taken here must be at its default."""

import json
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from claude_agent_sdk import AgentDefinition, ClaudeAgentOptions

from code_agent.adapter.mcp_tools import server_tools
from code_agent.agent import Agent
from code_agent.create import create_agent
from code_agent.errors import ConfigError, UnsupportedError
from code_agent.options.file import read_bytes
from code_agent.permissions.hooks import TOOL_EVENTS, TURN_EVENTS
from code_agent.tools.tool import Tool
from code_agent_claude.adapter import ALIASES, ClaudeCodeAgent, account_variables, other_service
from code_agent_claude.dropin_approvals import MODES, Approvals, our_rule

_RENAMED = {
    "cwd": "repo_path",
    "add_dirs": "additional_directories",
    "model": "model",
    "max_turns": "max_turns",
    "resume": "resume",
    "fork_session": "fork",
    "session_id": "session_id",
    "stderr": "on_stderr",
}
_CLAUDE_ONLY = ("betas", "client_app", "fallback_model", "task_budget")
_REASONING = ("effort", "thinking", "max_thinking_tokens")
_ALWAYS_SO = ("strict_mcp_config", "verbatim_prompts", "wait_for_background_agents", "max_buffer_size")
_TAKEN = {
    *(*_RENAMED, *_CLAUDE_ONLY, *_REASONING, *_ALWAYS_SO, "debug_stderr"),  # the SDK ignores the last, too
    *("tools", "allowed_tools", "disallowed_tools", "permission_mode", "can_use_tool", "hooks", "agents"),
    *("mcp_servers", "system_prompt", "output_format", "env", "cli_path", "setting_sources"),
    *("continue_conversation", "max_budget_usd", "include_partial_messages", "forward_subagent_text"),
}
_ADVICE = {
    "sandbox": 'pass permission_mode="auto" to query for code_agent\'s own sandbox',
    "permission_prompt_tool_name": "use can_use_tool",
    "settings": "use allowed_tools, disallowed_tools, hooks and env",
    "session_store": 'use adapter={"adapter": ..., "store": ...}',
    "enable_file_checkpointing": "use agent.sessions.undo(session_id)",
}
_NOT_OFFERED = """
    AskUserQuestion CronCreate CronDelete CronList EnterPlanMode EnterWorktree ExitPlanMode ExitWorktree
    ListAgents Monitor ReportFindings ScheduleWakeup SendMessage Skill SlashCommand TaskOutput TaskStop
    ToolSearch Workflow
    """.split()  # noqa: SIM905
"""Claude Code's tools that no adapter has, so that forbidding them needs no rule."""
_NOT_IN_THE_SDK = ("Copy", "Delete", "Move", "MultiEdit", "NotebookRead", "ReadMany")
"""Off unless `tools` names them: they would get past a hook that watches Write, Edit or Read."""
_NO_TIMEOUT = 365 * 86400


def translate(
    options: ClaudeAgentOptions | None, adapter: Any, run_options: Mapping[str, Any]
) -> tuple[Agent, dict[str, Any], Approvals]:
    """Raises ConfigError or UnsupportedError. It reads files, so it blocks."""
    options = ClaudeAgentOptions() if options is None else options
    if not isinstance(options, ClaudeAgentOptions):
        raise ConfigError("options must be a ClaudeAgentOptions; pass run options to query as keywords.")
    for name in _given(options, ClaudeAgentOptions()):
        if name not in _TAKEN:
            raise _lost(name, _ADVICE.get(name, "leave it out"))
    if options.cli_path and adapter != "claude":
        raise _lost("cli_path", 'it needs adapter="claude"')
    agent = create_agent(ClaudeCodeAgent(binary=options.cli_path) if options.cli_path else adapter)
    on_claude = all(isinstance(each, ClaudeCodeAgent) for each in agent.adapters)
    _check_sources(options)

    servers = _servers(options)
    approvals = Approvals(
        options, servers, own_mode=bool({"permission_mode", "permissionMode"} & {*run_options})
    )
    rules = partial(_rules, servers=servers)
    unasked = () if isinstance(options.tools, list) else _NOT_IN_THE_SDK
    mapped = {ours: getattr(options, theirs) or None for theirs, ours in _RENAMED.items()}
    mapped |= {
        "permission_mode": MODES[approvals.mode],
        "on_approval": approvals.answer,
        "approval_timeout": _NO_TIMEOUT,
        "tools": {
            # The SDK's `tools` has no say over MCP tools.
            "allow": [rule for rule in rules(options.tools) if "." not in rule.partition("(")[0]]
            if isinstance(options.tools, list)
            else None,
            "deny": rules(
                [rule for rule in (*options.disallowed_tools, *unasked) if rule not in _NOT_OFFERED]
            ),
            **({"auto_approve": approvals.patterns} if approvals.patterns else {}),
        },
        "system_prompt": _system_prompt(options.system_prompt),
        "output_schema": _output_schema(options.output_format),
        "agents": {name: _sub_agent(name, each, servers) for name, each in (options.agents or {}).items()},
        **_environment(options.env, on_claude),
    }
    if outside := {name: server for name, server in servers.items() if server.get("type") != "sdk"}:
        mapped["mcp"] = {"mcpServers": outside}
    section: dict[str, Any] = {}
    if on_claude:
        # Claude Code's own section takes more events than `hooks`, and gives fuller payloads.
        section["hooks"] = approvals.hooks() or None
        section |= {name: getattr(options, name) for name in (*_CLAUDE_ONLY, *_REASONING)}
    else:
        _refuse_claudes_own(options, run_options)
        mapped["hooks"] = approvals.hooks()
        mapped["reasoning"] = None if {"reasoning", "profile"} & {*run_options} else _reasoning(options)
    section = {name: value for name, value in section.items() if value is not None and value != []}
    mapped["vendor"] = {each.capabilities.vendor: section for each in agent.adapters}
    return agent, mapped, approvals


async def in_process_tools(options: ClaudeAgentOptions) -> list[Tool]:
    """The tools of `create_sdk_mcp_server` servers."""
    tools = []
    for id, entry in (options.mcp_servers if isinstance(options.mcp_servers, dict) else {}).items():
        if server := entry.get("instance"):
            tools += await server_tools(id, server)
    return tools


def _given(values: Any, defaults: Any) -> list[str]:
    return [
        each.name for each in fields(values) if getattr(values, each.name) != getattr(defaults, each.name)
    ]


def _lost(name: str, advice: str) -> UnsupportedError:
    return UnsupportedError(f"ClaudeAgentOptions.{name} cannot carry over; {advice}.")


def _rules(rules: list[str], servers: Mapping[str, Any]) -> list[str]:
    return [our_rule(rule, servers) for rule in rules]


def _servers(options: ClaudeAgentOptions) -> dict[str, Any]:
    if isinstance(given := options.mcp_servers, dict):
        for name in (name for name in given if "." in name):
            raise _lost(f'mcp_servers["{name}"]', "give it a name without a dot")
        return given
    try:
        text = str(given) if str(given).lstrip().startswith("{") else read_bytes(Path(given))
        return dict(json.loads(text)["mcpServers"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f'mcp_servers must be JSON with "mcpServers", or its file: {error}.') from None


def _check_sources(options: ClaudeAgentOptions) -> None:
    """Of settings, only the repo's deny and ask rules are read, so asking for a file would lose the rest."""
    project = Path(options.cwd or ".", ".claude")
    files = {
        "user": [Path.home() / ".claude/settings.json", Path.home() / ".claude/CLAUDE.md"],
        "project": [project / "settings.json", project.with_name(".mcp.json")],
        "local": [project / "settings.local.json"],
    }
    for source in options.setting_sources or ():
        for file in filter(Path.exists, files.get(source, ())):
            raise _lost("setting_sources", f"{file} would not be read, so move what it says into the options")
    if options.setting_sources is None:  # the SDK then reads them all
        for file in (first for first, *_ in files.values()):
            if name := other_service(file):
                advice = "so move it into the options, and pass setting_sources=[]"
                raise _lost("setting_sources", f"{file} sets {name} and would not be read, {advice}")
        for file in (first for name, (first, *_) in files.items() if _restricts(first, name == "user")):
            raise _lost(
                "setting_sources",
                f"{file} restricts tools and would not be read, so move its rules and hooks into the "
                "options, and pass setting_sources=[]",
            )


def _restricts(file: Path, users: bool) -> bool:
    """Whether it forbids something that would not hold. The core reads the rules of the repo's files."""
    try:
        settings = json.loads(read_bytes(file) if file.is_file() else "{}")
        rules, hooks, sandbox = (settings.get(key) or {} for key in ("permissions", "hooks", "sandbox"))
        own_rules = users and (rules.get("deny") or rules.get("ask"))
        return bool(own_rules or hooks.get("PreToolUse") or sandbox.get("enabled"))
    except (OSError, ValueError, AttributeError):
        return False  # Claude Code passes over such a file too


def _system_prompt(given: Any) -> str | dict[str, str] | None:
    if given is None or isinstance(given, str):
        return {"replace": given} if given else None
    for key in given.keys() - {"type", "preset", "append", "prompt", "path"}:
        if given[key]:
            raise _lost(f'system_prompt["{key}"]', "leave it out")
    if given.get("type") == "file":
        try:
            return {"replace": read_bytes(Path(given["path"])).decode()}
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"Cannot read the system_prompt file: {error}.") from error
    text: str | None = given.get("append")
    return {"replace": given["prompt"]} if "prompt" in given else text


def _output_schema(given: Mapping[str, Any] | None) -> Any:
    if given is not None and (given.get("type") != "json_schema" or "schema" not in given):
        raise ConfigError('output_format must look like {"type": "json_schema", "schema": {...}}.')
    return given and given["schema"]


def _sub_agent(name: str, given: AgentDefinition, servers: Mapping[str, Any]) -> dict[str, Any]:
    for field in _given(
        given, AgentDefinition(given.description, given.prompt, given.tools, model=given.model)
    ):
        raise _lost(f'agents["{name}"].{field}', "only description, prompt, tools and model do")
    tools = None if given.tools is None else _rules(given.tools, servers)
    model = given.model or "inherit"
    return {"description": given.description, "prompt": given.prompt, "tools": tools, "model": model}


def _environment(env: Mapping[str, str], on_claude: bool) -> dict[str, Any]:
    """The SDK's `env` is for Claude Code itself as well as for its commands."""
    rest = dict(env)
    # An empty key stays in `env`, where it is refused.
    key = rest.pop("ANTHROPIC_API_KEY") if rest.get("ANTHROPIC_API_KEY") else None
    url = rest.pop("ANTHROPIC_BASE_URL", None) if on_claude else None
    read = (
        *(account_variables().keys if on_claude else ["ANTHROPIC_API_KEY"]),
        *account_variables().switches,
    )
    for name in (name for name in rest if name.startswith(("ANTHROPIC_", "CLAUDE_")) and name not in read):
        raise _lost(f'env["{name}"]', "env reaches only commands, so use a run option such as base_url")
    return {"env": rest, "base_url": url, "auth": {"anthropic_api_key": key} if key else None}


def _refuse_claudes_own(options: ClaudeAgentOptions, run_options: Mapping[str, Any]) -> None:
    for name in (name for name in _CLAUDE_ONLY if getattr(options, name)):
        raise _lost(name, 'it needs adapter="claude"')
    portable = TOOL_EVENTS + TURN_EVENTS
    for event in options.hooks or ():
        if event not in portable:
            raise _lost(f'hooks["{event}"]', f"use one of {', '.join(portable)}")
    models = {f'agents["{name}"].model': each.model for name, each in (options.agents or {}).items()}
    for name, model in {"model": run_options.get("model") or options.model, **models}.items():
        if model in ALIASES:
            raise _lost(name, f'only Claude Code knows "{model}", so give a model\'s full name')


def _reasoning(options: ClaudeAgentOptions) -> str | None:
    kind = options.thinking["type"] if options.thinking else None
    advice = 'pass reasoning="low", "medium" or "high" to query'
    if kind == "disabled" or (kind is None and options.max_thinking_tokens == 0):
        return "off"
    if kind == "enabled" or (kind is None and options.max_thinking_tokens):
        raise _lost("thinking" if kind else "max_thinking_tokens", advice)
    if options.effort in ("xhigh", "max"):
        raise _lost("effort", advice)
    return options.effort
