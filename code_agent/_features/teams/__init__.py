"""Teammates and worktrees for a task that has the option `team`. Nothing else imports this package."""
