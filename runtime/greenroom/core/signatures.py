"""Reading the annotations of user functions."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any, get_args, get_origin, get_type_hints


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
