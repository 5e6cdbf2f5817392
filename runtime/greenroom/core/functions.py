"""Reading and calling a user's callable, whatever its shape: async or blocking, bound, decorated or a generator."""

import asyncio
import contextvars
import inspect
from collections import abc
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from types import AsyncGeneratorType, GeneratorType, GenericAlias, SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

from greenroom.core.frame import current_frame
from greenroom.core.futures import call_in_thread
from greenroom.schema.errors import DefinitionError

MAX_BLOCKING_CALLS = 1024
_GENERATOR_TYPES = abc.Iterator, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator
_threads = ThreadPoolExecutor(MAX_BLOCKING_CALLS, "greenroom")
_ANY_ARGUMENTS = inspect.Signature([inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)])


class Undefined(type):
    """The type of what stands in an annotation for a missing name, such as one imported under TYPE_CHECKING."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return Undefined(f"{cls.__name__}.{name}", (), {})

    def __getitem__(cls, arguments: object) -> Any:
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls


def layers_of(function: Any) -> list[Any]:
    """A callable, and then each one that it passes its call on to."""
    layers = [function]
    while True:
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif isinstance(function, type):
            return [*layers, inspect.getattr_static(function, "__init__")]
        elif inspect.getattr_static(function, "__wrapped__", None) is not None:
            function = function.__wrapped__
        elif inspect.isfunction(type(function).__call__):
            function = type(function).__call__
        else:
            return layers
        layers.append(function)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """The parameters that are left for a caller to fill."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        # Many built-in functions do not say.
        return _ANY_ARGUMENTS
    bound = {name for layer in layers_of(function) if isinstance(layer, partial) for name in layer.keywords}
    return signature.replace(parameters=[each for each in signature.parameters.values() if each.name not in bound])


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The resolved annotations of a callable. Only those that are used need to be defined: see `defined`."""
    if inspect.isfunction(function) and not vars(function):
        innermost, written = function, function.__annotations__
    elif inspect.isfunction(innermost := (layers := layers_of(function))[-1]):
        signature = signature_of(function)
        written = {name: each.annotation for name, each in signature.parameters.items()}
        # That of a class is about its __init__.
        if not any(isinstance(layer, type) for layer in layers):
            written["return"] = signature.return_annotation
        written = {name: hint for name, hint in written.items() if hint is not signature.empty}
    else:
        return {}
    names = {each.__name__: each for each in getattr(innermost, "__type_params__", ())}
    while True:
        try:
            holder = SimpleNamespace(__annotations__=written)
            return get_type_hints(holder, innermost.__globals__, names, include_extras=True)
        except NameError as error:
            if not error.name or error.name in names:
                raise
            names[error.name] = Undefined(error.name, (), {})


def defined(hint: Any, owner: str = "A function") -> Any:
    """The annotation, for a use that needs all of it."""
    if isinstance(hint, Undefined):
        raise DefinitionError(
            f"{owner} has an annotation that is not defined above it: {hint.__name__}. "
            "Define or import that at the top level of the module, and not under TYPE_CHECKING."
        )
    for part in get_args(hint):
        defined(part, owner)
    return hint


def awaited_type(hints: Mapping[str, Any], owner: str = "A function") -> Any:
    """What a function returns, once it has been awaited."""
    hint = hints.get("return", Any)
    return defined((get_args(hint) or [Any])[-1] if get_origin(hint) in (Awaitable, Coroutine) else hint, owner)


def result_type(hints: Mapping[str, Any]) -> Any:
    """What `call_anywhere` gives for a function."""
    hint = awaited_type(hints)
    return GenericAlias(list, get_args(hint)[:1] or Any) if (get_origin(hint) or hint) in _GENERATOR_TYPES else hint


def is_generator_function(function: Callable[..., Any]) -> bool:
    return any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in layers_of(function))


async def call_anywhere(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function without holding up other runs. A generator is run to its end, and gives a list."""
    result = await start(partial(function, *args, **kwargs))
    if not isinstance(result, (GeneratorType, AsyncGeneratorType)):
        return result
    async with aclosing(pieces_of(result)) as pieces:
        return [piece async for piece in pieces]


async def start(call: Callable[[], Any]) -> Any:
    """Await an async function, and run any other in a thread. A generator comes back unread."""
    if inspect.iscoroutinefunction(call):
        return await _awaited(call())
    in_context = partial(contextvars.copy_context().run, call_in_thread, call)
    thread = asyncio.get_running_loop().run_in_executor(_threads, in_context)
    try:
        result = await asyncio.shield(thread)
    except asyncio.CancelledError:
        frame = current_frame.get()
        if not (frame and frame.env.journal.cancel_mode == "now"):
            raise
        # A thread cannot be stopped, so the true outcome is still worth recording.
        result = await thread
    return await _awaited(result) if inspect.isawaitable(result) else result


async def call_here(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call a quick function, such as a predicate, which may be async."""
    result = function(*args)
    return await _awaited(result) if inspect.isawaitable(result) else result


async def _awaited(pending: Awaitable[Any]) -> Any:
    result = await pending
    # An async decorator may hand back its function's coroutine, whose work is yet to be done.
    return await _awaited(result) if inspect.iscoroutine(result) else result


async def pieces_of(source: AsyncIterable[Any] | Iterator[Any]) -> AsyncGenerator[Any, None]:
    """What an iterator of either kind yields, and then what it returns, if anything."""
    if isinstance(source, AsyncIterable):
        try:
            async for piece in source:
                yield piece
        finally:
            if close := getattr(source, "aclose", None):
                await close()
        return

    def advance() -> tuple[Any, bool]:
        try:
            return next(source), False
        except StopIteration as end:
            return end.value, True

    # One thread for all of it, since a generator may hold a lock or a SQLite connection.
    thread, context, ended = ThreadPoolExecutor(1, "greenroom"), contextvars.copy_context(), False
    try:
        while not ended:
            piece, ended = await asyncio.wrap_future(thread.submit(context.run, advance))
            if not ended or piece is not None:
                yield piece
    finally:
        if inspect.isgenerator(source):
            thread.submit(context.run, source.close)
        thread.shutdown(wait=False)
