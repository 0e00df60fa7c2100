"""Claude Code's own `can_use_tool` and hooks, added to the shared policy. It needs ANTHROPIC_API_KEY."""

from code_agent import ClaudeCodeAgent, create_agent


async def guard(tool_name, tool_input, context):
    if tool_input.get("file_path", "").endswith(".env"):
        return {"behavior": "deny", "message": "Not the .env file"}
    return {"behavior": "allow"}


def audit(call):
    print("Ran", call["tool_name"])


overrides = {
    "permission_mode": "acceptEdits",
    "can_use_tool": guard,
    "hooks": {"PostToolUse": [{"matcher": "Write|Edit|Bash", "hooks": [audit]}]},
}
agent = create_agent(ClaudeCodeAgent(vendor={"anthropic": overrides}))
result = agent.prompt_sync("Put PORT=8000 in .env and in .env.example")
result.raise_for_status()
print("Changed:", [file.path for file in result.files])
print("Denied:", [denial.reason for denial in result.denials])
