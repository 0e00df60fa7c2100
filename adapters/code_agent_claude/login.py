"""The ways to sign in to Claude Code besides an API key."""

import os

LOGIN = "Claude Code login"
BEARER = "ANTHROPIC_AUTH_TOKEN"
OAUTH = "CLAUDE_CODE_OAUTH_TOKEN"


def login_folder() -> str:
    """Where the user told Claude Code to keep its login; empty for the default place."""
    folder = os.environ.get("CLAUDE_SECURESTORAGE_CONFIG_DIR", os.environ.get("CLAUDE_CONFIG_DIR", ""))
    return folder and os.path.abspath(folder)
