"""Notes about a repo that outlive a task, and are the same on every adapter."""
