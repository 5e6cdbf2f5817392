"""What happens to a request before it is routed: its body is bounded, and the ids in its path are kept whole."""

from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from greenroom.server.access import tenant_of
from greenroom.server.errors import Refusal

MAX_DEPTH = 64
# An AG-UI client sends its whole thread with every turn.
THREAD_PATH = "/api/ag-ui"
MAX_THREAD_BYTES = 32 << 20
# A path parameter that may hold a slash.
PathName = Annotated[str, AfterValidator(lambda segment: unquote(segment))]


class Intake:
    def __init__(self, app: ASGIApp, max_body_bytes: int) -> None:
        self._app, self._max_body_bytes = app, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            body = await self._read(Request(scope, receive))
            if body:
                _check_json(body)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app({**scope, "path": _routable_path(scope)}, replay, send)

    async def _read(self, request: Request) -> bytes:
        most, fix = self._max_body_bytes, "Send less."
        if request.method == "POST" and request.scope["path"] == request.scope.get("root_path", "") + THREAD_PATH:
            # A stranger may not make the server hold so much.
            await tenant_of(request)
            most, fix = max(most, MAX_THREAD_BYTES), "Leave out the thread's older messages, which the server has."
        too_large = Refusal(413, "too_large", f"A request's body is at most {most} bytes. {fix}")
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > most:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise too_large
        return bytes(body)


def _check_json(body: bytes) -> None:
    try:
        level = [from_json(body, allow_inf_nan=False)]
    except ValueError as error:
        raise Refusal(422, "invalid_input", f"The body is not JSON that can be read: {error}.") from None
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise Refusal(422, "invalid_input", f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _routable_path(scope: Scope) -> str:
    """An ASGI server decodes %2F, which would split an id in two. It stays encoded until `PathName` reads it."""
    raw = (scope.get("raw_path") or b"").decode("latin-1")
    segments = [unquote(each) for each in raw.split("/")]
    if "/".join(segments) != scope["path"]:
        segments = scope["path"].split("/")
    return "/".join(each.replace("%", "%25").replace("/", "%2F") for each in segments)
