"""Sending a request through the openai package's aiohttp client. Importing this module is slow.

`AsyncOpenAI.post` would double the cost of a request, rebuilding its options, URL and headers each time,
and would add this process's OPENAI_* headers whatever the server. So requests go to its HTTP client.
"""

import asyncio
from collections.abc import AsyncGenerator
from functools import lru_cache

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
# To aiohttp 0 is no limit, while None is 100.
_LIMITS = httpx2.Limits(max_connections=0, keepalive_expiry=4.0)

_Key = tuple[asyncio.AbstractEventLoop, str]
_clients: dict[_Key, tuple[httpx2.AsyncClient, AsyncGenerator[httpx2.AsyncClient, None]]] = {}


async def post(endpoint: Endpoint, path: str, body: bytes) -> httpx2.Response:
    """Return once the headers arrive. The caller closes the response."""
    url = _url(endpoint.url, path)
    request = httpx2.Request("POST", url, headers=_headers(endpoint), content=body, extensions=_EXTENSIONS)
    key = (asyncio.get_running_loop(), endpoint.url)
    if key not in _clients:
        keeper = _keep_client(key, local=url.scheme == "http" and url.host in ("127.0.0.1", "localhost", "::1"))
        _clients[key] = (await anext(keeper), keeper)
    try:
        return await _clients[key][0].send(request, stream=True)
    except NETWORK_ERRORS as error:
        detail = str(error) or type(error).__name__
        failure = RequestFailed("cannot be reached", CHECK_SERVER, detail, retryable=True, unavailable=True)
        failure.connected = not isinstance(error.__cause__ or error, _NEVER_CONNECTED)
        raise failure from None


async def _keep_client(key: _Key, local: bool) -> AsyncGenerator[httpx2.AsyncClient, None]:
    """A loop closes its suspended async generators when it shuts down, and so closes this client."""
    try:
        # A proxy cannot reach this machine's loopback, and a redirect would carry custom headers elsewhere.
        client = openai.DefaultAioHttpClient(limits=_LIMITS, trust_env=not local, follow_redirects=False)
    except (ValueError, OSError, ImportError) as error:
        mend = "Check the *_PROXY and SSL_CERT_* variables."
        raise RequestFailed("cannot be called", mend, str(error), unavailable=True) from None
    try:
        yield client
    finally:
        del _clients[key]
        await client.aclose()


@lru_cache(maxsize=256)
def _url(base_url: str, path: str) -> httpx2.URL:
    base, mark, query = base_url.partition("?")
    try:
        url = httpx2.URL(base.rstrip("/") + path + mark + query)
    except (httpx2.InvalidURL, ValueError):
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise RequestFailed("has no valid http:// or https:// URL", CHECK_URL, unavailable=True)
    return url


def _headers(endpoint: Endpoint) -> dict[str, str]:
    headers = _HEADERS | endpoint.headers
    if endpoint.api_key:
        headers["authorization"] = f"Bearer {endpoint.api_key}"
    elif endpoint.host == "api.openai.com" and "authorization" not in headers:
        raise RequestFailed("needs a key", "Set OPENAI_API_KEY, or pass api_key.", unavailable=True)
    text = "".join([*headers, *headers.values()])
    if not (text.isascii() and text.isprintable()):
        mend = "Check api_key or OPENAI_API_KEY, and headers, for stray characters."
        raise RequestFailed("has a key or header that HTTP cannot carry", mend, unavailable=True)
    return headers
