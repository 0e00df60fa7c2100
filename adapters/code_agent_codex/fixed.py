"""The settings that every Codex server gets, and that no caller or repo may change."""

_FEATURES_OFF = (
    # Codex's own tools.
    *("shell_tool", "unified_exec", "view_image", "image_generation", "sleep_tool", "goals", "memories"),
    *("browser_use", "computer_use", "multi_agent_v2", "request_permissions_tool", "tool_suggest"),
    # These reach other hosts, or load or write files that are not the task's.
    *("plugins", "apps", "api_key_model_discovery", "workspace_dependencies", "shell_snapshot"),
    *("skill_search", "skill_mcp_dependency_install"),
    # An unreachable server would be retried without end.
    "unbounded_connection_retries",
    # Steering would cut off the reply in flight, and its usage would be lost.
    "instant_interrupt",
)
FIXED: dict[str, object] = {
    **{f"features.{name}": False for name in _FEATURES_OFF},
    "features.hooks": True,
    "features.skip_host_skill_discovery": True,
    "features.code_mode.excluded_tool_namespaces": ["clock"],
    # After 30 s of a slow command or approval, the model would start paying to poll for it.
    "features.code_mode.default_exec_yield_time_ms": 3_600_000,
    "agents.enabled": False,
    "web_search": "disabled",
    "tools.update_plan.enabled": False,
    "tools.experimental_request_user_input.enabled": False,
    "skills.bundled.enabled": False,
    "skills.include_instructions": False,
    "analytics.enabled": False,
    "cli_auth_credentials_store": "file",
    # Each thread would ask the system keyring for a token to the gate.
    "mcp_oauth_credentials_store": "file",
    "thread_unload_delay_secs": 0,
    # The core reads AGENTS.md, and no folder above the workspace has a say.
    "project_doc_max_bytes": 0,
    "project_root_markers": [],
    # Both would describe Codex's sandbox to the model, which is not the one that its commands run in.
    "include_permissions_instructions": False,
    "include_environment_context": False,
}
"""Settings of the whole process. They outrank a trusted repo's."""
