"""An embedding model behind any OpenAI-compatible endpoint."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from greenroom.components.models.openai.providers import OPENAI
from greenroom.components.models.request_json import check_options, dump
from greenroom.components.models.transport.endpoint import ApiKey, Endpoint, show_urls
from greenroom.components.models.transport.failures import CHECK_URL, RequestFailed, reported
from greenroom.components.models.transport.route import Route, check_settings
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.errors import DefinitionError, InvalidInput
from greenroom.schema.messages import Message


class _Row(BaseModel, defer_build=True):
    """One vector in an embeddings reply."""

    embedding: list[FiniteFloat]
    index: int = 0  # Some servers leave a zero out.


class _Usage(BaseModel, defer_build=True):
    """The token count of an embeddings reply."""

    prompt_tokens: int | None = None


class _Reply(BaseModel, defer_build=True):
    """The body of an embeddings reply."""

    data: list[_Row] = []
    usage: _Usage | None = None
    error: Any = None


class OpenAIEmbedder:
    """An embedder behind any OpenAI-compatible endpoint.

    The arguments that it shares with OpenAIChat mean the same.

    Args:
        options: Other fields of the request body, such as `dimensions`.
        batch_size: The most texts in one request.
        timeout: Seconds to wait for one request.
    """

    idempotent = True
    max_tokens: int | None = None

    def __init__(
        self,
        model: str,
        *,
        base_url: str | Sequence[str] | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        batch_size: int = 32,
        rate_limit: RateLimit | None = None,
        max_retries: int = 3,
        timeout: float = 120.0,
    ) -> None:
        if batch_size < 1 or not timeout > 0:
            raise DefinitionError("batch_size must be 1 or more, and timeout more than 0.")
        check_options(dict(options or {}), {"input": "Pass the texts to invoke."})
        self.name = model
        self.endpoints: Sequence[Endpoint] = OPENAI.endpoints(base_url, api_key, headers)
        self.rate_limit, self.max_retries, self.idle_timeout = rate_limit, max_retries, timeout
        check_settings(self)
        fields = {"model": model, "encoding_format": "float", **(options or {})}
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._batch_size = batch_size

    def __repr__(self) -> str:
        return f"OpenAIEmbedder({self.name!r}, base_url={show_urls(self.endpoints)})"

    async def invoke(self, input: Sequence[str]) -> list[list[float]]:
        if isinstance(input, str) or not all(isinstance(text, str) and text.strip() for text in input):
            raise InvalidInput("An embedder takes a list of texts, none of them blank.")
        vectors: list[list[float]] = []
        for start in range(0, len(input), self._batch_size):
            vectors += await self._embed(list(input[start : start + self._batch_size]))
        return vectors

    async def _embed(self, texts: list[str]) -> list[list[float]]:
        route = Route(self, [Message.user(*texts)])
        body, attempts = dump(self._fields | {"input": texts}), 0
        while True:
            attempts += 1
            endpoint = await route.endpoint.with_fresh_key()
            try:
                async with route.permit() as spending:
                    reply = _read(await self._request(endpoint, body))
                    route.answered()
                    spending.tokens = (reply.usage and reply.usage.prompt_tokens) or None
                return _vectors(reply, len(texts))
            except RequestFailed as caught:
                failure = caught
            # Raised out here, the error has no context that could quote the key.
            if (delay := route.delay_after(failure)) is None:
                raise failure.for_user(self.name, endpoint, attempts)
            await asyncio.sleep(delay)

    async def _request(self, endpoint: Endpoint, body: bytes) -> bytes:
        from greenroom.components.models.openai.client import post
        from greenroom.components.models.transport.connections import NETWORK_ERRORS

        seconds = self.idle_timeout
        try:
            async with asyncio.timeout(seconds), aclosing(await post(endpoint, "embeddings", body)) as response:
                return await response.aread()
        except TimeoutError:
            mend = "Raise timeout, or lower batch_size."
            raise RequestFailed(f"did not answer in {seconds:g} s", mend, retryable=True) from None
        except NETWORK_ERRORS:
            raise RequestFailed("lost the connection", retryable=True) from None


def _read(content: bytes) -> _Reply:
    try:
        reply = _Reply.model_validate_json(content)
    except ValidationError:
        raise RequestFailed("answered with something other than embeddings", CHECK_URL, unavailable=True) from None
    if reply.error:
        raise reported(reply.error)
    return reply


def _vectors(reply: _Reply, count: int) -> list[list[float]]:
    rows = sorted(reply.data, key=lambda row: row.index)
    if len(rows) != count or len({len(row.embedding) for row in rows}) != 1 or not rows[0].embedding:
        mend = "Check that it is an embedding model, or lower batch_size."
        raise RequestFailed(f"did not give {count} vectors of one length for {count} texts", mend)
    return [row.embedding for row in rows]
