"""One policy for every tool call, and the sandbox that binds commands to it."""
