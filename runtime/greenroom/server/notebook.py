"""A console that outlives the notebook cell that opened it."""

from contextlib import AsyncExitStack
from html import escape
from typing import Any

from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.runner.runner import Runner
from greenroom.server.access import new_key
from greenroom.server.app import create_app
from greenroom.server.serving import serving

# Collecting a console would close its Runner, under runs that are at work.
_open: set["Console"] = set()


class Console:
    """`url` holds the key. A notebook shows it as a link."""

    def __init__(self, url: str, cleanup: AsyncExitStack) -> None:
        self.url, self._cleanup = url, cleanup

    async def close(self) -> None:
        """Stop serving, and close the Runner if the console opened it."""
        _open.discard(self)
        await self._cleanup.aclose()

    def __repr__(self) -> str:
        return f"<Console at {self.url}>"

    def _repr_html_(self) -> str:
        return f'<a href="{escape(self.url)}" target="_blank">Open the Greenroom console</a>'


async def open_console(runner: Runner[Any, Any], *, tenant: str = DEFAULT_TENANT, port: int = 0) -> Console:
    """Serve one tenant's console on loopback, under a new key, until it is closed. Port 0 is any free port."""
    key, cleanup = new_key(), AsyncExitStack()
    url = await cleanup.enter_async_context(serving(create_app(runner, {key: tenant}), port=port))
    _open.add(console := Console(f"{url}/#token={key}", cleanup))
    return console
