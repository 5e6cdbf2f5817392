"""Playing a script as Chat Completions responses."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

from greenroom.schema.messages import Block, Reasoning, Text, ToolCall
from greenroom.testing.anthropic_api import AnthropicRequest, anthropic_error, as_anthropic_events, check_anthropic
from greenroom.testing.api_rules import check_pairing, check_tool_names
from greenroom.testing.embeddings import answer_embeddings
from greenroom.testing.gemini_api import GeminiRequest, as_gemini_events, check_gemini, gemini_error
from greenroom.testing.replies import Drop, HttpError, KeepAlive, Raw, Truncate, Wait
from greenroom.testing.requests import ReceivedRequest
from greenroom.testing.script import Performance, Script, turn_of


class ChatEndpoint:
    def __init__(self, script: Script, api_key: str | None) -> None:
        self._script = script
        self._api_key = api_key
        self._tries: Counter[str] = Counter()
        self.requests: list[ReceivedRequest] = []
        self.turns_played: set[int] = set()
        self.open_streams = 0

    def runner(self) -> web.AppRunner:
        app = web.Application(client_max_size=1 << 30)
        app.router.add_post("/v1/chat/completions", self._handle)
        app.router.add_post("/v1/responses", self._handle)
        app.router.add_post("/v1/messages", self._handle)
        app.router.add_post("/v1/{prefix:.*}models/{model}:streamGenerateContent", self._handle)
        app.router.add_post("/v1/embeddings", partial(answer_embeddings, self._api_key))
        return web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        is_anthropic = request.path == "/v1/messages"
        gemini_model = request.match_info.get("model")
        refuse = partial(_refusal, is_anthropic=is_anthropic, is_gemini=bool(gemini_model))
        try:
            headers = {name.lower(): value for name, value in request.headers.items()}
            received = (AnthropicRequest if is_anthropic else ReceivedRequest)(await request.json(), headers)
            if gemini_model:
                received = GeminiRequest(received.body, headers, gemini_model)
            self.requests.append(received)
            sent = f"Bearer {headers.get('x-goog-api-key')}" if gemini_model else headers.get("authorization")
            if self._api_key and sent != f"Bearer {self._api_key}":
                return refuse(HttpError(401, "Incorrect API key provided."))
            performance = await self._choose(received)
            if "input" in received.body and any(isinstance(step, Block) for _, step in performance.steps):
                raise ValueError("Write a reply to a Responses request as Raw events.")
        except Exception as error:
            return refuse(_as_http_error(error))
        if performance.steps and isinstance(first := performance.steps[0][1], HttpError | Exception):
            return refuse(_as_http_error(first))
        if is_anthropic:
            performance = as_anthropic_events(performance, received.body)
        elif gemini_model:
            performance = as_gemini_events(performance, gemini_model)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self.open_streams += 1
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                await _play(performance, received.body, request, response)
        finally:
            self.open_streams -= 1
        return response

    async def _choose(self, request: ReceivedRequest) -> Performance:
        if isinstance(request, GeminiRequest):
            check_gemini(request)
        elif not request.body.get("stream"):
            raise ValueError('The scripted server only streams; send "stream": true.')
        check_tool_names(request.tool_names)
        check_pairing(request.messages)
        if isinstance(request, AnthropicRequest):
            check_anthropic(request)
        attempts = await self._script.attempts(request.messages)
        self.turns_played.add(turn_of(request.messages))
        if len(attempts) == 1:
            return attempts[0]
        # A retry repeats its history, and other conversations count their own attempts.
        history = json.dumps(request.history)
        self._tries[history] += 1
        return attempts[min(self._tries[history], len(attempts)) - 1]


async def _play(
    performance: Performance, body: dict[str, Any], request: web.Request, response: web.StreamResponse
) -> None:
    async def send(**fields: Any) -> None:
        head = {"id": "chatcmpl-scripted", "object": "chat.completion.chunk", "created": 0}
        await response.write(f"data: {json.dumps(head | {'model': body.get('model')} | fields)}\n\n".encode())

    step, calls = None, 0
    role = {"role": "assistant"}
    for _, step in performance.steps:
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
                await send(error=_error_body(_as_http_error(step)))
                return
            case _:
                for delta in _deltas(step, calls):
                    await send(choices=[{"index": 0, "delta": role | delta, "finish_reason": None}])
                    role = {}
                calls += isinstance(step, ToolCall)
    if isinstance(step, Raw):
        return
    await send(choices=[{"index": 0, "delta": role, "finish_reason": performance.finish_reason}])
    if (body.get("stream_options") or {}).get("include_usage"):
        usage = performance.usage
        counts = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        await send(choices=[], usage=counts)
    await response.write_eof(b"data: [DONE]\n\n")


def _deltas(block: Block, calls_before: int) -> Iterator[dict[str, Any]]:
    match block:
        case Text():
            yield {"content": block.text}
        case Reasoning():
            yield {"reasoning_content": block.text}
        case ToolCall():
            function = {"name": block.name, "arguments": ""}
            opening = {"index": calls_before, "id": block.id, "type": "function", "function": function}
            yield {"tool_calls": [opening | (block.provider or {})]}
            middle = len(block.arguments) // 2
            for half in (block.arguments[:middle], block.arguments[middle:]):
                yield {"tool_calls": [{"index": calls_before, "function": {"arguments": half}}]}


def _as_http_error(error: HttpError | Exception) -> HttpError:
    # Clients do not retry a 400, so a mistake in the script shows at once.
    return error if isinstance(error, HttpError) else HttpError(400, f"{type(error).__name__}: {error}")


def _error_body(error: HttpError) -> dict[str, Any]:
    return {"message": error.message, "code": error.status}


def _refusal(error: HttpError, is_anthropic: bool, is_gemini: bool) -> web.Response:
    if is_gemini:
        return web.json_response(gemini_error(error), status=error.status)
    headers = {} if error.retry_after is None else {"retry-after": str(error.retry_after)}
    body = anthropic_error(error) if is_anthropic else {"error": _error_body(error)}
    return web.json_response(body, status=error.status, headers=headers)
