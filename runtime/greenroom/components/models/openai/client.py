"""Sending a request through AsyncOpenAI. Importing this module is slow."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from threading import Lock
from typing import Any, Protocol
from urllib.parse import parse_qsl

import httpx2
import openai
from cachetools import LRUCache, cached

from greenroom.components.models.openai.providers import environment_headers
from greenroom.components.models.transport.connections import NETWORK_ERRORS, NEVER_CONNECTED, http_client
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.events import read_events
from greenroom.components.models.transport.failures import CHECK_URL, RequestFailed, disconnected, refused, unreachable
from greenroom.schema.chunks import Chunk

_DRAIN_SECONDS = 0.1


@cached(
    LRUCache(1024), lambda endpoint, http: (http, endpoint.url, endpoint.api_key, *endpoint.headers.items()), Lock()
)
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


async def post(endpoint: Endpoint, path: str, body: bytes) -> httpx2.Response:
    """Return once the headers of a successful response arrive. The caller closes it."""
    client, options = _client(endpoint, await http_client())
    try:
        # The SDK is slow to join a relative path.
        url = f"{client.base_url}{path}"
        return await client.post(url, content=body, cast_to=httpx2.Response, stream=True, options=options)
    except openai.APIStatusError as error:
        raise refused(error.status_code, error.response.headers, error.body) from None
    except (openai.APIConnectionError, *NETWORK_ERRORS) as error:
        connected = not any(isinstance(cause, NEVER_CONNECTED) for cause in (error, error.__cause__))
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
