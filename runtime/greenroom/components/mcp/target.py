"""Where a server is, and the secrets that reach it."""

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from greenroom.schema.errors import GreenroomError

Pairs = tuple[tuple[str, str], ...]
# Shorter values, such as "1" or "debug", are settings, and hiding them would garble messages.
_SHORTEST_SECRET = 8


class MCPUnavailable(GreenroomError, code="mcp_unavailable"):
    """The error for an MCP server that cannot be reached, or does not give its whole list of tools."""


@dataclass(frozen=True, repr=False)
class Target:
    """An MCP server's address or command, with the secrets that reach it."""

    name: str
    url: str | None
    command: tuple[str, ...]
    cwd: str | None
    headers: Pairs
    env: Pairs
    connect_timeout: float
    sse: bool
    per_run: bool

    def redact(self, text: str) -> str:
        """Errors are stored, and may quote what was sent."""
        values = [value for _, value in (*self.headers, *self.env, *parse_qsl(urlsplit(self.url or "").query))]
        tokens = [word for _, value in self.headers for word in value.split()[1:]]
        for secret in sorted([self.url or "", *values, *tokens], key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text
