"""Calling user functions, whether they are async or block."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from greenroom.core.frame import current_frame

MAX_BLOCKING_CALLS = 1024
_threads = ThreadPoolExecutor(MAX_BLOCKING_CALLS, "greenroom")


async def call_anywhere(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function. Run any other in a thread, so that it holds up no other run."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    call = partial(contextvars.copy_context().run, _in_thread, partial(function, *args, **kwargs))
    thread = asyncio.get_running_loop().run_in_executor(_threads, call)
    try:
        result = await asyncio.shield(thread)
    except asyncio.CancelledError:
        frame = current_frame.get()
        if not (frame and frame.env.journal.cancel_mode == "now"):
            raise
        # A thread cannot be stopped, so the true outcome is still worth recording.
        result = await thread
    return await result if inspect.isawaitable(result) else result


def _in_thread(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except StopIteration as error:
        # A future cannot carry this one, and would never finish.
        raise RuntimeError("the function raised StopIteration") from error


async def call_here(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call a quick function, such as a predicate, which may be async."""
    result = function(*args)
    return await result if inspect.isawaitable(result) else result
