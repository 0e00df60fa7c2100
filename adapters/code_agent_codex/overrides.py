"""The `openai` section of the `vendor` option."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic.alias_generators import to_snake

from code_agent.adapter import PROFILES, ConfigError, Mode, Overrides, parse_hooks, unknown
from code_agent_codex.fixed import FIXED

_KEYS = ("approval_mode", "profile", "model", "verbose", "config", "hooks")
_MODES: dict[str, Mode] = {"read-only": "strict", "auto": "auto", "full-access": "permissive"}

# Each of these covers the keys below it and those that start with its name.
_REFUSED = {
    "use the permission options": (
        *("approval", "sandbox", "permissions", "default_permissions", "shell_environment_policy"),
        *("features.guardian", "features.exec_permission_approvals", "auto_review"),
    ),
    "use the hooks option": ("hooks", "bypass_hook_trust", "features.codex_hooks"),
    "use trust_repo": ("projects",),
    "use the model, base_url and api_key options": (
        *("model_provider", "model_catalog_json", "oss_provider", "openai_base_url", "chatgpt_base_url"),
        *("cli_auth", "forced_", "experimental_realtime", "experimental_thread", "profile"),
    ),
    "pass tools through the run options": (
        *("mcp_servers", "tools.", "web_search", "agents", "apps", "plugins", "marketplaces", "skills"),
        *("experimental_use_", "features.web_search", "features.standalone_web_search", "features.collab"),
        *("features.multi_agent", "features.connectors", "features.non_prefixed_mcp_tool_names"),
    ),
    "leave it out": tuple(FIXED),
}

# A thread's own parameters outrank these.
_REPLACED = {"model": "model", "developer_instructions": "system_prompt"}


def parse_overrides(section: Mapping[str, Any]) -> Overrides:
    given = {to_snake(key): value for key, value in section.items() if value is not None}
    if any(value is not None and given[to_snake(key)] != value for key, value in section.items()):
        raise ConfigError("vendor.openai has approval_mode twice, also as approvalMode; keep one.")
    for key in given.keys() - _KEYS:
        raise unknown("key", key, _KEYS, "vendor.openai")
    kinds = {"approval_mode": str, "profile": str, "model": str, "verbose": bool, "config": Mapping}
    for key, kind in kinds.items():
        if key in given and not isinstance(given[key], kind):
            raise ConfigError(f"vendor.openai.{key} must be a {kind.__name__}, not {given[key]!r}.")
    for key, choices in (("approval_mode", list(_MODES)), ("profile", list(PROFILES))):
        if key in given and given[key] not in choices:
            raise unknown(key, given[key], choices, "vendor.openai")
    # Flat, so that the levels merge key by key however each one spells its tables.
    own = {f"config.{key}": _checked(key, value) for key, value in _dotted(given.get("config", {}))}
    if "verbose" in given:
        own["verbose"] = given["verbose"]
    return Overrides(
        permission_mode=_MODES.get(given.get("approval_mode", "")),
        model=given.get("model"),
        profile=given.get("profile"),
        hooks=parse_hooks(given.get("hooks", {}), "vendor.openai.hooks"),
        own=own,
    )


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    # A nested table in a thread's config would discard the process's settings under the same key.
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _checked(key: str, value: object) -> object:
    if option := _REPLACED.get(key.strip()):
        raise ConfigError(f'vendor.openai.config cannot set "{key}"; use the option {option}.')
    for advice, names in _REFUSED.items():
        if key.strip().startswith(names) or any(name.startswith(f"{key}.") for name in names):
            raise ConfigError(
                f'vendor.openai.config cannot set "{key}", which the gate depends on; {advice}.'
            )
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f'"{key}" in vendor.openai.config must be plain data, not {value!r}.') from error
    return value
