"""Mailboxes over TCP. A Ray call costs milliseconds, so Ray only starts actors and tells them where to connect."""

import asyncio
import hmac
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from greenroom.runner.wire import Mailbox
from greenroom.schema.errors import HostError
from greenroom_ray.tls import require_certificate_for, tls_context

_SECRET_BYTES = 32
_GREETING_SECONDS = 10
_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class ListenAddress:
    """Where to connect, and the secret that opens it. It is handed out only through Ray."""

    host: str
    port: int
    secret: bytes = field(repr=False)

    async def connect(self, mailbox: Mailbox) -> None:
        loop, tls = asyncio.get_running_loop(), tls_context(server=False)
        async with asyncio.timeout(_CONNECT_SECONDS):
            transport, _ = await loop.create_connection(lambda: mailbox, self.host, self.port, ssl=tls)
        transport.write(self.secret)


class Listener:
    """One listening port. Each secret that it gives out admits connections to one handler."""

    def __init__(self) -> None:
        self._admit: dict[bytes, Callable[[Mailbox], None]] = {}

    async def listen(self, host: str) -> None:
        require_certificate_for(host)
        loop, tls = asyncio.get_running_loop(), tls_context(server=True)
        self._server = await loop.create_server(lambda: _Greeting(self._admit), host, _port(), ssl=tls)

    def address(self, admit: Callable[[Mailbox], None]) -> ListenAddress:
        secret = secrets.token_bytes(_SECRET_BYTES)
        self._admit[secret] = admit
        host, port, *_ = self._server.sockets[0].getsockname()
        return ListenAddress(host, port, secret)


class _Greeting(asyncio.Protocol):
    """The protocol of a new connection, until it becomes a mailbox.

    Nothing from a visitor is parsed until it has shown a secret.
    """

    def __init__(self, admit: dict[bytes, Callable[[Mailbox], None]]) -> None:
        self._admit, self._received = admit, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_GREETING_SECONDS, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) < _SECRET_BYTES:
            return
        self._timer.cancel()
        shown, rest = self._received[:_SECRET_BYTES], self._received[_SECRET_BYTES:]
        admit = next((each for secret, each in self._admit.items() if hmac.compare_digest(secret, shown)), None)
        if admit is None:
            self._transport.abort()
            return
        mailbox = Mailbox()
        self._transport.set_protocol(mailbox)
        mailbox.connection_made(self._transport)
        admit(mailbox)
        mailbox.data_received(rest)


def _port() -> int:
    port = os.environ.get("GREENROOM_PORT") or "0"
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise HostError(f"GREENROOM_PORT is {port!r}. Set it to a port number, or unset it for any free port.")
    return int(port)
