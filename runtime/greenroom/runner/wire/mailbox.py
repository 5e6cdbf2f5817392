"""A two-way link that sends whatever is waiting as one msgpack batch."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import fields
from functools import partial
from inspect import isawaitable
from itertools import count
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import msgpack

from greenroom.core.journal.protocol import Request
from greenroom.runner.wire.protocol import WIRE_TYPES, Services
from greenroom.schema.errors import Failure, HostError

P = ParamSpec("P")
R = TypeVar("R")
logger = logging.getLogger("greenroom")

# Past this much unsent data the link is congested, and senders hold back what can be caught up on.
BUFFER_BYTES = 4 << 20
_REPLY, _ERROR, _CANCEL = "=", "!", "x"
# A record's body travels packed, so that the coordinator need not read it.
_FIELDS = {
    kind: (code, attrgetter(*("packed" if field.name == "payload" else field.name for field in fields(kind))))
    for code, kind in enumerate(WIRE_TYPES)
}


class Disconnected(HostError):
    """The other side is gone. It may or may not have acted on the request."""


def resolved(reply: R) -> "asyncio.Future[R]":
    """For a handler that must act before the next message is read, as a coroutine would not, and then reply."""
    future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
    future.set_result(reply)
    return future


def _encode(value: object) -> dict[int, Any]:
    # Messages hold no other map with integer keys: user data travels as packed bytes.
    code, values = _FIELDS[type(value)]
    return {code: values(value)}


def _decode(data: dict[Any, Any]) -> Any:
    for code, values in data.items():
        return WIRE_TYPES[code](*values) if type(code) is int else data
    return data


class Mailbox(asyncio.Protocol):
    """A connection that calls methods of the far side's `handler`. They start in order; none waits for another."""

    def __init__(self) -> None:
        self.handler: object = None
        self.congested = False
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._transport: asyncio.Transport | None = None
        self._packer = msgpack.Packer(default=_encode, unicode_errors="surrogatepass")
        self._unpacker = msgpack.Unpacker(
            object_hook=_decode,
            strict_map_key=False,
            unicode_errors="surrogatepass",
            use_list=False,
            max_buffer_size=0,
        )
        self._outgoing: list[bytes] = []
        self._tickets = count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Future[Any]] = {}

    def tell(self, method: Callable[Concatenate[Any, P], object], *args: P.args, **kwargs: P.kwargs) -> None:
        self._post(0, method.__name__, args)

    async def ask(self, method: Callable[Concatenate[Any, P], Awaitable[R]], *args: P.args, **kwargs: P.kwargs) -> R:
        if self.closed.done():
            raise Disconnected("The connection to an actor is closed.")
        ticket = next(self._tickets)
        self._post(ticket, method.__name__, args)
        reply = self._asked[ticket] = self._loop.create_future()
        try:
            return cast(R, await reply)
        finally:
            if self._asked.pop(ticket, None):
                self._post(ticket, _CANCEL, None)

    async def request(self, request: Request[R], task: int | None = None) -> R:
        return cast(R, await self.ask(Services.request, task, request))

    def notify(self, request: Request[None]) -> None:
        self.tell(Services.request, None, request)

    def close(self) -> None:
        if self._transport:
            self._flush()
            self._transport.abort()
        self.connection_lost(None)

    def _post(self, ticket: int, name: str, payload: Any) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(self._packer.pack((ticket, name, payload)))

    def _flush(self) -> None:
        batch, self._outgoing = self._outgoing, []
        if batch and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(batch))

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for ticket, name, payload in self._unpacker:
            if name == _CANCEL:
                if work := self._serving.get(ticket):
                    work.cancel()
            elif name not in (_REPLY, _ERROR):
                self._serve(ticket, name, payload)
            elif (reply := self._asked.pop(ticket, None)) and not reply.done():
                reply.set_result(payload) if name == _REPLY else reply.set_exception(payload.exception())

    def _serve(self, ticket: int, name: str, args: Any) -> None:
        try:
            result = getattr(self.handler, name)(*args)
        except Exception as error:
            if not ticket:
                logger.exception("Handling %s failed", name)
            self._post(ticket, _ERROR, Failure.of(error))
            return
        if ticket and isawaitable(result):
            work = self._serving[ticket] = asyncio.ensure_future(result)
            work.add_done_callback(partial(self._reply, ticket))

    def _reply(self, ticket: int, work: "asyncio.Future[Any]") -> None:
        del self._serving[ticket]
        if work.cancelled():
            self._post(ticket, _ERROR, Failure.cancelled("The request was cancelled."))
        elif error := work.exception():
            self._post(ticket, _ERROR, Failure.of(error))
        else:
            self._post(ticket, _REPLY, work.result())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(BUFFER_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
        asked, self._asked = self._asked, {}
        for reply in asked.values():
            if not reply.done():
                reply.set_exception(Disconnected("The connection to an actor was lost."))

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
