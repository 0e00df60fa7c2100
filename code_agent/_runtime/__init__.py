"""How one task runs. docs/architecture.md draws it."""
