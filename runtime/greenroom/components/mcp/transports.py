"""Reaching a server over stdio or streamable HTTP."""

import secrets
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from ipaddress import ip_address
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from greenroom.components.mcp.target import Target
from greenroom.core.reaper import family_markers, reap

MAX_EVENT_BYTES = 32 * 2**20
# Below 500, the statuses of a gateway that stopped waiting.
_GAVE_UP = 408, 499


class TurnedAway(httpx2.RequestError):
    """The error for a request that the server refused without acting on it."""


@asynccontextmanager
async def transport(target: Target, on_end: Callable[[], None], on_session: Callable[[], None]) -> AsyncIterator[Any]:
    """The streams of one connection.

    Calls `on_end` when the server hangs up, so that no later call is sent into a dead connection.
    Calls `on_session` if the server can keep state for this connection.
    """
    async with AsyncExitStack() as stack:
        opening: AbstractAsyncContextManager[Any]
        if target.url and not target.sse:
            opening = streamable_http_client(
                target.url,
                http_client=await stack.enter_async_context(_http_client(target, on_session)),
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            )
        elif target.url:
            on_session()
            opening = sse_client(
                target.url,
                httpx_client_factory=lambda *_, **__: _http_client(target, on_session),
                max_sse_event_size=MAX_EVENT_BYTES,
            )
        else:
            on_session()
            marker = f"GREENROOM_SERVER_{secrets.token_hex(8)}"
            stack.push_async_callback(_end_descendants, marker)
            opening = stdio_client(_parameters(target, marker), sys.__stderr__ or sys.stderr)
        incoming, outgoing = await stack.enter_async_context(opening)
        forward, forwarded = anyio.create_memory_object_stream[Any]()
        stack.enter_context(forwarded)

        async def relay() -> None:
            with forward, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                async for message in incoming:
                    await forward.send(message)
                on_end()

        tasks = await stack.enter_async_context(anyio.create_task_group())
        tasks.start_soon(relay)
        stack.callback(tasks.cancel_scope.cancel)
        yield forwarded, outgoing


def _http_client(target: Target, on_session: Callable[[], None]) -> httpx2.AsyncClient:
    async def notice_session(response: httpx2.Response) -> None:
        if "mcp-session-id" in response.headers:
            on_session()

    return httpx2.AsyncClient(
        headers=target.headers,
        timeout=httpx2.Timeout(None, connect=target.connect_timeout),
        limits=httpx2.Limits(max_connections=None),
        event_hooks={"response": [notice_session, _judge]},
        # A proxy cannot reach this machine's loopback.
        trust_env=not _is_loopback(httpx2.URL(target.url or "").host),
    )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parameters(target: Target, marker: str) -> StdioServerParameters:
    program, *arguments = target.command
    env = dict(target.env) | family_markers() | {marker: "1"}
    return StdioServerParameters(command=program, args=arguments, env=env, cwd=target.cwd)


async def _end_descendants(marker: str) -> None:
    """The mcp package leaves them running if the server itself exits when asked."""
    with anyio.CancelScope(shield=True):
        await anyio.to_thread.run_sync(reap, marker, 0)


async def _judge(response: httpx2.Response) -> None:
    """The mcp package reports these statuses alike, though after a gateway's 504 the tool may well have run."""
    status, request = response.status_code, response.request
    if request.method != "POST":
        return
    if status in (401, 403, 429):
        raise TurnedAway(f"HTTP {status}")
    if (status >= 500 or status in _GAVE_UP) and b'"tools/call"' in await request.aread():
        raise httpx2.ReadError(f"HTTP {status}")
