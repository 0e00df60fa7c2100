"""The MCP bridge: the caller's servers, as tools."""
