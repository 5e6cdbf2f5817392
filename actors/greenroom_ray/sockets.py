"""Mailboxes over TCP. A Ray call costs milliseconds, so Ray only starts actors and tells them where to connect."""

import asyncio
import hmac
import os
import secrets
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from greenroom.runner.wire.mailbox import Mailbox

_SECRET_BYTES = 32
_GREETING_SECONDS = 10


@dataclass(frozen=True)
class Door:
    """Where to connect, and the secret that opens it. It is handed out only through Ray."""

    host: str
    port: int
    secret: bytes = field(repr=False)

    async def connect(self, mailbox: Mailbox) -> None:
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(lambda: mailbox, self.host, self.port, ssl=_tls(server=False))
        transport.write(self.secret)


class Listener:
    """One port with several doors, each of which gives its visitors to one handler."""

    def __init__(self) -> None:
        self._admit: dict[bytes, Callable[[Mailbox], None]] = {}

    async def listen(self, host: str) -> None:
        port = int(os.environ.get("GREENROOM_PORT", "0"))
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Greeting(self._admit), host, port, ssl=_tls(server=True))

    def door(self, admit: Callable[[Mailbox], None]) -> Door:
        secret = secrets.token_bytes(_SECRET_BYTES)
        self._admit[secret] = admit
        host, port, *_ = self._server.sockets[0].getsockname()
        return Door(host, port, secret)


class _Greeting(asyncio.Protocol):
    """Nothing from a visitor is parsed until it has shown a secret."""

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


def uses_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


def _tls(*, server: bool) -> ssl.SSLContext | None:
    """A cluster that encrypts Ray's traffic encrypts this too, with the same certificates."""
    if not uses_tls():
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    context.verify_mode = ssl.CERT_REQUIRED
    return context
