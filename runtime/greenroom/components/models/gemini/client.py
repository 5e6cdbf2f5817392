"""Sending a request through the google-genai package. Importing this module is slow."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import httpx2
from google import genai
from google.auth.exceptions import GoogleAuthError, TransportError
from google.genai import errors, types

from greenroom.components.models.gemini.reply import ReplyReader
from greenroom.components.models.transport.connections import NETWORK_ERRORS, EventStream, http_client, loop_client
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.failures import (
    CHECK_URL,
    MISSHAPEN,
    RequestFailed,
    disconnected,
    malformed,
    refused,
    unreachable,
)
from greenroom.core.functions import call_anywhere
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Chunk

_Factory = Callable[[], object]


async def stream_reply(
    endpoint: Endpoint, factory: _Factory | None, model: str, body: dict[str, Any]
) -> AsyncGenerator[Chunk, None]:
    """One attempt's chunks."""
    reader, started = ReplyReader(), False
    try:
        client = await _client_from(factory) if factory else _shared_client(await http_client())
    except GoogleAuthError as error:
        raise _no_credentials(error) from None
    config: types.GenerateContentConfigDict = {
        "automatic_function_calling": {"disable": True},
        "http_options": _http_options(endpoint, body),
    }
    try:
        # The body replaces these contents.
        responses = await client.aio.models.generate_content_stream(model=model, contents="-", config=config)
        try:
            async for response in responses:
                started = True
                yield reader.read(response)
        finally:
            await _hang_up(responses)
    except errors.APIError as error:
        failure = _refusal(error)
        if factory and failure.status in (400, 401, 403) and "<key>" in failure.mend:
            failure = RequestFailed(failure.what, "Check the client's credentials.", failure.detail, unavailable=True)
        raise failure from None
    except (*NETWORK_ERRORS, TransportError) as error:
        raise (disconnected() if started else unreachable(error)) from None
    except GoogleAuthError as error:
        raise _no_credentials(error) from None
    except MISSHAPEN:
        raise malformed() from None
    yield reader.end()


async def _hang_up(responses: AsyncIterator[object]) -> None:
    """Closing the SDK's stream leaves its connection open, and the model at work. Cancelling a read closes both."""
    with suppress(Exception):
        async with asyncio.timeout(0):
            async for _ in responses:
                pass


def _http_options(endpoint: Endpoint, body: dict[str, Any]) -> types.HttpOptionsDict:
    """The body goes as it is written: the SDK's types would refuse fields that are newer than they are."""
    if endpoint.host == "generativelanguage.googleapis.com" and not (endpoint.api_key or endpoint.headers):
        raise RequestFailed("needs a key", "Set GEMINI_API_KEY, or pass api_key.", unavailable=True)
    key = {"x-goog-api-key": endpoint.api_key} if endpoint.api_key else {}
    return {
        "base_url": endpoint.url or None,
        "headers": {"accept-encoding": "identity"} | endpoint.headers | key,
        "extra_body": body,
        "retry_options": {"attempts": 1},
    }


class _Events(httpx2.AsyncByteStream):
    """A response's events, framed again. The SDK would fail on a proxy's keep-alive, and read an endless event."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        stream = EventStream(self._response)
        while events := await stream.read():
            yield b"".join(b"data: %s\n\n" % b" ".join(event.splitlines()) for event in events)

    async def aclose(self) -> None:
        await self._response.aclose()


class _Transport(httpx2.AsyncBaseTransport):
    """The connections that all models share, with each reply passed through _Events."""

    def __init__(self, http: httpx2.AsyncClient) -> None:
        self._http = http

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._http.send(request, stream=True)
        return httpx2.Response(200, stream=_Events(response)) if response.status_code == 200 else response


@lru_cache(maxsize=8)
def _shared_client(http: httpx2.AsyncClient) -> genai.Client:
    """Each request names its own URL and key. The placeholder keeps the SDK from reading a key in the environment."""
    reframing = httpx2.AsyncClient(transport=_Transport(http), cookies=http.cookies.jar, trust_env=False)
    options = types.HttpOptions(api_version="v1beta", httpx_async_client=reframing)
    return genai.Client(vertexai=False, api_key="unused", http_options=options)


async def _client_from(factory: _Factory) -> genai.Client:
    """One client for each event loop, so that its connections and access token are reused."""

    async def make() -> genai.Client:
        client = await call_anywhere(factory)
        if not isinstance(client, genai.Client):
            raise DefinitionError(f"client must return a google.genai.Client, not {type(client).__name__}.")
        return client

    return await loop_client((genai.Client, factory), make, lambda client: client.aio.aclose())


def _no_credentials(error: GoogleAuthError) -> RequestFailed:
    fix = "Check the client's credentials, or run: gcloud auth application-default login"
    return RequestFailed("has no valid Google Cloud credentials", fix, str(error), unavailable=True)


def _refusal(error: errors.APIError) -> RequestFailed:
    """Google says how long to wait, and which quota ran out, in the error's details."""
    status = error.code if isinstance(error.code, int) else 500
    failure = refused(status, getattr(error.response, "headers", {}), error.details)
    # Google quotes a suspended key, and only the client knows one that the user gave to it.
    failure.detail = re.sub(r"api_key:[\w.-]+", "api_key:***", failure.detail)
    quotas: list[dict[str, str]] = []
    with suppress(*MISSHAPEN):
        for detail in error.details["error"]["details"]:
            quotas += [violation for violation in detail.get("violations", ()) if violation.get("quotaId")]
            if "retryDelay" in detail:
                failure.retry_after = max(0, float(detail["retryDelay"].removesuffix("s")))
    if any("PerDay" in quota["quotaId"] for quota in quotas):
        # It comes with a wait of a few seconds, which would not help.
        failure.retryable, failure.unavailable, failure.retry_after = False, True, None
        failure.mend = "The daily quota is used up. Wait until it resets, or raise the project's quota."
    elif error.status == "FAILED_PRECONDITION":
        failure.mend, failure.unavailable = "Check that the project has billing, and may use Gemini from here.", True
    elif failure.mend == CHECK_URL:
        failure.mend = "Check <url>, which leaves out the API's version."
    return failure
