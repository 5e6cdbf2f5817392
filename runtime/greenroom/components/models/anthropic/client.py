"""Sending a request through Anthropic's SDK. Importing this module is slow."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import anthropic
import httpx2
from pydantic_core import from_json

from greenroom.components.models.anthropic.service import environment_headers
from greenroom.components.models.anthropic.stream import MessageReader
from greenroom.components.models.transport.connections import LONGEST_EVENT, NETWORK_ERRORS, http_client, loop_client
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.failures import (
    CHECK_URL,
    RequestFailed,
    disconnected,
    malformed,
    refused,
    reported,
    too_large,
    unreachable,
)
from greenroom.core.functions import call_anywhere
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Chunk

Events = anthropic.AsyncStream[object]

_DRAIN_SECONDS = 0.1
# An error event has a type in place of a status.
_STATUSES = {"authentication_error": 401, "billing_error": 402, "permission_error": 403, "not_found_error": 404}


class _BoundedBody(httpx2.AsyncByteStream):
    """A response's body, which fails if too much arrives while the reply does not grow.

    The SDK holds an event until it ends, and the reader holds a hosted call until it is whole.
    """

    def __init__(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        self._stream, self.held = response.stream, 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for received in self._stream:
            self.held += len(received)
            if self.held > LONGEST_EVENT:
                raise too_large()
            yield received

    async def aclose(self) -> None:
        await self._stream.aclose()


async def stream_reply(events: Events) -> AsyncGenerator[Chunk, None]:
    """The chunks of an accepted request."""
    reader = MessageReader()
    events.response.stream = body = _BoundedBody(events.response)
    async with events:
        if events.response.headers.get("content-type", "").startswith("text/html"):
            raise RequestFailed("answered with something other than a reply", CHECK_URL, unavailable=True)
        yield Chunk()
        try:
            async for event in events:
                if chunk := reader.read(event):
                    if chunk.parts:
                        body.held = 0
                    yield chunk
                    if chunk.finish_reason:
                        break
        except anthropic.APIStatusError as error:
            raise _reported(error.body) from None
        except (anthropic.APIConnectionError, *NETWORK_ERRORS):
            raise disconnected() from None
        except ValueError:
            raise malformed() from None
        # Only a response that was read to its end leaves a connection that can be reused.
        with suppress(anthropic.APIError, RequestFailed, ValueError, *NETWORK_ERRORS):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await anext(events, None)


def _reported(event: object) -> RequestFailed:
    error = event.get("error") if isinstance(event, dict) else event
    return reported(error | {"status": _STATUSES.get(str(error.get("type")))} if isinstance(error, dict) else error)


async def post(endpoint: Endpoint, body: bytes) -> Events:
    """Return once the headers of a successful response arrive."""
    if endpoint.host == "api.anthropic.com" and not endpoint.api_key and "authorization" not in endpoint.headers:
        raise RequestFailed("needs a key", "Set ANTHROPIC_API_KEY, or pass api_key.", unavailable=True)
    client = _shared_client(endpoint.url, endpoint.api_key, await http_client())
    # The SDK would add ANTHROPIC_CUSTOM_HEADERS whatever the server. The endpoint has them if they belong to it.
    headers: dict[str, Any] = dict.fromkeys([*environment_headers(), "authorization"], anthropic.omit)
    headers |= endpoint.headers | (client.auth_headers if endpoint.api_key else {})
    return await _send(client, headers, content=body)


@lru_cache(maxsize=1024)
def _shared_client(url: str, api_key: str, http: httpx2.AsyncClient) -> anthropic.AsyncAnthropic:
    return anthropic.AsyncAnthropic(
        # Given no key, the SDK would look for credentials itself, and send them to any server.
        api_key=api_key or "unused",
        base_url=url.rstrip("/").removesuffix("/v1"),
        http_client=http,
        timeout=None,
        open_telemetry=False,
    )


async def post_with(factory: Callable[[], Any], headers: dict[str, str], body: bytes) -> Events:
    """As `post`, through the user's own client."""

    async def make() -> Any:
        made = await call_anywhere(factory)
        if not (hasattr(made, "messages") and hasattr(made, "__aenter__")):
            raise DefinitionError(
                f"client must return an async client, such as AsyncAnthropicBedrock(), not {type(made).__name__}."
            )
        return made

    client = await loop_client((anthropic.AsyncAnthropic, factory), make, lambda made: made.close())
    try:
        # The clouds' clients move fields of the body into the URL, so they need it parsed.
        return await _send(client, headers, body=from_json(body))
    except RequestFailed as failure:
        detail = Endpoint(api_key=getattr(client, "api_key", None) or "").redact(failure.detail)
        if failure.status in (401, 403):
            raise RequestFailed(failure.what, "Check the client's credentials.", detail, unavailable=True) from None
        raise replace(failure, detail=detail, mend=failure.mend.replace("<url>", "the client's URL")) from None


async def _send(client: anthropic.AsyncAnthropic, headers: dict[str, Any], **payload: Any) -> Events:
    options: anthropic.RequestOptions = {"headers": headers, "max_retries": 0}
    try:
        return await client.post(
            "/v1/messages", cast_to=object, stream=True, stream_cls=Events, options=options, **payload
        )
    except anthropic.APIStatusError as error:
        raise refused(error.status_code, error.response.headers, error.body) from None
    except anthropic.APIConnectionError as error:
        raise unreachable(error) from None
