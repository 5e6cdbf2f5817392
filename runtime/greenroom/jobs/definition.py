"""Digests that tell whether a job's program, or its scorer, is still the one that gave its results."""

import inspect
import re
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from functools import partial
from hashlib import blake2b
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError

from greenroom.agents.agent import Agent
from greenroom.components.models.base import ChatModel
from greenroom.components.models.requests import recorded_settings
from greenroom.components.prompts.chat_template import ChatTemplate
from greenroom.components.tools.base import Tool
from greenroom.core.addresses import digest
from greenroom.core.placement import Definition
from greenroom.jobs.inputs import fields_of
from greenroom.sandbox.sandbox import Sandbox

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), f"{Path(__file__).parents[1]}/")
# By library and class, the method that gives a table's cells as Python's own data.
_TABLES = {
    ("pandas", "DataFrame"): "to_csv",
    ("pandas", "Series"): "to_csv",
    ("polars", "DataFrame"): "to_dicts",
    ("polars", "Series"): "to_list",
    ("pyarrow", "Table"): "to_pydict",
    ("pyarrow", "RecordBatch"): "to_pydict",
}


def definition_digest(root: Definition, version: str | None) -> str:
    """It covers what models are told: instructions, prompts, models and their settings, schemas and a sandbox's files.

    The code of tools and nodes is left out, so that a bug in one can be fixed and its rows retried.
    """
    return digest(version, _Walk().mark(root), size=16).hex()


def function_digest(function: Callable[..., Any]) -> str:
    """It covers the function's code, and the helpers, constants, agents and models that it names."""
    return digest(_Walk().mark(function), size=16).hex()


def named_by(function: Any) -> Iterator[Any]:
    """The values that a function gets from outside itself: globals, closed-over variables and bound arguments."""
    if isinstance(function, partial):
        yield from (function.func, *function.args, *function.keywords.values())
    elif isinstance(function, MethodType):
        yield from (function.__func__, function.__self__, *getattr(function.__self__, "__dict__", {}).values())
    elif isinstance(function, FunctionType):
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:
                continue
        names = [name for code in _codes(function.__code__) for name in code.co_names]
        for value in [function.__globals__[name] for name in names if name in function.__globals__]:
            is_own_module = isinstance(value, ModuleType) and not _is_library(value)
            found = [vars(value)[name] for name in names if name in vars(value)] if is_own_module else [value]
            unwrapped = map(_undecorated, found)
            yield from (each for each in unwrapped if not (isinstance(each, FunctionType) and _is_library(each)))
    elif callable(function) and not isinstance(function, type) and inspect.ismethod(function.__call__):
        yield function.__call__


def _is_library(value: FunctionType | ModuleType) -> bool:
    file = value.__code__.co_filename if isinstance(value, FunctionType) else vars(value).get("__file__")
    return not file or file.startswith(_LIBRARIES)


def _undecorated(value: Any) -> Any:
    """What a library's decorator, such as a cache or a retry, has wrapped."""
    is_own = isinstance(value, Definition) or (isinstance(value, FunctionType) and not _is_library(value))
    inner = None if is_own or not callable(value) else getattr(value, "__dict__", {}).get("__wrapped__")
    return value if inner is None else _undecorated(inner)


def _as_plain(value: Any) -> object:
    """Data of another type, in a form that is the same on every machine. None for what is not data."""
    if isinstance(value, date | time | timedelta | UUID | range):
        return str(value)
    if isinstance(value, Enum):
        return value.name, value.value
    if isinstance(value, PurePath):
        return value.name
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    for kind in ((each.__module__.partition(".")[0], each.__name__) for each in type(value).__mro__):
        if kind == ("numpy", "ndarray"):
            cells = value.tolist() if value.dtype.hasobject else blake2b(value.tobytes()).digest()
            return value.shape, str(value.dtype), cells
        if kind in _TABLES:
            return getattr(value, _TABLES[kind])()
    return None


class _Walk:
    """One pass over a program, which gives data that is the same in every process."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, bool], tuple[object, bytes | None]] = {}

    def mark(self, value: Any, with_code: bool = True) -> object:
        """Without `with_code`, a function counts only by the agents, models and prompts that it names."""
        if isinstance(value, str | bytes | Number):
            return value if with_code else None
        if isinstance(value, tuple):
            marks = [self.mark(each, with_code) for each in value]
            return marks if with_code else [each for each in marks if each is not None] or None
        if (key := (id(value), with_code)) not in self._seen:
            # The value is kept, so that no other gets its id.
            self._seen[key] = value, None
            found = self._contents(_undecorated(value), with_code)
            self._seen[key] = value, None if found is None else digest(found, size=16)
        return self._seen[key][1]

    def _contents(self, value: Any, with_code: bool) -> object:
        if isinstance(value, ChatModel):
            return value.name, sorted(recorded_settings(value).items())
        if isinstance(value, ChatTemplate):
            return value._parts
        if isinstance(value, Sandbox):
            return value.folder_digest
        if isinstance(value, Definition):
            return self._definition(value)
        if isinstance(value, set | frozenset):
            return sorted(ascii(self.mark(each)) for each in value) if with_code else None
        if isinstance(value, list | deque):
            return self.mark(tuple(value), with_code)
        if isinstance(value, SimpleNamespace):
            return self.mark(vars(value), with_code)
        if isinstance(value, dict | MappingProxyType | BaseModel) or is_dataclass(type(value)):
            return self.mark(tuple(fields_of(value).items()), with_code)
        if with_code and (plain := _as_plain(value)) is not None:
            return self.mark(plain)
        named = self.mark(tuple(named_by(value)), with_code) or None
        if with_code and isinstance(value, FunctionType):
            return [(code.co_code, code.co_names, _constants(code)) for code in _codes(value.__code__)], named
        return named

    def _definition(self, definition: Definition) -> object:
        own: object = None
        if isinstance(definition, Tool):
            own = definition.spec
        elif isinstance(definition, Agent):
            own = self.mark(definition.instruction), self.mark(definition.model, False), _schema(definition)
        held = self.mark(tuple(getattr(definition, name, None) for name in ("function", "model")), False)
        return own, held, [self.mark(part) for part in definition.parts()]


def _schema(agent: Agent[Any]) -> object:
    try:
        return agent.reply_codec.schema
    except PydanticUserError:
        return None


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _codes(each))]


def _constants(code: CodeType) -> list[object]:
    plain = (each for each in code.co_consts if not isinstance(each, CodeType))
    return [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in plain]
