"""Checks a run before any work, and settles all that its task needs."""

import logging
import os
from collections.abc import AsyncIterable, Iterable, Sequence
from pathlib import Path

from code_agent._runtime.isolation import plan_mirror
from code_agent._runtime.limits import NO_PRICE
from code_agent._runtime.merge import Merged, merge, one_policy
from code_agent._runtime.plan import Candidate, Plan, checked_parts
from code_agent._runtime.usage import load_prices, price
from code_agent._sandbox.machine import Wrap, sandbox_support
from code_agent._system.loading import loading
from code_agent.adapter import Adapter, Step
from code_agent.errors import Advice, ConfigError, Part, Setting, UnsupportedError
from code_agent.options import OPTIONS, Options
from code_agent.permissions.calls import BUILT_IN, MCP_RESOURCES, MEMORY, OUTPUT, SHELL, TEAM, WRITERS
from code_agent.permissions.hooks import TOOL_EVENTS
from code_agent.permissions.policy import Policy
from code_agent.permissions.repo_rules import with_repo_rules
from code_agent.prompts import Prompt
from code_agent.tools import builtin
from code_agent.tools.output import Shape
from code_agent.tools.tool import Tool

log = logging.getLogger("code_agent")


def make_plan(
    adapters: Sequence[Adapter],
    prompt: Prompt,
    levels: Sequence[Options],
    alternatives: Sequence[Part] = (),
    private: Sequence[Path] = (),
) -> Plan:
    """Raises ConfigError or UnsupportedError. It blocks. `private` is where the sessions are kept."""
    each_merged = [merge(adapter, [adapter.defaults, *levels]) for adapter in adapters]
    merged = one_policy(each_merged, levels)
    options, overrides = merged.options, merged.overrides
    folders = [_folder(options.repo_path, "repo_path")]
    folders += [_folder(path, "additional_directories") for path in options.additional_directories]
    own = _own_tools(options)
    names = [tool.name for tool in own] + [f"{server.id}.*" for server in merged.servers]
    names += MEMORY + TEAM  # so that one set of rules serves runs with and without them
    names += MCP_RESOURCES if merged.servers else ()
    approver = options.on_approval or (overrides.asks == "guard" and overrides.guard)
    can_ask = overrides.asks != "deny" and bool(approver)
    mounted = None
    if any(each.options.backend is not None for each in each_merged):
        with loading("backends"):
            from code_agent._runtime.backends import mounted_policy, offered

        mounted = mounted_policy(adapters, each_merged, merged, folders, names, private, can_ask=can_ask)
    policy = mounted or Policy(
        options.permission_mode, merged.rules, folders, network=options.network, custom=names, private=private
    )
    if not policy.virtual:
        policy = with_repo_rules(policy)
    if mirror := plan_mirror(options, folders[0]):
        policy = policy.isolated(mirror.root)
    for event in TOOL_EVENTS:
        for hook in overrides.hooks.get(event, ()):
            hook.check_matcher(names)
    shape = None if options.output_schema is None else Shape(options.output_schema)
    candidates = [
        _candidate(*pair, options, alternatives) for pair in zip(adapters, each_merged, strict=True)
    ]
    turns = prompt if isinstance(prompt, AsyncIterable) else checked_parts(prompt, candidates)
    policy, wrap = _sandbox(policy, options, can_ask) if policy.runs_here({}) else (policy, None)
    for candidate in candidates:
        with loading((type(candidate.adapter), candidate.provider)):  # each provider may have its own SDK
            candidate.adapter.check(candidate.options)
    tools = [*builtin.available(), *own]
    hosted = {
        setting: tool
        for candidate in candidates
        for setting, tool in candidate.adapter.hosted_tools(candidate.options).items()
    }
    for setting, tool in hosted.items():
        if (verdict := policy.judge(tool, {})).denial or verdict.questions:
            raise ConfigError(
                f"{setting} cannot be used while {tool} is switched off or needs approval. Pass ",
                Setting("network", True),
                ", change the rules, or drop the setting.",
            )
    for rule in (*policy.auto_approve, *(rule for rules in policy.allow for rule in rules)):
        if rule.text == "WebSearch" and builtin.WebSearch not in tools and rule.text not in hosted.values():
            raise UnsupportedError(
                "WebSearch needs TAVILY_API_KEY; set it, or take the tool out of the rules."
            )
    writers = [*WRITERS, SHELL, *(tool.name for tool in own if not tool.read_only)]
    may_write = policy.mode != "strict" or can_ask or policy.auto_approve or policy.sandboxed is not True
    return Plan(
        candidates=candidates,
        prompt=turns,
        merged=merged,
        policy=policy,
        wrap=wrap,
        tools=offered(tools, mounted.mounts) if mounted else tools,
        shape=shape,
        repo_path=folders[0],
        other_names=names,
        stores=private,
        mounts=mounted.mounts if mounted else None,
        mirror=mirror,
        keys=[key for candidate in candidates for key in candidate.credentials.secrets],
        can_write=options.trust_repo
        or bool((may_write or mounted) and (merged.servers or any(map(policy.offers, writers)))),
    )


def check_used(plan: Plan, levels: Sequence[Options]) -> None:
    """Refuse an option that this run was given and cannot use. `levels` end with the run's own.

    A default of the agent's may be meant for its other runs.
    """
    options, given = plan.options, levels[-1].model_fields_set
    for name in sorted(given):
        if (needs := OPTIONS[name].needs) and getattr(options, name):
            others, error = needs
            if all(getattr(options, other) == OPTIONS[other].default for other in others):
                raise ConfigError(error)
    if options.permission_mode == "permissive" and "network" in given and not options.network:
        raise ConfigError("permissive mode cannot close the network; use auto mode, or leave network out.")


def _candidate(adapter: Adapter, merged: Merged, shared: Options, alternatives: Sequence[Part]) -> Candidate:
    options, capabilities = merged.options, adapter.capabilities
    adapter.installed()
    for name in sorted(capabilities.refuses & options.model_fields_set):
        raise UnsupportedError(f"The {adapter.name} adapter cannot honour {name}; leave it out.")
    if not isinstance(options.model, str | None) and not capabilities.model_objects:
        raise ConfigError(f"For the {adapter.name} adapter, the option model must be a name.")
    try:
        credentials = adapter.credentials(options)
    except ConfigError as error:
        raise ConfigError(error, *alternatives) from None
    candidate = Candidate(adapter, options, merged.overrides, credentials, adapter.provider(options))
    if shared.max_cost_usd:
        require_prices(candidate, [options.model, *adapter.second_models(options)])
    return candidate


def require_prices(candidate: Candidate, models: Iterable[object]) -> None:
    """For a task with a cost limit, refuse a model whose price is unknown. It blocks."""
    load_prices()
    for model in models:
        billed = candidate.adapter.priced_as(candidate.options.model_copy(update={"model": model}))
        if billed is not None and price(Step(model=billed, input_tokens=1, output_tokens=1)) is None:
            raise UnsupportedError(f"The price of {model or billed} is unknown", *NO_PRICE)


def _own_tools(options: Options) -> list[Tool]:
    if not options.custom_tools:
        return []
    from code_agent.tools.functions import as_tool

    tools: dict[str, Tool] = {}
    for tool in map(as_tool, options.custom_tools):
        if tool in builtin.ALL:
            continue  # it is there already
        if tool.name in tools or tool.name in {*BUILT_IN, *MCP_RESOURCES, OUTPUT}:
            raise ConfigError(f'Two tools are called "{tool.name}"; rename yours with @tool(name=...).')
        tools[tool.name] = tool
    return list(tools.values())


def _folder(path: Path, option: str) -> Path:
    try:
        folder = Path(os.path.realpath(os.path.expanduser(path), strict=True))
        os.scandir(folder).close()
    except (OSError, ValueError) as error:
        problem = "does not exist" if isinstance(error, FileNotFoundError) else "is not a readable folder"
        raise ConfigError(f"The folder {path} (", Setting(option), f") {problem}.") from error
    return folder


def _sandbox(policy: Policy, options: Options, can_ask: bool) -> tuple[Policy, Wrap | None]:
    """Find the sandbox if commands need one, and give the policy that knows where they will run."""
    wanted = policy.mode != "permissive" and options.sandbox == "auto"
    if not wanted:
        policy = policy.replace(sandboxed="external")
    if not (policy.offers(SHELL) or options.check) or not (wanted or policy.path_denials):
        return policy, None
    support = sandbox_support()
    if support.wrap:
        return policy, support.wrap
    if repos := [f"{rule.text} in {rule.source}" for rule in policy.path_denials if rule.source]:
        log.warning("With no sandbox, these rules bind file tools and not commands: %s.", ", ".join(repos))
        policy = policy.replace(repo_binds_commands=False)
    if not (wanted or policy.path_denials):
        return policy, None
    external, no_commands = Setting("sandbox", "external"), Setting("tools.deny", SHELL)
    if options.check and not policy.path_denials:
        raise UnsupportedError(
            f"The check would run the model's code with no sandbox: {support.detail} Or pass ",
            external,
            " if this container is the boundary.",
        )
    if policy.path_denials:
        raise UnsupportedError(
            f"The rule {policy.path_denials[0].text} cannot bind commands with no sandbox: {support.detail} "
            "Or switch commands off with ",
            no_commands,
            ".",
        )
    if not can_ask and not any(rule.command for rule in policy.auto_approve):
        raise UnsupportedError(
            f"There is no sandbox for commands: {support.detail} Or ",
            Advice("approver", "pass on_approval"),
            " to be asked about each one, pass ",
            external,
            " if this container is the boundary, or pass ",
            no_commands,
            ".",
        )
    return policy.replace(sandboxed=False), None
