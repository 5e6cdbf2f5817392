"""Tools from MCP servers. Only `server`, `config` and `target` load without the mcp package."""
