"""Tools from MCP servers. Only `server` and `target` load without the mcp package."""
