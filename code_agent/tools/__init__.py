"""Tools that run in this process: the built-in ones, Python functions and MCP servers."""
