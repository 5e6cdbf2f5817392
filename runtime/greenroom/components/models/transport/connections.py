"""The HTTP connections that the vendors' SDKs share on each event loop. Importing this module is slow."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from functools import lru_cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2

from greenroom.components.models.transport.failures import RequestFailed

NETWORK_ERRORS = (httpx2.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_KEEPALIVE_SECONDS = 4.0
_CONNECT_SECONDS = 20.0
_LONGEST_ERROR = 1 << 20

_clients: dict[asyncio.AbstractEventLoop, tuple[httpx2.AsyncClient, AsyncGenerator[httpx2.AsyncClient, None]]] = {}


async def http_client() -> httpx2.AsyncClient:
    """This loop's client. It keeps no cookies, and follows no redirect, which would carry headers elsewhere."""
    if (loop := asyncio.get_running_loop()) not in _clients:
        keeper = _keep_client(loop)
        _clients[loop] = (await anext(keeper), keeper)
    return _clients[loop][0]


async def _keep_client(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[httpx2.AsyncClient, None]:
    """A loop closes its suspended async generators when it shuts down, and so closes this client."""
    try:
        pool = _Pool()
    except OSError as error:
        mend = "Check the SSL_CERT_* variables."
        raise RequestFailed("cannot be called", mend, str(error), unavailable=True) from None
    no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    client = httpx2.AsyncClient(transport=pool, cookies=no_cookies, follow_redirects=False, trust_env=False)
    client.headers.clear()
    try:
        yield client
    finally:
        del _clients[loop]
        await pool.aclose()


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
    """A pool of aiohttp connections, as a transport for httpx2.

    The SDKs' own aiohttp transports would keep a cookie set for one tenant's key, and send it with another's.
    """

    def __init__(self) -> None:
        connector = aiohttp.TCPConnector(ssl=httpx2.create_ssl_context(), limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
        self._session = aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=timeout, auto_decompress=False
        )
        self._proxy_for = lru_cache(maxsize=256)(_proxy_for)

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
