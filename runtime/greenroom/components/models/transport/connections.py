"""The HTTP connections that the vendors' SDKs share, and the events that arrive on them. Slow to import."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Hashable
from contextlib import suppress
from functools import lru_cache, partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, TypeVar, cast
from urllib.request import getproxies, proxy_bypass
from weakref import WeakSet

import aiohttp
import httpx2
from cachetools import LRUCache

from greenroom.components.models.transport.failures import CHECK_URL, RequestFailed, too_large
from greenroom.core.codec import MAX_VALUE_BYTES

NETWORK_ERRORS = (httpx2.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_KEEPALIVE_SECONDS = 4.0
_CONNECT_SECONDS = 20.0
_LONGEST_ERROR = 1 << 20
# A read costs far more than a word. So once many replies are open, each waits between reads: this long for every open
# reply, up to a limit.
_FEW_REPLIES = 20
_GATHER_SECONDS, _LONGEST_GATHER = 0.0005, 0.08
# Media in base64 is larger than its data.
LONGEST_EVENT = 2 * MAX_VALUE_BYTES

Client = TypeVar("Client")
# Each client, and how to close it.
_Kept = LRUCache[Hashable, tuple[Any, Callable[[], Awaitable[object]]]]

_kept: dict[asyncio.AbstractEventLoop, tuple[_Kept, AsyncGenerator[_Kept, None]]] = {}


async def loop_client(
    key: Hashable, make: Callable[[], Awaitable[Client]], close: Callable[[Client], Awaitable[object]]
) -> Client:
    """This event loop's client for the key. It is made on first use, and closed when the loop shuts down."""
    if (loop := asyncio.get_running_loop()) not in _kept:
        keeper = _keep_clients(loop)
        _kept[loop] = (await anext(keeper), keeper)
    clients = _kept[loop][0]
    if key not in clients:
        made = await make()
        clients.setdefault(key, (made, partial(close, made)))
    client: Client = clients[key][0]
    return client


async def _keep_clients(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[_Kept, None]:
    """A loop closes its suspended async generators when it shuts down, and so closes these clients."""
    clients: _Kept = LRUCache(1024)
    try:
        yield clients
    finally:
        del _kept[loop]
        await asyncio.gather(*(close() for _, close in list(clients.values())), return_exceptions=True)


async def http_client() -> httpx2.AsyncClient:
    """This loop's client. It keeps no cookies, and follows no redirect, which would carry headers elsewhere."""
    return await loop_client(_DirectClient, _open_client, _DirectClient.aclose)


async def _open_client() -> "_DirectClient":
    try:
        return _DirectClient(_Pool())
    except OSError as error:
        mend = "Check the SSL_CERT_* variables."
        raise RequestFailed("cannot be called", mend, str(error), unavailable=True) from None


class _DirectClient(httpx2.AsyncClient):
    """A client that hands each request straight to its pool.

    The usual steps between are slow, and none is wanted: cookies, redirects, and a log of URLs, which may hold keys.
    """

    def __init__(self, pool: "_Pool") -> None:
        super().__init__(transport=pool, cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])), trust_env=False)
        self._pool, self._parsed_url = pool, lru_cache(maxsize=256)(httpx2.URL)
        self._parsed_headers = lru_cache(maxsize=256)(lambda *pairs: httpx2.Headers(pairs))

    def build_request(self, method: str, url: httpx2.URL | str, **given: Any) -> httpx2.Request:
        body = httpx2.ByteStream(given["content"])
        # An endpoint's URL and headers are the same for every request, and slow to parse.
        headers = self._parsed_headers(*headers) if isinstance(headers := given["headers"], list) else headers
        return httpx2.Request(method, self._parsed_url(url), params=given["params"], headers=headers, stream=body)

    async def send(self, request: httpx2.Request, *, stream: bool = False, **_: Any) -> httpx2.Response:
        response = await self._pool.handle_async_request(request)
        if not stream:
            await response.aread()
        return response


class _Body(httpx2.AsyncByteStream):
    """The body of an aiohttp response, which is among its pool's `open_bodies` until it is closed."""

    def __init__(self, response: aiohttp.ClientResponse, open_bodies: "WeakSet[_Body]") -> None:
        self._response, self._open_bodies, self._has_begun = response, open_bodies, False
        open_bodies.add(self)
        self.is_event_stream = "event-stream" in response.headers.get("content-type", "")

    @property
    def is_used_up(self) -> bool:
        return self._response.content.at_eof()

    async def read(self) -> bytes:
        """Whatever comes next, which is nothing only at the end."""
        if self._has_begun and len(self._open_bodies) > _FEW_REPLIES:
            await self._gather()
        self._has_begun = True
        return await self._response.content.readany()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._response.status < 300:
            while received := await self.read():
                yield received
            return
        # The SDK reads an error's body whole. One that is cut or endless must not hide its status.
        with suppress(*NETWORK_ERRORS):
            async for received in self._response.content.iter_any():
                yield received
                if self._response.content.total_bytes > _LONGEST_ERROR:
                    return

    async def _gather(self) -> None:
        """Let packets collect in the socket. In aiohttp's buffer, they would be lost if the server then hung up."""
        transport = self._response.connection and self._response.connection.transport
        if not transport or transport.is_closing() or not transport.is_reading():
            return
        transport.pause_reading()
        try:
            await asyncio.sleep(min(len(self._open_bodies) * _GATHER_SECONDS, _LONGEST_GATHER))
        finally:
            if not transport.is_closing():
                transport.resume_reading()

    async def aclose(self) -> None:
        self._open_bodies.discard(self)
        self._response.release()


class _Pool(httpx2.AsyncBaseTransport):
    """A pool of aiohttp connections, as a transport for httpx2.

    The SDKs' own aiohttp transports would keep a cookie set for one tenant's key, and send it with another's.
    """

    def __init__(self) -> None:
        connector = aiohttp.TCPConnector(ssl=httpx2.create_ssl_context(), limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=timeout)
        self._proxy_for = lru_cache(maxsize=256)(_proxy_for)
        self._open_bodies: WeakSet[_Body] = WeakSet()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        response = await self._session.post(
            str(url),
            headers=[(name.decode(), value.decode()) for name, value in request.headers.raw],
            data=aiohttp.BytesPayload(b"".join(cast(httpx2.ByteStream, request.stream))),
            allow_redirects=False,
            proxy=self._proxy_for(url.scheme, url.host),
        )
        # aiohttp decompresses the body.
        headers = [header for header in response.raw_headers if header[0].lower() != b"content-encoding"]
        body = _Body(response, self._open_bodies)
        reply = httpx2.Response(response.status, headers=headers, stream=body, request=request)
        # Otherwise httpx2 tries each encoding on every header.
        reply.headers.encoding = "latin-1"
        return reply

    async def aclose(self) -> None:
        await self._session.close()


def _proxy_for(scheme: str, host: str) -> str | None:
    # A proxy cannot reach this machine's loopback.
    if (scheme == "http" and host in ("127.0.0.1", "localhost", "::1")) or proxy_bypass(host):
        return None
    proxy = getproxies().get(scheme) or getproxies().get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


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


class EventStream:
    """The events of a response, by network read. A body not labelled as a stream may be one, or one JSON object."""

    def __init__(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, _Body)
        self.body, self._splitter = response.stream, EventSplitter()
        self._unframed = None if self.body.is_event_stream else bytearray()

    async def read(self) -> list[bytes]:
        """The next events, of which there are none only at the end."""
        pending = 0
        while received := await self.body.read():
            if events := self._splitter.feed(received):
                self._unframed = None
                return events
            if (pending := pending + len(received)) > LONGEST_EVENT:
                raise too_large()
            if self._unframed is not None:
                self._unframed += received
        unframed, self._unframed = self._unframed, None
        if (events := self._splitter.finish()) or unframed is None:
            return events
        if not unframed.lstrip().startswith(b"{"):
            raise RequestFailed("answered with something other than a reply", CHECK_URL, unavailable=True)
        return [bytes(unframed)]
