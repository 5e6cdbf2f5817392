"""Reading the annotations of user functions, and calling them, whether they are async or block."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, get_args, get_origin, get_type_hints

from greenroom.core.frame import current_frame
from greenroom.core.signals import call_in_thread

MAX_BLOCKING_CALLS = 1024
_threads = ThreadPoolExecutor(MAX_BLOCKING_CALLS, "greenroom")


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The resolved annotations of a function, a partial or a callable object."""
    if isinstance(function, partial):
        unbound = inspect.signature(function).parameters.keys() - function.keywords.keys() | {"return"}
        return {name: hint for name, hint in hints_of(function.func).items() if name in unbound}
    target = function if inspect.isroutine(function) else type(function).__call__
    return get_type_hints(target, include_extras=True)


def result_type(hints: Mapping[str, Any]) -> Any:
    """What a function gives once it has been awaited."""
    hint = hints.get("return", Any)
    return get_args(hint)[-1] if get_origin(hint) in (Awaitable, Coroutine) else hint


async def call_anywhere(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function. Run any other in a thread, so that it holds up no other run."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    call = partial(contextvars.copy_context().run, call_in_thread, partial(function, *args, **kwargs))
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


async def call_here(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call a quick function, such as a predicate, which may be async."""
    result = function(*args)
    return await result if inspect.isawaitable(result) else result
