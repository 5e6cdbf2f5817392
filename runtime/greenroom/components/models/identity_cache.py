"""Remembering a function's result for as long as its argument lives."""

import weakref
from collections.abc import Callable
from typing import TypeVar

Argument = TypeVar("Argument")
Value = TypeVar("Value")


def cached_by_identity(function: Callable[[Argument], Value]) -> Callable[[Argument], Value]:
    """For immutable arguments that are unhashable, or as slow to hash as the function is to run."""
    entries: dict[int, tuple[Value, weakref.ref[Argument]]] = {}

    def lookup(argument: Argument) -> Value:
        key = id(argument)
        if (entry := entries.get(key)) is None:
            entry = entries[key] = function(argument), weakref.ref(argument, lambda _: entries.pop(key, None))
        return entry[0]

    return lookup
