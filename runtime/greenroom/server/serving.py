"""Uvicorn, inside the caller's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from fastapi import FastAPI

from greenroom.schema.errors import InvalidInput

GRACE_SECONDS = 1


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's."""
        yield

    def drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@asynccontextmanager
async def serving(app: FastAPI, *, bind: str = "127.0.0.1", port: int = 0) -> AsyncIterator[str]:
    """Serve the app for the length of the block, and give its URL. Port 0 is any free port."""
    async with serving_on(app, listener := listen(bind, port)):
        yield f"http://{f'[{bind}]' if ':' in bind else bind}:{listener.getsockname()[1]}"


def listen(bind: str, port: int) -> socket.socket:
    if not isinstance(port, int) or not 0 <= port <= 65535:
        raise InvalidInput("A port is a whole number up to 65535, or 0 for any free one.")
    ipv6 = ":" in bind
    try:
        listener = socket.create_server((bind, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET, backlog=2048)
    except OSError as error:
        raise InvalidInput(f"Cannot listen on {bind}, port {port} ({error.strerror}). Choose another.") from None
    # Accepted sockets inherit this. Without it, small writes wait some 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@asynccontextmanager
async def serving_on(app: FastAPI, listener: socket.socket) -> AsyncIterator[None]:
    """Serve the app for the length of the block, and then close the listener."""
    # The lifespan is entered here, since uvicorn would turn a failure in it into an exit of the process.
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=5 * GRACE_SECONDS
    )
    server = _Server(config)
    with listener:
        async with app.router.lifespan_context(app):
            task = asyncio.create_task(server.serve([listener]))
            try:
                while not (server.started or task.done()):
                    await asyncio.sleep(0.01)
                yield
            finally:
                server.should_exit = True
                # Streams can last for hours, and their clients can rejoin.
                await asyncio.wait([task], timeout=GRACE_SECONDS)
                server.drop_connections()
                await task
