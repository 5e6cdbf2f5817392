"""An HTTP server that plays a script, in OpenAI's two APIs, Anthropic's and Gemini's."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from typing import Self

from greenroom.testing.replies import Reply
from greenroom.testing.requests import ReceivedRequest
from greenroom.testing.script import Decide, Script

_BACKLOG = 4096


class ScriptedServer:
    """Serves a ScriptedModel's script on 127.0.0.1, from its own thread, inside a `with` block.

    With `api_key`, it refuses requests that carry any other, and with `window`, prompts of more tokens.
    `provider` adds one provider's rules to the OpenAI APIs: "openai", "deepseek", "groq" or "mistral".
    """

    url: str

    def __init__(
        self,
        *replies: Reply | Decide,
        api_key: str | None = None,
        provider: str | None = None,
        window: int | None = None,
    ) -> None:
        # Actors import this package for ScriptedModel, and should not pay for aiohttp's server.
        from greenroom.testing.chat_endpoint import ChatEndpoint

        self._script = Script(replies)
        self._endpoint = ChatEndpoint(self._script, api_key, provider, window)

    @property
    def requests(self) -> list[ReceivedRequest]:
        """Every request so far, refused ones included, in order of arrival."""
        return list(self._endpoint.requests)

    @property
    def open_streams(self) -> int:
        """Responses that have begun, and have neither ended nor lost their client."""
        return self._endpoint.open_streams

    @property
    def unused(self) -> list[Reply]:
        """The replies that no request has reached."""
        played = self._endpoint.turns_played
        return [reply for turn, reply in enumerate(self._script.replies) if turn not in played]

    def __enter__(self) -> Self:
        # The socket listens from here on, so early requests wait in its backlog for the thread.
        listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(listener),), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set_result(None)
        self._thread.join()

    async def _serve(self, listener: socket.socket) -> None:
        from aiohttp.web import SockSite

        runner = self._endpoint.runner()
        await runner.setup()
        try:
            await SockSite(runner, listener, backlog=_BACKLOG).start()
            await asyncio.wrap_future(self._stop)
        finally:
            await runner.cleanup()
