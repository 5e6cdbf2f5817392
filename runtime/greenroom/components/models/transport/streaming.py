"""Streaming one reply over HTTP, through as many attempts as it takes. Importing this module is slow."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Protocol

import httpx2

from greenroom.components.models.transport.connections import NETWORK_ERRORS, post
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.failures import CHECK_URL, RequestFailed, refused
from greenroom.components.models.transport.route import Route
from greenroom.schema.chunks import Chunk
from greenroom.schema.errors import ReplyLost
from greenroom.schema.usage import Usage


class EventSplitter:
    """A parser of server-sent events.

    It turns bytes, however they were cut, into the `data` of each event.

    It never decodes: as text, a line would also end at a U+2028 inside a JSON string.
    """

    def __init__(self) -> None:
        self._unended: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, received: bytes) -> list[bytes]:
        if self._after_cr:
            received = received.removeprefix(b"\n")
        self._after_cr = received.endswith(b"\r")
        lines = received.splitlines()
        rest = lines.pop() if lines and not received.endswith((b"\n", b"\r")) else b""
        if lines and self._unended:
            lines[0] = b"".join([*self._unended, lines[0]])
            self._unended = []
        if rest:
            self._unended.append(rest)
        events = []
        for line in lines:
            if not line:
                if data := b"\n".join(self._data).strip():
                    events.append(data)
                self._data = []
            elif line.startswith((b"data:", BOM_UTF8 + b"data:")):
                self._data.append(line.partition(b":")[2])
        return events

    def finish(self) -> list[bytes]:
        """Some servers leave out the blank line after their last event."""
        return self.feed(b"\n\n\n")


_DRAIN_SECONDS = 0.1


class ReplyReader(Protocol):
    """A reader of one attempt's events, in one API's format."""

    ended: bool
    """The end marker has arrived, and the last chunk has been returned."""

    @property
    def complete(self) -> bool:
        """The model has said that it is done, though usage may follow."""

    def read(self, events: list[bytes]) -> Chunk | None:
        """Merge the events into one chunk, or None if they say nothing. Raises RequestFailed."""

    def end(self) -> Chunk:
        """The last chunk of a stream that has no end marker."""


async def stream_reply(
    new_route: Callable[[], Route],
    path: str,
    body_for: Callable[[str], bytes],
    reader_for: Callable[[str], ReplyReader],
    *,
    secrets: tuple[str, ...] = (),
    accept_unterminated: bool,
    once: bool = False,
) -> AsyncGenerator[Chunk, None]:
    """The body and the reader are made for a host, and `secrets` are the body's.

    With `once` the request has effects, so it is not sent again after it may have been received.
    """
    route, attempts, accepted = new_route(), 0, False

    async def attempt(endpoint: Endpoint) -> AsyncGenerator[Chunk, None]:
        nonlocal accepted
        host, idle_timeout = endpoint.host, route.policy.idle_timeout
        response = await _open(endpoint, path, body_for(host), idle_timeout)
        accepted = True
        route.answered()
        chunks = _read(response, reader_for(host), idle_timeout, accept_unterminated)
        async with aclosing(response), aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    silent = 0  # Attempts that reached the model and yielded nothing, so that no restart counts them.
    while True:
        attempts += 1
        accepted = started = False
        try:
            async with aclosing(route.admit(attempt(route.endpoint))) as chunks:
                async for chunk in chunks:
                    if silent:
                        yield Chunk(usage=Usage(model_calls=silent + 1))
                    started, silent = True, 0
                    yield chunk
            return
        except RequestFailed as caught:
            failure = caught
        model, endpoint = route.model, replace(route.endpoint, secrets=route.endpoint.secrets + secrets)
        delay = route.delay_after(failure)
        # Raised out here, the error has no context that could quote the key.
        if once and (accepted or not failure.turned_away):
            failure.mend = "The approved hosted calls may have been made, so the request was not sent again."
            raise ReplyLost(str(failure.for_user(model, endpoint, attempts)))
        if delay is None:
            raise failure.for_user(model, endpoint, attempts)
        if started:
            yield Chunk(restart=True)
        elif accepted:
            silent += 1
        await asyncio.sleep(delay)


async def _open(endpoint: Endpoint, path: str, body: bytes, idle_timeout: float) -> httpx2.Response:
    try:
        async with asyncio.timeout(idle_timeout):
            response = await post(endpoint, path, body)
            if response.is_success:
                return response
            explanation = b""
            async with aclosing(response):
                with suppress(*NETWORK_ERRORS):
                    explanation = await response.aread()
    except TimeoutError:
        raise _idle(idle_timeout) from None
    raise refused(response.status_code, response.headers, explanation)


async def _read(
    response: httpx2.Response, reader: ReplyReader, idle_timeout: float, accept_unterminated: bool
) -> AsyncGenerator[Chunk, None]:
    now = asyncio.get_running_loop().time
    deadline = now() + idle_timeout
    cut: RequestFailed | None = None
    async with aclosing(_events(response)) as reads:
        while not reader.ended:
            try:
                async with asyncio.timeout_at(deadline):
                    events = await anext(reads, None)
            except TimeoutError:
                cut = _idle(idle_timeout)
                break
            except NETWORK_ERRORS:
                cut = RequestFailed("lost the connection, so the reply is truncated", retryable=True)
                break
            if events is None:
                mend = "If this server never marks the end of a reply, pass accept_unterminated=True."
                cut = None if accept_unterminated else RequestFailed("sent a truncated reply", mend, retryable=True)
                break
            if chunk := reader.read(events):
                yield chunk
                # Counted from here, a slow consumer is not taken for a silent server.
                deadline = now() + idle_timeout
        else:
            # Only a response that was read to its end leaves a connection that can be reused.
            with suppress(*NETWORK_ERRORS):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    async for _ in reads:
                        pass
            return
    if cut and not reader.complete:
        raise cut
    yield reader.end()


async def _events(response: httpx2.Response) -> AsyncGenerator[list[bytes], None]:
    """The events of each network read."""
    splitter = EventSplitter()
    # Some servers mislabel a stream, and others answer with one JSON body: only the content tells which.
    unframed = None if "event-stream" in response.headers.get("content-type", "") else bytearray()
    async with aclosing(response.aiter_bytes()) as reads:
        async for received in reads:
            if events := splitter.feed(received):
                unframed = None
                yield events
            elif unframed is not None:
                unframed += received
    if events := splitter.finish():
        yield events
    elif unframed is not None:
        if not unframed.lstrip().startswith(b"{"):
            raise RequestFailed("answered with something other than a reply", CHECK_URL, unavailable=True)
        yield [bytes(unframed)]


def _idle(seconds: float) -> RequestFailed:
    mend = "Raise idle_timeout if the model needs longer."
    return RequestFailed(f"was idle for {seconds:g} s", mend, retryable=True)
