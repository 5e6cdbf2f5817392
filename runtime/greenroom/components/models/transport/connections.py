"""Sending a request through the openai package's aiohttp client. Importing this module is slow.

`AsyncOpenAI.post` would double the cost of a request, rebuilding its options, URL and headers each time,
and would add this process's OPENAI_* headers whatever the server. So requests go to its HTTP client.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator
from functools import lru_cache
from typing import Any

import aiohttp
import httpx2
import openai

from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.failures import CHECK_SERVER, CHECK_URL, RequestFailed

# The transport translates most of aiohttp's errors, not all.
NETWORK_ERRORS = (httpx2.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)

_HEADERS = {
    "content-type": "application/json",
    "accept": "application/json",
    "accept-encoding": "identity",
    "user-agent": f"AsyncOpenAI/Python {openai.__version__}",
}
_EXTENSIONS = {"timeout": {"connect": 20.0}}
_KEEPALIVE_SECONDS = 4.0

# A loop, and whether the server is on this machine.
_Key = tuple[asyncio.AbstractEventLoop, bool]
_clients: dict[_Key, tuple[httpx2.AsyncClient, AsyncGenerator[httpx2.AsyncClient, None]]] = {}


class _ModelURL(httpx2.URL):
    """A model's URL, whose query may hold a key."""


def _hide_query(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(str(arg).partition("?")[0] if isinstance(arg, _ModelURL) else arg for arg in record.args)
    return True


# httpx2 logs the URL of each request.
logging.getLogger("httpx2").addFilter(_hide_query)


async def post(endpoint: Endpoint, path: str, body: bytes) -> httpx2.Response:
    """Return once the headers arrive. The caller closes the response."""
    url = _url(endpoint.url, path)
    request = httpx2.Request("POST", url, headers=_headers(endpoint), content=body, extensions=_EXTENSIONS)
    request.url = url  # Request made a plain copy.
    key = (asyncio.get_running_loop(), url.scheme == "http" and url.host in ("127.0.0.1", "localhost", "::1"))
    if key not in _clients:
        keeper = _keep_client(key)
        _clients[key] = (await anext(keeper), keeper)
    try:
        return await _clients[key][0].send(request, stream=True)
    except NETWORK_ERRORS as error:
        detail = str(error) or type(error).__name__
        failure = RequestFailed("cannot be reached", CHECK_SERVER, detail, retryable=True, unavailable=True)
        failure.connected = not isinstance(error.__cause__ or error, _NEVER_CONNECTED)
        raise failure from None


async def _keep_client(key: _Key) -> AsyncGenerator[httpx2.AsyncClient, None]:
    """A loop closes its suspended async generators when it shuts down, and so closes this client."""
    _, local = key
    try:
        # A proxy cannot reach this machine's loopback, and a redirect would carry custom headers elsewhere.
        client = openai.DefaultAioHttpClient(trust_env=not local, follow_redirects=False)
    except (ValueError, OSError, ImportError, httpx2.InvalidURL) as error:
        mend = "Check the *_PROXY and SSL_CERT_* variables."
        raise RequestFailed("cannot be called", mend, str(error), unavailable=True) from None
    for transport in filter(None, [client._transport, *client._mounts.values()]):
        _open_session(transport)
    try:
        yield client
    finally:
        del _clients[key]
        await client.aclose()


def _open_session(transport: Any) -> None:
    """The transport's own session would keep a cookie set for one tenant's key, and send it with another's."""
    connector = aiohttp.TCPConnector(ssl=transport.ssl_context, limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
    transport.client = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


@lru_cache(maxsize=256)
def _url(base_url: str, path: str) -> _ModelURL:
    base, mark, query = base_url.partition("?")
    try:
        return _ModelURL(base.rstrip("/") + path + mark + query)
    except (httpx2.InvalidURL, ValueError):
        raise RequestFailed("has no valid URL", CHECK_URL, unavailable=True) from None


def _headers(endpoint: Endpoint) -> dict[str, str]:
    headers = _HEADERS | endpoint.headers
    if endpoint.api_key:
        headers["authorization"] = f"Bearer {endpoint.api_key}"
    elif endpoint.host == "api.openai.com" and "authorization" not in headers:
        raise RequestFailed("needs a key", "Set OPENAI_API_KEY, or pass api_key.", unavailable=True)
    return headers
