"""Playing a script over HTTP, in whichever of the four APIs a request speaks."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from aiohttp import web

from greenroom.schema.messages import Block, estimate_tokens
from greenroom.testing import anthropic_api, gemini_api, openai_api
from greenroom.testing.api_rules import check_pairing, check_tool_names
from greenroom.testing.embeddings import answer_embeddings
from greenroom.testing.openai_rules import check_chat, check_responses, rules_of
from greenroom.testing.replies import Drop, HttpError, KeepAlive, Raw, Truncate, Wait
from greenroom.testing.requests import ReceivedRequest
from greenroom.testing.script import Performance, Script, turn_of


class _Writer(Protocol):
    """A writer of one reply's events."""

    def write(self, index: int, block: Block) -> bytes: ...

    def end(self) -> bytes: ...

    def error(self, error: HttpError) -> bytes: ...


@dataclass(frozen=True)
class _Api:
    """One API. `read` makes its kind of request from the body, the headers and the names in the path."""

    path: str
    read: Callable[..., ReceivedRequest]
    check: Callable[[Any], None]
    writer: Callable[[Any, Performance], _Writer]
    error_body: Callable[[HttpError], dict[str, Any]]
    too_long: str


def _apis(provider: str | None) -> list[_Api]:
    rules = rules_of(provider)
    too_long = "This model's maximum context length is {window} tokens, and the request has {tokens}."
    return [
        _Api(
            "/v1/chat/completions",
            ReceivedRequest,
            lambda request: check_chat(request.body, rules),
            lambda request, performance: openai_api.ChatReply(request.body, performance),
            openai_api.error_body,
            too_long,
        ),
        _Api(
            "/v1/responses",
            openai_api.ResponsesRequest,
            lambda request: check_responses(request.body, rules),
            lambda _, performance: openai_api.ResponsesReply(performance),
            openai_api.error_body,
            too_long,
        ),
        # These two SDKs add a version, and for a cloud more, to the URL that they are given.
        _Api(
            "/{_:.*}v1/messages",
            anthropic_api.AnthropicRequest,
            anthropic_api.check_request,
            lambda request, performance: anthropic_api.AnthropicReply(request.body, performance),
            anthropic_api.error_body,
            "prompt is too long: {tokens} tokens > {window} maximum",
        ),
        _Api(
            "/{_:.*}models/{model}:streamGenerateContent",
            gemini_api.GeminiRequest,
            gemini_api.check_request,
            gemini_api.GeminiReply,
            gemini_api.error_body,
            "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window}).",
        ),
    ]


class ChatEndpoint:
    """The web application behind a ScriptedServer, and what it has seen."""

    def __init__(self, script: Script, api_key: str | None, provider: str | None, window: int | None) -> None:
        self._script, self._api_key, self._apis, self._window = script, api_key, _apis(provider), window
        self._tries: Counter[str] = Counter()
        self.requests: list[ReceivedRequest] = []
        self.turns_played: set[int] = set()
        self.open_streams = 0

    def runner(self) -> web.AppRunner:
        app = web.Application(client_max_size=1 << 30)
        for api in self._apis:
            app.router.add_post(api.path, partial(self._handle, api))
        app.router.add_post("/v1/embeddings", partial(answer_embeddings, self._api_key))
        return web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)

    async def _handle(self, api: _Api, request: web.Request) -> web.StreamResponse:
        try:
            headers = {name.lower(): value for name, value in request.headers.items()}
            names = {name: value for name, value in request.match_info.items() if name != "_"}
            received = api.read(await request.json(), headers, **names)
            self.requests.append(received)
            if refusal := self._refuse(api, received):
                return _refusal(api, refusal)
            performance = await self._choose(received)
            writer = api.writer(received, performance)
        except Exception as error:
            return _refusal(api, _as_http_error(error))
        if performance.steps and isinstance(first := performance.steps[0][1], HttpError | Exception):
            return _refusal(api, _as_http_error(first))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self.open_streams += 1
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                await _play(performance, writer, request, response)
        finally:
            self.open_streams -= 1
        return response

    def _refuse(self, api: _Api, request: ReceivedRequest) -> HttpError | None:
        """A broken rule raises."""
        keys = [request.headers.get(name) for name in ("x-api-key", "x-goog-api-key")]
        if (
            self._api_key
            and self._api_key not in keys
            and request.headers.get("authorization") != f"Bearer {self._api_key}"
        ):
            return HttpError(401, "Incorrect API key provided.")
        check_tool_names(request.tool_names)
        api.check(request)
        check_pairing(request.messages)
        if self._window and (tokens := estimate_tokens(request.messages)) > self._window:
            return HttpError(400, api.too_long.format(tokens=tokens, window=self._window))
        return None

    async def _choose(self, request: ReceivedRequest) -> Performance:
        attempts = await self._script.attempts(request.messages)
        self.turns_played.add(turn_of(request.messages))
        if len(attempts) == 1:
            return attempts[0]
        # A retry repeats its history, and other conversations count their own attempts.
        history = json.dumps(request.history)
        self._tries[history] += 1
        return attempts[min(self._tries[history], len(attempts)) - 1]


async def _play(performance: Performance, writer: _Writer, request: web.Request, response: web.StreamResponse) -> None:
    step = None
    for index, step in performance.steps:
        match step:
            case Wait():
                await step.elapse()
            case Raw():
                await response.write(step.data)
            case KeepAlive():
                while True:
                    await response.write(b": keep-alive\n\n")
                    await asyncio.sleep(step.every)
            case Drop():
                # A client discards what it has not yet read when the connection breaks.
                await asyncio.sleep(0.05)
                if request.transport:
                    request.transport.close()
                return
            case Truncate():
                return
            case HttpError() | Exception():
                await response.write(writer.error(_as_http_error(step)))
                return
            case _:
                await response.write(writer.write(index, step))
    if not isinstance(step, Raw):
        await response.write_eof(writer.end())


def _as_http_error(error: HttpError | Exception) -> HttpError:
    # Clients do not retry a 400, so a mistake in the script shows at once.
    return error if isinstance(error, HttpError) else HttpError(400, f"{type(error).__name__}: {error}")


def _refusal(api: _Api, error: HttpError) -> web.Response:
    headers = {} if error.retry_after is None else {"retry-after": str(error.retry_after)}
    return web.json_response(api.error_body(error), status=error.status, headers=headers)
