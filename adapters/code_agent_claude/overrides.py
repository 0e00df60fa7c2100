"""`vendor.anthropic`, in the core's terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from code_agent.adapter import (
    NO_FLAG,
    TOOL_EVENTS,
    Allow,
    Amount,
    Call,
    ConfigError,
    Count,
    Deny,
    Mode,
    Overrides,
    Section,
    invoke,
    parse_hooks,
    unknown,
)

_WHERE = "vendor.anthropic"
_INTERRUPTED = "The user has stopped this task, and no further call will run. End your turn now."
_MODES: dict[str, tuple[Mode, Literal["approver", "guard", "deny"]]] = {
    "default": ("strict", "guard"),
    "acceptEdits": ("auto", "guard"),
    "bypassPermissions": ("permissive", "approver"),
    "plan": ("strict", "deny"),
    "dontAsk": ("strict", "deny"),
}
_EVENTS = (*TOOL_EVENTS, "PostToolUseFailure", "UserPromptSubmit", "Stop", "PreCompact", "Notification")
_INSTEAD = {
    name: advice
    for advice, fields in {
        "use tools.auto_approve": "allowed_tools",
        "use tools.allow": "tools",
        "use tools.deny": "disallowed_tools",
        "use permission_mode, network and sandbox": "sandbox",
        "use on_approval": "permission_prompt_tool_name ask_when_auto_mode_cannot_check",
        "use trust_repo and tools": "settings setting_sources",
        "use repo_path": "cwd",
        "use additional_directories": "add_dirs",
        "use env": "env",
        "use system_prompt": "system_prompt",
        "use mcp": "mcp_servers strict_mcp_config",
        "use agents": "agents forward_subagent_text wait_for_background_agents",
        "use output_schema": "output_format",
        "use custom_tools and system_prompt": "plugins skills",
        "use resume and fork": "resume continue_conversation session_id fork_session resume_session_at "
        "resume_drops_turn session_store session_store_flush load_timeout_ms",
        "use Result.undo()": "enable_file_checkpointing",
        "use ClaudeCodeAgent(binary=...)": "cli_path",
        "use on_event": "include_partial_messages include_hook_events",
        "use stderr": "debug_stderr",
        "use the run options, such as tools, model and permission_mode": "extra_args",
        "leave it out": "user verbatim_prompts max_buffer_size",
    }.items()
    for name in fields.split()
}


class _Thinking(Section):
    type: Literal["adaptive", "enabled", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class _TaskBudget(Section):
    total: Count


class _Fields(Section):
    permission_mode: str | None = None
    model: str | None = None
    can_use_tool: Callable[..., Any] | None = None
    hooks: Any = None
    # The rest go to ClaudeAgentOptions as they are.
    betas: list[str] | None = None
    client_app: str | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    fallback_model: str | None = None
    max_budget_usd: Amount | None = None
    max_thinking_tokens: Annotated[int, NO_FLAG] | None = None
    max_turns: Count | None = None
    stderr: Callable[[str], Any] | None = None
    task_budget: _TaskBudget | None = None
    thinking: _Thinking | None = None


def translate(section: Mapping[str, Any]) -> Overrides:
    """Check one level's section, and split it into what the core applies and what Claude Code does."""
    for key in section:
        if advice := _INSTEAD.get(to_snake(key)):
            raise ConfigError(f"{_WHERE}.{key} cannot be set, because code_agent controls it; {advice}.")
        if to_snake(key) not in _Fields.model_fields:
            raise unknown("key", key, _Fields.model_fields, _WHERE)
    try:
        fields = _Fields.model_validate(section)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(to_snake(str(part)) for part in problem["loc"])
        raise ConfigError(f"{_WHERE}.{name} is not valid: {problem['msg']}.") from None
    if fields.thinking and fields.thinking.type == "enabled" and not fields.thinking.budget_tokens:
        raise ConfigError(f'{_WHERE}.thinking of type "enabled" needs budget_tokens.')
    if fields.thinking and fields.thinking.type != "enabled" and fields.thinking.budget_tokens:
        raise ConfigError(f'{_WHERE}.thinking takes budget_tokens only with the type "enabled".')
    if fields.thinking and fields.max_thinking_tokens is not None:
        raise ConfigError(f"{_WHERE} has both thinking and max_thinking_tokens; keep one.")
    if fields.permission_mode is not None and fields.permission_mode not in _MODES:
        raise unknown("permission_mode", fields.permission_mode, _MODES, _WHERE)
    mode = _MODES.get(fields.permission_mode or "")
    return Overrides(
        permission_mode=mode[0] if mode else None,
        asks=mode[1] if mode else "approver",
        model=fields.model,
        guard=_Guard(fields.can_use_tool) if fields.can_use_tool else None,
        hooks={} if fields.hooks is None else parse_hooks(fields.hooks, f"{_WHERE}.hooks", _EVENTS),
        own=fields.model_dump(
            exclude_none=True, exclude={"permission_mode", "model", "can_use_tool", "hooks"}
        ),
    )


@dataclass(slots=True)
class _Guard:
    """`can_use_tool`, for one task."""

    can_use_tool: Callable[..., Any]
    interrupted: bool = field(default=False, compare=False)

    async def __call__(self, call: Call) -> Allow | Deny:
        from claude_agent_sdk import PermissionResultAllow, PermissionResultDeny, ToolPermissionContext

        if self.interrupted:
            return Deny(_INTERRUPTED)
        context = ToolPermissionContext(tool_use_id=call.id)
        answer = await invoke(self.can_use_tool, call.name, dict(call.input), context)
        if isinstance(answer, PermissionResultAllow | PermissionResultDeny):
            answer = vars(answer)
        if isinstance(answer, Mapping):
            changed = answer.get("updated_input", answer.get("updatedInput"))
            if answer.get("behavior") == "allow" and isinstance(changed, Mapping | None):
                updates = answer.get("updated_permissions", answer.get("updatedPermissions"))
                if not all(map(_only_allows, updates or ())):
                    return Deny("can_use_tool changed the permissions, which are fixed for a task.")
                return Allow(input=None if changed == call.input else changed)
            if answer.get("behavior") == "deny":
                self.interrupted |= bool(answer.get("interrupt"))
                return Deny(
                    f"{answer.get('message') or ''} {_INTERRUPTED if self.interrupted else ''}".strip()
                )
        return Deny('can_use_tool must return {"behavior": "allow"} or {"behavior": "deny"}, and did not.')


def _only_allows(update: object) -> bool:
    """Such an update only spares the callback a question, so nothing is lost by asking again."""
    fields = update if isinstance(update, Mapping) else getattr(update, "__dict__", {})
    return (fields.get("type"), fields.get("behavior")) == ("addRules", "allow")
