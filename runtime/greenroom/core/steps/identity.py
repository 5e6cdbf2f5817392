"""The identity of a call from user code, and how a function that has restarted finds its calls' records by it."""

import gc
import os
import re
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, partial
from numbers import Integral, Number
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType
from typing import Any
from urllib.parse import unquote
from uuid import UUID

from pydantic import BaseModel

from greenroom.core.addresses import digest, segment
from greenroom.core.codec import MAX_VALUE_DEPTH
from greenroom.core.journal.inbox import Confirmed, InterruptRecord
from greenroom.core.journal.records import Asked, CallId, Done, Record, Started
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


@dataclass(slots=True)
class RecordedCall:
    """A call of an earlier entry. If it has a `doubt`, it was put to a person and has not been made."""

    address: str
    call: CallId
    seq: int
    doubt: InterruptRecord | None = None
    done: Record | None = None

    def shown(self) -> dict[str, Any]:
        result = {"result": self.done.read(Done).value} if self.done else {}
        return {"name": self.call.name, "input": self.call.shown, **result}

    def stands_for(self, call: CallId) -> bool:
        """Whether the question about this call is about that one too.

        An argument such as a timestamp changes again at the restart that the answer causes. So the answer holds for a
        call that differs only in the arguments that were shown as changed. A result holds only if it is the recorded
        one, by which a person says that this is the same work.
        """
        assert self.doubt is not None
        info, answer = self.doubt.asked.info, self.doubt.answer
        return any(
            changed_between(self.call.shown, call.shown) <= changed_between(self.call.shown, rival["input"])
            and (not isinstance(answer, Confirmed) or rival.get("result", answer.value) == answer.value)
            for rival in info["recorded"]
        )


class CallMatcher:
    """Gives each call the address of its record: that of the same name and input, and the same count among those.

    A call with no record gets the next free number under its name.
    """

    def __init__(
        self, records: Sequence[Record] = (), interrupts: Mapping[str, InterruptRecord] = MappingProxyType({})
    ) -> None:
        self._lock = threading.Lock()
        self._numbers: Counter[str] = Counter()
        self._taken = {record.address for record in records}
        # Every address that this entry has given out, in order.
        self.made: list[str] = []
        # The callers that are known to have no recorded change to the workspace left to make again.
        self.caught_up: set[str] = set()
        # Whether the function has read its saved state, and the number of the latest question that it has come past.
        self.may_skip, self.past_question = False, 0
        self._unclaimed: dict[str, RecordedCall] = {}
        self._groups: dict[tuple[object, ...], dict[str, RecordedCall]] = defaultdict(dict)
        for record in records:
            self._read(record, interrupts)
        for recorded in self._unclaimed.values():
            for group in _groups_of(recorded):
                self._groups[group][recorded.address] = recorded

    def _read(self, record: Record, interrupts: Mapping[str, InterruptRecord]) -> None:
        body = record.body if record.phase in ("started", "interrupt") else None
        if isinstance(body, Started | Asked) and body.call:
            doubt = interrupts.get(body.id) if isinstance(body, Asked) else None
            if doubt or isinstance(body, Started):
                self._unclaimed[record.address] = RecordedCall(record.address, body.call, record.seq, doubt)
        elif record.phase in ("done", "failed") and (recorded := self._unclaimed.get(record.address)):
            # Its groups follow from whether it has been made.
            recorded.doubt, recorded.done = None, record if record.phase == "done" else None

    def count(self, parent: str, label: str) -> str:
        """The next segment for something that has no input to be known by, or has it in its label."""
        with self._lock:
            self._numbers[label] += 1
            self.made.append(f"{parent}/{(name := segment(label, self._numbers[label]))}")
            return name

    def claim(self, parent: str, call: CallId, label: str) -> str:
        """The call's last segment."""
        with self._lock:
            if self._unclaimed and (recorded := self._match(parent, call)):
                address = recorded.address
                self._remove(address)
            else:
                self._numbers[label] += 1
                while (address := f"{parent}/{segment(label, self._numbers[label])}") in self._taken:
                    self._numbers[label] += 1
            self.made.append(address)
            return address.rpartition("/")[2]

    def skip(self, addresses: Iterable[str]) -> None:
        """Count as made the calls of a part of the function that will not run again."""
        for address in addresses:
            self._remove(address)
            label, _, number = address.rpartition("/")[2].rpartition("#")
            self._numbers[unquote(label)] = max(self._numbers[unquote(label)], int(number))
            self.made.append(address)

    def rivals(self, parent: str, call: CallId) -> list[RecordedCall]:
        """The unclaimed records that a new call may repeat: those of its name, or of the same work under another."""
        with self._lock:
            found = {
                address: each
                for address, each in self._groups.get((parent, call.name), {}).items()
                if not (call.keyed and each.call.keyed and each.call.digest != call.digest)
            }
            if call.work and not self.may_skip:
                found |= self._groups.get((parent, call.work), {})
            return list(found.values())

    def _match(self, parent: str, call: CallId) -> RecordedCall | None:
        for wanted in call.digest, None:
            for each in self._groups.get((parent, call.name, wanted), {}).values():
                # A function that skips ahead loses count, so only the order of events says which round a call is of.
                if not (self.may_skip and each.seq < self.past_question and not each.call.keyed):
                    return each
        doubted = self._groups.get((parent, call.name, "doubted"), {}).values()
        return next((each for each in doubted if not call.keyed and each.stands_for(call)), None)

    def _remove(self, address: str) -> None:
        if recorded := self._unclaimed.pop(address, None):
            for group in _groups_of(recorded):
                del self._groups[group][address]


def changed_between(one: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> set[str]:
    """The names of the arguments that differ."""
    one, other = one or {}, other or {}
    return {name for name in {*one, *other} if repr(one.get(name)) != repr(other.get(name))}


def _groups_of(recorded: RecordedCall) -> list[tuple[object, ...]]:
    parent, call = recorded.address.rpartition("/")[0], recorded.call
    others: list[tuple[object, ...]]
    others = [(parent, call.name, "doubted")] if recorded.doubt else [(parent, call.name), (parent, call.work)]
    return [(parent, call.name, call.digest), *others]
