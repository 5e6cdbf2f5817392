"""Sending a request through AsyncOpenAI. Importing this module is slow."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from functools import lru_cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, Protocol
from urllib.parse import parse_qsl
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
import openai
from cachetools import LRUCache

from greenroom.components.models.openai.providers import environment_headers
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.events import read_events
from greenroom.components.models.transport.failures import CHECK_URL, RequestFailed, disconnected, refused, unreachable
from greenroom.schema.chunks import Chunk

NETWORK_ERRORS = (httpx2.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_KEEPALIVE_SECONDS = 4.0
_CONNECT_SECONDS = 20.0
_DRAIN_SECONDS = 0.1
_LONGEST_ERROR = 1 << 20


class _Body(httpx2.AsyncByteStream):
    """The body of an aiohttp response."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._response.status < 300:
            async for received in self._response.content.iter_any():
                yield received
            return
        # The SDK reads an error's body whole. One that is cut or endless must not hide its status.
        with suppress(*NETWORK_ERRORS):
            async for received in self._response.content.iter_any():
                yield received
                if self._response.content.total_bytes > _LONGEST_ERROR:
                    return

    async def aclose(self) -> None:
        self._response.release()


class _Pool(httpx2.AsyncBaseTransport):
    """One event loop's connections, and the SDK clients that share them.

    The SDK's own aiohttp transport would keep a cookie set for one tenant's key, and send it with another's.
    """

    def __init__(self) -> None:
        connector = aiohttp.TCPConnector(ssl=httpx2.create_ssl_context(), limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
        self._session = aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=timeout, auto_decompress=False
        )
        # A redirect would carry custom headers elsewhere.
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self._http = httpx2.AsyncClient(transport=self, cookies=no_cookies, follow_redirects=False, trust_env=False)
        self._http.headers.clear()
        self._clients: LRUCache[object, tuple[openai.AsyncOpenAI, openai.RequestOptions]] = LRUCache(1024)
        self._proxy_for = lru_cache(maxsize=256)(_proxy_for)

    def client_for(self, endpoint: Endpoint) -> tuple[openai.AsyncOpenAI, openai.RequestOptions]:
        key = (endpoint.url, endpoint.api_key, *endpoint.headers.items())
        if key not in self._clients:
            self._clients[key] = _client(endpoint, self._http)
        return self._clients[key]

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        response = await self._session.post(
            str(url),
            headers=request.headers.multi_items(),
            data=request.content,
            allow_redirects=False,
            proxy=self._proxy_for(url.scheme, url.host),
        )
        return httpx2.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._session.close()


def _proxy_for(scheme: str, host: str) -> str | None:
    # A proxy cannot reach this machine's loopback.
    if (scheme == "http" and host in ("127.0.0.1", "localhost", "::1")) or proxy_bypass(host):
        return None
    proxy = getproxies().get(scheme) or getproxies().get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _client(endpoint: Endpoint, http: httpx2.AsyncClient) -> tuple[openai.AsyncOpenAI, openai.RequestOptions]:
    if endpoint.host == "api.openai.com" and not endpoint.api_key and "authorization" not in endpoint.headers:
        raise RequestFailed("needs a key", "Set OPENAI_API_KEY, or pass api_key.", unavailable=True)
    base, _, query = endpoint.url.partition("?")
    try:
        client = openai.AsyncOpenAI(
            api_key=endpoint.api_key or "unused",
            base_url=base.rstrip("/") + "/",
            default_query=dict(parse_qsl(query, keep_blank_values=True)),
            http_client=http,
            max_retries=0,
            timeout=None,
        )
    except (httpx2.InvalidURL, ValueError):
        raise RequestFailed("has no valid URL", CHECK_URL, unavailable=True) from None
    if query:
        _with_query.add(str(client.base_url))
    # The SDK would add this process's OPENAI_* headers whatever the server. The endpoint has those that belong to it.
    headers: dict[str, Any] = dict.fromkeys(environment_headers(), openai.omit)
    # Nor are its statistics sent, since every header costs time on every call.
    statistics = [name for name in client.default_headers if name.startswith("X-Stainless")]
    headers |= dict.fromkeys([*statistics, "x-stainless-retry-count", "x-stainless-read-timeout"], openai.omit)
    headers |= {"authorization": openai.omit, "accept-encoding": "identity", **endpoint.headers}
    if endpoint.api_key:
        headers["authorization"] = client.auth_headers["Authorization"]
    return client, {"headers": headers, "security": {"bearer_auth": True}}


# The base URLs whose query may hold a key.
_with_query: set[str] = set()


def _hide_query(record: logging.LogRecord) -> bool:
    if _with_query and isinstance(record.args, tuple):
        bases = tuple(_with_query)
        record.args = tuple(str(arg).partition("?")[0] if str(arg).startswith(bases) else arg for arg in record.args)
    return True


# httpx2 logs the URL of each request.
logging.getLogger("httpx2").addFilter(_hide_query)

_pools: dict[asyncio.AbstractEventLoop, tuple[_Pool, AsyncGenerator[_Pool, None]]] = {}


async def _keep_pool(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[_Pool, None]:
    """A loop closes its suspended async generators when it shuts down, and so closes this pool."""
    try:
        pool = _Pool()
    except OSError as error:
        raise RequestFailed(
            "cannot be called", "Check the SSL_CERT_* variables.", str(error), unavailable=True
        ) from None
    try:
        yield pool
    finally:
        del _pools[loop]
        await pool.aclose()


async def _loop_pool() -> _Pool:
    if (loop := asyncio.get_running_loop()) not in _pools:
        keeper = _keep_pool(loop)
        _pools[loop] = (await anext(keeper), keeper)
    return _pools[loop][0]


async def http_client() -> httpx2.AsyncClient:
    """This loop's connections, for another vendor's SDK."""
    return (await _loop_pool())._http


async def post(endpoint: Endpoint, path: str, body: bytes) -> httpx2.Response:
    """Return once the headers of a successful response arrive. The caller closes it."""
    client, options = (await _loop_pool()).client_for(endpoint)
    try:
        # The SDK is slow to join a relative path.
        url = f"{client.base_url}{path}"
        return await client.post(url, content=body, cast_to=httpx2.Response, stream=True, options=options)
    except openai.APIStatusError as error:
        raise refused(error.status_code, error.response.headers, error.body) from None
    except (openai.APIConnectionError, *NETWORK_ERRORS) as error:
        connected = not any(isinstance(cause, _NEVER_CONNECTED) for cause in (error, error.__cause__))
        raise unreachable(error, connected=connected) from None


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
    endpoint: Endpoint, path: str, body: bytes, reader: ReplyReader, *, idle_timeout: float, accept_unterminated: bool
) -> AsyncGenerator[Chunk, None]:
    """One attempt's chunks."""
    response = await post(endpoint, path, body)
    labelled = "event-stream" in response.headers.get("content-type", "")
    async with aclosing(response), aclosing(read_events(response.aiter_bytes(), labelled)) as reads:
        yield Chunk()
        try:
            async for events in reads:
                if chunk := reader.read(events):
                    yield chunk
                if reader.complete:
                    break
        except NETWORK_ERRORS:
            raise disconnected() from None
        if not reader.complete and not accept_unterminated:
            mend = "If this server never marks the end of a reply, pass accept_unterminated=True."
            raise RequestFailed("sent a truncated reply", mend, retryable=True)
        # The reply is whole, so a server that now hangs or hangs up costs at most its usage.
        rest: list[Chunk | None] = []
        with suppress(*NETWORK_ERRORS):
            async with asyncio.timeout(_DRAIN_SECONDS if reader.ended else idle_timeout / 2) as deadline:
                # Only a response that was read to its end leaves a connection that can be reused.
                async for events in reads:
                    if not reader.ended:
                        rest.append(reader.read(events))
                        if reader.ended:
                            deadline.reschedule(asyncio.get_running_loop().time() + _DRAIN_SECONDS)
        for chunk in filter(None, rest if reader.ended else [*rest, reader.end()]):
            yield chunk
