"""The identity of a call from user code: what it calls, and with what."""

import gc
import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, partial
from itertools import islice
from numbers import Integral, Number
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from greenroom.core.addresses import digest
from greenroom.core.codec import MAX_VALUE_DEPTH
from greenroom.core.codec.conversion import defines_equality, has_fields
from greenroom.core.journal.records import CALLEE, CallId
from greenroom.core.placement import Definition
from greenroom.redaction.redactor import Redactor
from greenroom.redaction.secret_names import SECRET_NAME
from greenroom.schema.errors import DefinitionError

_SCALARS = str, bytes, bytearray, Number, date, time, timedelta, UUID, PurePath, Enum, range
_SHORTEST_SECRET, _SHOWN_CHARS, _SHOWN_FIELDS = 8, 200, 6
_DEPS_DEPTH, _DEPS_WIDTH = 4, 100
_NOT_THE_USERS = "greenroom.", "builtins", "functools", "abc"


class _Place(str):
    """The name that the program holds an object by."""


class Program:
    """What was there before any run: the definitions, the variables that their functions close over, and the deps.

    That may well change, as a client's counters do, so it counts by where it is held and not by its contents.
    """

    def __init__(self, root: Definition, deps: Any) -> None:
        self._root, self.deps = root, deps

    def identify(
        self, name: str, input: Mapping[str, Any], redactor: Redactor, key: Any = None, function: Any = None
    ) -> CallId:
        """With a `key`, that stands in for the input. What a `function` is handed may be a secret."""
        given = input if key is None else {"key": key}
        marks = {label: mark for label in sorted(given) if (mark := self._mark(given[label], {id(function): b""}))}
        if key is not None and not marks:
            raise DefinitionError(f"The key of {name!r} must be data, such as an id, and not {type(key).__name__}.")
        masked = function is not None and key is None
        shown = {label: _shown(label, given[label], mark, masked, bool(redactor)) for label, mark in marks.items()}
        found, code = digest(marks, size=16), None if function is None else _code_of(function)
        return CallId(name, found, key is not None, shown, None if code is None else digest(code, found, size=8))

    def input_of(self, function: Callable[..., Any], arguments: Iterable[Any] = ()) -> dict[str, Any]:
        """By name: the function, its arguments, a method's object, and the variables that a closure captures."""
        if isinstance(function, partial):
            return self.input_of(function.func, (*function.args, *arguments)) | function.keywords
        if isinstance(function, MethodType):
            return self.input_of(function.__func__, (self._held(function.__self__), *arguments))
        if not isinstance(function, FunctionType):
            callee = getattr(function, "__name__", None) or self._held(function)
            return {CALLEE: callee} | {f"argument {number}": each for number, each in enumerate(arguments, 1)}
        code, is_lambda = function.__code__, function.__name__ == "<lambda>"
        names = code.co_varnames[: code.co_argcount]
        found = {names[at] if at < len(names) else f"argument {at + 1}": each for at, each in enumerate(arguments)}
        if function.__closure__ and (place := self._places.get(id(function))):
            return found | {CALLEE: place[0]}
        if is_lambda or "<locals>" in function.__qualname__:
            defaults = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
            found = dict(defaults) | (function.__kwdefaults__ or {}) | found
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # An empty cell is a variable that the function has yet to assign.
            with suppress(ValueError):
                if id(cell) not in self._cells:
                    found[name] = self._held(cell.cell_contents)
        return found | {CALLEE: " ".join(code.co_names) if is_lambda else function.__name__}

    def _held(self, value: Any) -> Any:
        return place[0] if (place := self._places.get(id(value))) else value

    def _mark(self, value: Any, seen: dict[int, Any], depth: int = 0) -> bytes:
        """A digest that is the same in every process. It is empty for an object that shows no data."""
        if isinstance(value, Integral) and not isinstance(value, bool | Enum):
            return digest(hex(int(value)), size=16)
        if value is None or isinstance(value, _SCALARS):
            return digest(value, size=16)
        if type(value) in (list, tuple, dict):
            # Most large inputs are plain rows, which this reads many times faster.
            with suppress(TypeError, ValueError, RecursionError):
                return digest(json.dumps(value, sort_keys=True), size=16)
        if id(value) not in seen and depth < MAX_VALUE_DEPTH:
            # It is kept, so that no other object gets its id.
            seen[id(value)], seen[-id(value)] = b"", value
            parts = self._parts(value, partial(self._mark, seen=seen, depth=depth + 1))
            seen[id(value)] = b"" if parts is None else digest(parts, size=16)
        return bytes(seen.get(id(value), b""))

    def _parts(self, value: Any, mark: Callable[[Any], bytes]) -> object:
        if isinstance(value, list | tuple | deque):
            return [*map(mark, value)]
        if isinstance(value, Set):
            return sorted(map(mark, value))
        if isinstance(value, Mapping):
            return sorted((mark(key), mark(each)) for key, each in value.items())
        if isinstance(value, Definition | type | ModuleType):
            return value.name if isinstance(value, Definition) else value.__name__
        if isinstance(value, FunctionType | MethodType | partial):
            return mark(self.input_of(value))
        if hasattr(type(value), "tolist"):
            return mark(value.tolist())
        if not has_fields(value) and (place := self._places.get(id(value))):
            return place[0]
        if fields := _fields_of(value):
            return type(value).__name__, mark(fields)
        # What is left is a value that can be compared, such as a URL, or else a handle, such as a connection.
        return repr(value) if defines_equality(type(value)) else None

    @cached_property
    def _cells(self) -> dict[int, object]:
        """By id: the cells of the definitions' closures."""
        return {id(each): each for each in self._reached if type(each) is CellType}

    @cached_property
    def _places(self) -> dict[int, tuple[str, object]]:
        """By id: the changeable objects in the program's variables, definitions and deps, each with its name there."""
        functions = [each for each in self._reached if type(each) is FunctionType]
        held = [each for m in {id(f.__globals__): f.__globals__ for f in functions}.values() for each in m.items()]
        for function in functions:
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                held += [(name, each) for each in gc.get_referents(cell)]
        # The user's own agents, tools and middleware hold clients as the deps do.
        own = (each for each in self._reached if not type(each).__module__.startswith(_NOT_THE_USERS))
        level = [("deps", self.deps), *((str(getattr(each, "name", type(each).__name__)), each) for each in own)]
        places: dict[int, tuple[str, object]] = {}
        for depth in range(_DEPS_DEPTH + 1):
            # Deps come first, as they are the same wherever the run goes on.
            named = level if depth < _DEPS_DEPTH else held
            fresh = sorted((each for each in named if id(each[1]) not in places), key=lambda each: each[0])
            fresh = [each for each in fresh if not isinstance(each[1], (*_SCALARS, tuple, frozenset, type(None)))]
            places |= {id(value): (_Place(f"<{name}>"), value) for name, value in reversed(fresh)}
            members = ((name, _members(value)) for name, value in fresh if depth < _DEPS_DEPTH - 1)
            level = [(f"{name}.{k}", v) for name, part in members for k, v in islice(part.items(), _DEPS_WIDTH)]
        return places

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


def _members(value: Any) -> Mapping[Any, Any]:
    """The entries of a dict, or the attributes of an object."""
    if isinstance(value, dict | BaseModel):
        return value if isinstance(value, dict) else dict(value)
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[0] != "_")
    own = {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})
    return {**own, **{name: getattr(value, name, None) for name in slots}}


def _fields_of(value: Any) -> Mapping[Any, Any]:
    """The same, without the private and inner parts of an object, which in a client change with use."""
    if isinstance(value, dict) or has_fields(value):
        return _members(value)
    return {name: each for name, each in _members(value).items() if name[0] != "_" and _is_flat(each)}


def _is_flat(value: Any) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple, set) else [value]
    return all(each is None or isinstance(each, _SCALARS) for each in parts)


def _shown(label: str, value: Any, mark: bytes, masked: bool, hidden: bool) -> Any:
    """What the store keeps of an argument for a person to read. Two that differ never look the same."""
    tag = f"<{mark[:4].hex()}>"
    if hidden or (masked and SECRET_NAME.search(label)):
        return tag
    if value is None or type(value) in (bool, float) or (type(value) is int and value.bit_length() < 64):
        return value
    if isinstance(value, str):
        if label == CALLEE or isinstance(value, _Place) or len(value) < (_SHORTEST_SECRET if masked else _SHOWN_CHARS):
            return value[:]
        # As on a receipt, only the end of what might be a key.
        return f"...{value[-min(4, len(value) // 4) :]} {tag}" if masked else f"{value[:_SHOWN_CHARS]}... {tag}"
    if isinstance(value, date | time | timedelta | Enum) or type(value).__name__ == "Decimal":
        return str(value)
    fields = [each for each in _fields_of(value).items() if isinstance(each[1], _SCALARS)][:_SHOWN_FIELDS]
    inside = [f"{_shown('', k, b'', masked, False)}={_shown(str(k), v, b'', masked, False)}" for k, v in fields]
    return f"{type(value).__name__}({', '.join(inside).replace(' <>', '')}) {tag}"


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
