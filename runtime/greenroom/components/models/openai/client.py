"""Sending a request through AsyncOpenAI. Importing this module is slow."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from threading import Lock
from typing import Any, Protocol
from urllib.parse import parse_qsl

import httpx2
import openai
from cachetools import LRUCache, cached

from greenroom.components.models.transport.connections import NETWORK_ERRORS, NEVER_CONNECTED, EventStream, http_client
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.failures import CHECK_URL, RequestFailed, disconnected, refused, unreachable
from greenroom.schema.messages import Chunk

_DRAIN_SECONDS = 0.1
_ACCEPTED = Chunk()


class _Client(openai.AsyncOpenAI):
    """A client that sends only its endpoint's headers.

    The SDK would add this process's OPENAI_* headers whatever the server, and statistics that cost time on every call.
    """

    endpoint_headers: dict[str, Any]

    @property
    def default_headers(self) -> dict[str, Any]:
        return self.endpoint_headers


@cached(
    LRUCache(1024), lambda endpoint, http: (http, endpoint.url, endpoint.api_key, *endpoint.headers.items()), Lock()
)
def _client(endpoint: Endpoint, http: httpx2.AsyncClient) -> tuple[_Client, str, openai.RequestOptions]:
    if endpoint.host == "api.openai.com" and not endpoint.api_key and "authorization" not in endpoint.headers:
        raise RequestFailed("needs a key", "Set OPENAI_API_KEY, or pass api_key.", unavailable=True)
    base, _, query = endpoint.url.partition("?")
    try:
        client = _Client(
            api_key=endpoint.api_key or "unused",
            base_url=base.rstrip("/") + "/",
            default_query=dict(parse_qsl(query, keep_blank_values=True)),
            http_client=http,
        )
    except (httpx2.InvalidURL, ValueError):
        raise RequestFailed("has no valid URL", CHECK_URL, unavailable=True) from None
    usual = {"accept": "application/json", "content-type": "application/json", "accept-encoding": "identity"}
    client.endpoint_headers = usual | {"user-agent": client.user_agent} | endpoint.headers
    headers: dict[str, Any] = dict.fromkeys(["x-stainless-retry-count", "x-stainless-read-timeout"], openai.omit)
    if endpoint.api_key:
        client.endpoint_headers.pop("authorization", None)
    else:
        headers["authorization"] = endpoint.headers.get("authorization", openai.omit)
    # On each call the SDK would copy the defaults of these, and draw a random key that it does not send.
    options: openai.RequestOptions = {"params": {}, "max_retries": 0, "timeout": None, "idempotency_key": ""}
    options["headers"], options["security"] = headers, {"bearer_auth": True}
    return client, str(client.base_url), options


async def post(endpoint: Endpoint, path: str, body: bytes) -> httpx2.Response:
    """Return once the headers of a successful response arrive. The caller closes it."""
    client, base, options = _client(endpoint, await http_client())
    try:
        # The SDK is slow to join a relative path.
        return await client.post(base + path, content=body, cast_to=httpx2.Response, stream=True, options=options)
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
    async with aclosing(response):
        stream = EventStream(response)
        yield _ACCEPTED
        try:
            while not reader.complete and (events := await stream.read()):
                if chunk := reader.read(events):
                    yield chunk
        except NETWORK_ERRORS:
            raise disconnected() from None
        if not reader.complete and not accept_unterminated:
            mend = "If this server never marks the end of a reply, pass accept_unterminated=True."
            raise RequestFailed("sent a truncated reply", mend, retryable=True)
        if reader.ended and stream.body.is_used_up:
            return
        # The reply is whole, so a server that now hangs or hangs up costs at most its usage.
        rest: list[Chunk | None] = []
        with suppress(*NETWORK_ERRORS):
            async with asyncio.timeout(_DRAIN_SECONDS if reader.ended else idle_timeout / 2) as deadline:
                # Only a response that was read to its end leaves a connection that can be reused.
                while events := await stream.read():
                    if not reader.ended:
                        rest.append(reader.read(events))
                        if reader.ended:
                            deadline.reschedule(asyncio.get_running_loop().time() + _DRAIN_SECONDS)
        for chunk in filter(None, rest if reader.ended else [*rest, reader.end()]):
            yield chunk
