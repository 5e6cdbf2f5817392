"""The identity of a call from user code: its name, and a digest of the plain data that it was given."""

import gc
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, partial
from numbers import Integral, Number
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from greenroom.core.addresses import digest
from greenroom.core.codec import MAX_VALUE_DEPTH
from greenroom.core.journal.records import CallId
from greenroom.core.placement import Definition
from greenroom.redaction.redactor import Redactor

SHOWN_CHARS = 200
_SCALARS = Number, date, time, timedelta, UUID, PurePath, Enum, range
_SEQUENCES = list, tuple, deque
_SECRET_NAME = re.compile("key|token|secret|passw|credential|auth|cookie|dsn", re.IGNORECASE)
_SHORTEST_SECRET = 8
_OPAQUE = "<object>"


class Program:
    """What was there before any run: the definitions, the variables that their functions close over, and the deps.

    Like a global, none of that is a step's input. It may well change, as a client's counters do.
    """

    def __init__(self, root: Definition, deps: Any) -> None:
        self._root, self.deps = root, deps

    def identify(
        self, name: str, input: Mapping[str, Any], redactor: Redactor, key: Any = None, function: Any = None
    ) -> CallId:
        """With a `key`, that stands in for the input."""
        given = input if key is None else {"key": key}
        parts = ((label, self._plain(value, (id(function),))) for label, value in sorted(given.items()))
        data = {label: part for label, part in parts if part is not _OPAQUE}
        shown = {label: _shortened(redactor.data(value)) for label, value in self._hiding_secrets(data).items()}
        found = digest(data, size=16)
        code = None if function is None else _code_of(function)
        work = None if code is None else digest(code, found, size=8)
        return CallId(name, found, key is not None, shown, work)

    def input_of(self, function: Callable[..., Any], arguments: Iterable[Any] = ()) -> dict[str, Any]:
        """By name: the arguments, those of a partial, a method's object, and the variables that a closure captures."""
        if isinstance(function, partial):
            return self.input_of(function.func, (*function.args, *arguments)) | function.keywords
        if isinstance(function, MethodType):
            owner = _OPAQUE if id(function.__self__) in self._named else function.__self__
            return self.input_of(function.__func__, (owner, *arguments))
        if not isinstance(function, FunctionType):
            return {f"argument {number}": each for number, each in enumerate(arguments, 1)}
        code, defaults = function.__code__, function.__defaults__ or ()
        names = code.co_varnames[: code.co_argcount]
        found = {names[at] if at < len(names) else f"argument {at + 1}": each for at, each in enumerate(arguments)}
        if function.__name__ == "<lambda>" or "<locals>" in function.__qualname__:
            found = (
                dict(zip(reversed(names), reversed(defaults), strict=False)) | (function.__kwdefaults__ or {}) | found
            )
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # An empty cell is a variable that the function has yet to assign.
            with suppress(ValueError):
                if id(cell) not in self._shared and id(cell.cell_contents) not in self._shared:
                    found[name] = cell.cell_contents
        return found

    def _plain(self, value: Any, above: tuple[int, ...]) -> Any:
        """Data that is the same in every process. An object that is not data, such as a client, leaves nothing."""
        if value is None or type(value) in (str, bool, float) or (type(value) is int and value.bit_length() < 64):
            return value
        if isinstance(value, bytes | bytearray):
            return f"<{len(value)} bytes, {digest(bytes(value), size=16).hex()}>"
        if isinstance(value, (str, *_SCALARS)):
            return hex(int(value)) if isinstance(value, Integral) and not isinstance(value, Enum) else repr(value)
        if id(value) in above or len(above) > MAX_VALUE_DEPTH:
            return "..."
        above += (id(value),)
        if isinstance(value, _SEQUENCES):
            return [self._plain(each, above) for each in value]
        if isinstance(value, Set):
            return sorted((self._plain(each, above) for each in value), key=ascii)
        if isinstance(value, Definition):
            return value.name
        if (parts := self._parts_of(value)) is None:
            return self._plain(value.tolist(), above) if hasattr(type(value), "tolist") else _OPAQUE
        labelled = {key if type(key) is str else ascii(self._plain(key, above)): each for key, each in parts.items()}
        return {label: self._plain(labelled[label], above) for label in sorted(labelled)}

    def _parts_of(self, value: Any) -> Mapping[Any, Any] | None:
        if isinstance(value, Mapping):
            return value
        if isinstance(value, BaseModel):
            return {"": type(value).__name__, **dict(value)}
        if is_dataclass(type(value)):
            return {"": type(value).__name__, **{each.name: getattr(value, each.name, None) for each in fields(value)}}
        return self.input_of(value) if isinstance(value, FunctionType | MethodType | partial) else None

    def _hiding_secrets(self, data: Any) -> Any:
        """A step may be handed a key, which must not reach the store."""
        if isinstance(data, dict):
            return {
                label: _hidden(each) if _SECRET_NAME.search(label) and _is_secret(each) else self._hiding_secrets(each)
                for label, each in data.items()
            }
        if isinstance(data, list):
            return list(map(self._hiding_secrets, data))
        return _hidden(data) if isinstance(data, str) and any(each in data for each in self._secrets) else data

    @cached_property
    def _secrets(self) -> set[str]:
        named = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
        return {each for each in (*named, *self._deps_parts) if isinstance(each, str) and _is_secret(each)}

    @cached_property
    def _deps_parts(self) -> list[Any]:
        parts = self._parts_of(self.deps) or getattr(self.deps, "__dict__", {})
        return [self.deps, *parts.values()]

    @cached_property
    def _shared(self) -> dict[int, object]:
        """By id: the cells of the definitions' closures, and the mutable parts of the deps."""
        mutable = (each for each in self._deps_parts if type(each).__hash__ is None)
        return {id(each): each for each in (*mutable, *(each for each in self._reached if type(each) is CellType))}

    @cached_property
    def _named(self) -> dict[int, object]:
        """By id: the objects that the program holds in a variable or in its deps."""
        modules = {id(each.__globals__): each.__globals__ for each in self._reached if type(each) is FunctionType}
        cells = (each for each in self._reached if type(each) is CellType)
        held = [*self._deps_parts, *gc.get_referents(*cells), *(each for m in modules.values() for each in m.values())]
        return {id(each): each for each in held}

    @cached_property
    def _reached(self) -> list[object]:
        found, seen = list[object]([self._root]), set[int]()
        for each in found:
            parts = (each.__closure__, each.__defaults__) if type(each) is FunctionType else gc.get_referents(each)
            for part in filter(_may_hold_code, parts):
                if id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)
        return found


def _may_hold_code(value: object) -> bool:
    """The walk keeps to definitions. Through a task or an event it would reach the variables of running functions."""
    if isinstance(value, type):
        return "<locals>" in value.__qualname__
    ours = (each.__module__.startswith("greenroom.") for each in type(value).__mro__)
    return type(value) in (FunctionType, MethodType, CellType, partial, dict, list, tuple) or any(ours)


def _code_of(function: Any) -> object:
    function = getattr(function, "func", function)
    if (code := getattr(function, "__code__", None)) is None:
        return getattr(function, "__qualname__", type(function).__qualname__)
    if not (code.co_names or code.co_freevars or code.co_argcount):
        # It can reach nothing, and so has no effect to repeat.
        return None
    constants = [each for each in code.co_consts if not isinstance(each, CodeType | frozenset)]
    return code.co_name, code.co_code, code.co_names, code.co_freevars, constants


def _is_secret(value: Any) -> bool:
    return len(str(value)) >= _SHORTEST_SECRET


def _hidden(value: Any) -> str:
    return f"<hidden, {digest(value, size=2).hex()}>"


def _shortened(data: Any) -> Any:
    text = data if isinstance(data, str) else repr(data)
    return data if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}... <{digest(text, size=4).hex()}>"
