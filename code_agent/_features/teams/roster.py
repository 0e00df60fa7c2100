"""Checks the option `team` before any work, and makes a plan for each adapter that teammates may use."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from code_agent._runtime.isolation import plan_mirror
from code_agent._runtime.merge import merge
from code_agent._runtime.plan import Plan
from code_agent._runtime.preflight import make_plan
from code_agent.adapter import Adapter, Overrides
from code_agent.adapter.choices import adapter_from
from code_agent.errors import Advice, ConfigError, UnsupportedError
from code_agent.options import OPTIONS, Mode, Options, Team, ToolRules
from code_agent.options.declaration import fields_set
from code_agent.permissions.calls import TEAM, Allow, Call, Deny
from code_agent.permissions.hooks import TOOL_EVENTS, Hook
from code_agent.permissions.rules import parse_rule

MOVING = ("EnterWorktree", "ExitWorktree")


@dataclass(frozen=True, slots=True)
class Roster:
    """What a leader may start."""

    plans: Mapping[str, Plan]
    """By the name that the model uses. Each has the policy for the leader's workspace, and no prompt yet."""
    size: int
    moves: bool


def with_team(leader: Plan) -> tuple[Plan, Roster]:
    """Raises ConfigError or UnsupportedError. It blocks."""
    if leader.mounts:
        raise UnsupportedError(
            "team works on folders of the host's disk, so it cannot go with this backend; "
            "leave one of them out."
        )
    team = leader.options.team if isinstance(leader.options.team, Team) else Team()
    for name in sorted({tool.name for tool in leader.tools}.intersection(TEAM)):
        raise ConfigError(f'A team has a tool called "{name}" too; rename yours with @tool(name=...).')
    copied = Options.model_construct(isolation="worktree", include_ignored=leader.options.include_ignored)
    plan_mirror(copied, leader.repo_path)  # for its checks, which a leader that is not isolated has not had
    unable_to_move = [
        candidate.adapter.name for candidate in leader.candidates if not candidate.adapter.capabilities.moves
    ]
    for rules in leader.merged.rules if unable_to_move else ():
        for name in sorted({*(rules.allow or ()), *rules.auto_approve, *rules.ask}.intersection(MOVING)):
            raise UnsupportedError(
                f"The {unable_to_move[0]} adapter cannot change folder while it runs, so it has no {name}. "
                'Start a teammate, or pass isolation="worktree".'
            )
    plans = {name: _plan(leader, adapter, name) for name, adapter in _adapters(leader, team).items()}
    keys = list(dict.fromkeys(key for plan in (leader, *plans.values()) for key in plan.keys))
    # They change nothing by themselves: the gate still judges each teammate's calls and merged files.
    own = tuple(parse_rule(name, "auto_approve", leader.policy.folders, TEAM) for name in TEAM)

    def teamed(plan: Plan) -> Plan:
        return replace(
            plan, keys=keys, policy=plan.policy.replace(auto_approve=plan.policy.auto_approve + own)
        )

    plans = {name: teamed(plan) for name, plan in plans.items()}
    return teamed(leader), Roster(plans, team.max_teammates, moves=not unable_to_move)


def _adapters(leader: Plan, team: Team) -> dict[str, Adapter | None]:
    """None stands for the leader's own, with its model, its account and its chain."""
    own, found = leader.candidates[0].adapter, dict[str, Adapter | None]()
    choices = team.adapters or [own]
    for label, choice in choices.items() if isinstance(choices, dict) else (("", each) for each in choices):
        try:
            adapter = None if choice is own or choice == own.name else adapter_from(choice)
        except ConfigError as error:
            raise ConfigError("In team.adapters: ", error) from None
        if (name := label or (adapter or own).name) in found:
            raise ConfigError(
                f'team.adapters has "{name}" twice; name each, as in {{"quick": ..., "careful": ...}}.'
            )
        found[name] = adapter
    return found


def _plan(leader: Plan, adapter: Adapter | None, name: str) -> Plan:
    shared = {
        key: it for key, it in fields_set(leader.options).items() if OPTIONS[key].teammates != "leader only"
    }
    if adapter is None:
        merged = replace(leader.merged, options=Options.model_construct(**shared))
        return replace(leader, merged=merged, shape=None, mirror=None)
    try:
        plan = make_plan([adapter], "-", _levels(leader, adapter, shared), private=leader.stores)
    except (ConfigError, UnsupportedError) as error:
        raise type(error)(f'For teammates on "{name}": ', error) from None
    if leader.mirror:
        plan = replace(plan, policy=plan.policy.isolated(leader.mirror.root))
    checks = _checks(leader.overrides, plan.overrides)
    if merge(adapter, [adapter.defaults]).overrides.asks == "deny":
        checks = replace(checks, asks="deny")
    merged = replace(leader.merged, options=plan.options, overrides=checks)
    return replace(plan, merged=merged, can_write=True, inherits=leader.inherits)


def _levels(leader: Plan, adapter: Adapter, shared: Mapping[str, Any]) -> list[Options]:
    """The leader's options as levels over the adapter's defaults, which can only tighten permissions."""
    ours, defaults = leader.options, adapter.defaults
    for key in sorted(defaults.model_fields_set):
        if OPTIONS[key].teammates not in ("own", "narrow") and getattr(defaults, key) != getattr(ours, key):
            raise ConfigError(
                f"A teammate takes {key} from its leader; ", Advice("per_agent", "give it to the agent"), "."
            )
    vendors = {candidate.adapter.capabilities.vendor for candidate in leader.candidates}
    sections = Options.model_construct(vendor={k: v for k, v in ours.vendor.items() if k not in vendors})
    theirs = merge(adapter, [defaults, sections]).options
    values = {key: value for key, value in shared.items() if OPTIONS[key].teammates != "own"}
    if "permission_mode" in theirs.model_fields_set:
        values["permission_mode"] = min(
            ours.permission_mode, theirs.permission_mode, key=get_args(Mode).index
        )
    if "network" in theirs.model_fields_set:
        values["network"] = ours.network and theirs.network
    values["tools"] = ToolRules(auto_approve=[rule.text for rule in leader.policy.auto_approve])
    values["agents"] = {
        key: each.model_copy(update={"model": "inherit"}) for key, each in ours.agents.items()
    }
    if isinstance(ours.system_prompt, str) and theirs.system_prompt is None:
        values["system_prompt"] = ours.system_prompt
    # `auth` names each key's provider, unless an address of the caller's stands in for one of them.
    if not (ours.base_url or {"api_key", "base_url", "auth"} & theirs.model_fields_set):
        values["auth"] = ours.auth
    else:  # nor is a key in `env` for a teammate with an account of its own
        names = adapter.variables(theirs)
        values["env"] = {k: v for k, v in ours.env.items() if k not in (*names.keys, *names.addresses)}
    rules = [Options.model_construct(tools=each) for each in leader.merged.rules]
    values["mcp"] = ours.mcp and ours.mcp.model_copy(update={"servers": leader.merged.servers})
    return [sections, *rules, Options.model_construct(**values)]


def _checks(leader: Overrides, own: Overrides) -> Overrides:
    """The leader's hooks and guard come last, so that they see a call as it will run."""
    hooks = {event: list(own.hooks.get(event, ())) for event in TOOL_EVENTS}
    if own.guard:
        hooks["PreToolUse"].append(_as_hook(own.guard))
    for event in TOOL_EVENTS:
        hooks[event] += (replace(hook, travels=True) for hook in leader.hooks.get(event, ()))
    return replace(leader, hooks={event: each for event, each in hooks.items() if each})


def _as_hook(guard: Callable[[Call], Awaitable[Allow | Deny]]) -> Hook:
    async def ask(payload: Mapping[str, Any], call_id: str) -> object:
        answer = await guard(Call(call_id, payload["tool_name"], payload["tool_input"], payload["tool_name"]))
        return {"updatedInput": answer.input} if isinstance(answer, Allow) else answer

    return Hook(ask, timeout=600)
