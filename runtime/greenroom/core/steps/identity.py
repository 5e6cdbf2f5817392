"""The identity of a call from user code, and how a function that has restarted finds its calls' records by it."""

import gc
import json
import re
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, partial
from itertools import islice
from numbers import Integral, Number
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any
from urllib.parse import unquote
from uuid import UUID

from pydantic import BaseModel

from greenroom.core.addresses import digest, segment
from greenroom.core.codec import MAX_VALUE_DEPTH
from greenroom.core.journal.inbox import Confirmed, InterruptRecord
from greenroom.core.journal.records import CALLEE, Asked, CallId, Done, Failed, Record, Started
from greenroom.core.placement import Definition
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import DefinitionError

_SCALARS = str, bytes, bytearray, Number, date, time, timedelta, UUID, PurePath, Enum, range
_SECRET_NAME = re.compile("key|token|secret|passw|pwd|credential|^pin$|_pin$", re.IGNORECASE)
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
        if not _is_record(value) and (place := self._places.get(id(value))):
            return place[0]
        if fields := _fields_of(value):
            return type(value).__name__, mark(fields)
        # What is left is a value that can be compared, such as a URL, or else a handle, such as a connection.
        return repr(value) if any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1]) else None

    @cached_property
    def _cells(self) -> dict[int, object]:
        """By id: the cells of the definitions' closures."""
        return {id(each): each for each in self._reached if type(each) is CellType}

    @cached_property
    def _places(self) -> dict[int, tuple[str, object]]:
        """By id: the changeable objects in the program's variables, definitions and deps, each with the name that it is held by."""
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


def _is_record(value: Any) -> bool:
    return isinstance(value, BaseModel) or is_dataclass(type(value))


def _members(value: Any) -> Mapping[Any, Any]:
    """The entries of a dict, or the attributes of an object."""
    if isinstance(value, dict | BaseModel):
        return value if isinstance(value, dict) else dict(value)
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[0] != "_")
    own = {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})
    return {**own, **{name: getattr(value, name, None) for name in slots}}


def _fields_of(value: Any) -> Mapping[Any, Any]:
    """The same, without the private and inner parts of an object, which in a client change with use."""
    if isinstance(value, dict) or _is_record(value):
        return _members(value)
    return {name: each for name, each in _members(value).items() if name[0] != "_" and _is_flat(each)}


def _is_flat(value: Any) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple, set) else [value]
    return all(each is None or isinstance(each, _SCALARS) for each in parts)


def _shown(label: str, value: Any, mark: bytes, masked: bool, hidden: bool) -> Any:
    """What the store keeps of an argument for a person to read. Two that differ never look the same."""
    tag = f"<{mark[:4].hex()}>"
    if hidden or (masked and _SECRET_NAME.search(label)):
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


@dataclass(slots=True)
class RecordedCall:
    """A call of an earlier entry, and the `doubt` about it if it was put to a person.

    `began` and `failed` are places among its scope's records.
    """

    address: str
    call: CallId
    seq: int
    began: int
    doubt: InterruptRecord | None = None
    made: bool = False
    done: Record | None = None
    failed: int | None = None
    # Whether it raised by itself, so that trying its work again repeats nothing.
    left_nothing: bool = False

    def shown(self) -> dict[str, Any]:
        result = {"result": self.done.read(Done).value} if self.done else {}
        return {"name": self.call.name, "input": self.call.input, **result}

    def is_like(self, call: CallId) -> bool:
        """Whether that call differs from the recorded ones in just the arguments in which this doubted one did."""
        rivals = [each["input"] for each in self.doubt.asked.info.get("recorded", ())] if self.doubt else []
        own = self.call.input
        return bool(rivals) and all(changed(call.input, each) == changed(own, each) for each in rivals)

    @property
    def is_same_work(self) -> bool:
        """Whether a person has confirmed that its changing arguments do not matter, by giving the recorded result."""
        if not (self.doubt and self.doubt.asked.info.get("again") and isinstance(self.doubt.answer, Confirmed)):
            return False
        result = self.doubt.answer.value
        return any(each.get("result", result) == result for each in self.doubt.asked.info["recorded"])

    def stands_for(self, call: CallId) -> bool:
        """Whether its ruling holds for that call too, as a timestamp changes again when the answer comes."""
        is_open = self.doubt is not None and not self.made and not isinstance(self.doubt.answer, Confirmed)
        return not call.keyed and self.is_like(call) and (is_open or self.is_same_work)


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
        # The question whose state the function has read, and the number of the latest one that it has come past.
        self.saved: InterruptRecord | None = None
        self.past_question = 0
        # A call from before that question which got its record. If the question is skipped, it was another round's.
        self.assumed: RecordedCall | None = None
        self._events = [record for record in records if record.phase == "event"]
        self._recorded: dict[str, RecordedCall] = {}
        self._groups: dict[tuple[object, ...], dict[str, RecordedCall]] = defaultdict(dict)
        for position, record in enumerate(records):
            self._read(position, record, interrupts)
        self._unclaimed = dict(self._recorded)
        for recorded in self._recorded.values():
            for group in _groups_of(recorded):
                self._groups[group][recorded.address] = recorded

    def _read(self, position: int, record: Record, interrupts: Mapping[str, InterruptRecord]) -> None:
        body = record.body if record.phase in ("started", "interrupt", "failed") else None
        if isinstance(body, Started | Asked) and body.call and record.address not in self._recorded:
            doubt = interrupts.get(body.id) if isinstance(body, Asked) else None
            self._recorded[record.address] = RecordedCall(record.address, body.call, record.seq, position, doubt)
        if (recorded := self._recorded.get(record.address)) and record.phase != "interrupt":
            recorded.made, recorded.done = True, record if record.phase == "done" else None
            recorded.call = body.call if isinstance(body, Started) and body.call else recorded.call
            recorded.failed = position if isinstance(body, Failed) else None
            recorded.left_nothing = isinstance(body, Failed) and record.kind == "step" and not body.left_something

    def went_on_from(self, address: str) -> bool:
        """Whether the call there failed, and one that began afterwards succeeded."""
        failed = self._recorded[address].failed if address in self._recorded else None
        return failed is not None and any(each.done and each.began > failed for each in self._recorded.values())

    def passed(self, question: InterruptRecord) -> None:
        """Note that the function has come past a question. If it skips ahead, so does the count of its events."""
        self.past_question = question.record.seq
        if self.saved and self.past_question >= self.saved.record.seq:
            self.assumed, earlier = None, sum(each.seq < self.past_question for each in self._events)
            self._numbers["event"] = max(self._numbers["event"], earlier)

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

    def skip_to(self, label: str, name: str) -> None:
        """Make `name` the next segment that `count` gives, if it has this label and lies ahead."""
        if name.rpartition("#")[0] == segment(label):
            self._numbers[label] = max(self._numbers[label], int(name.rpartition("#")[2]) - 1)

    def rivals(self, parent: str, call: CallId) -> list[RecordedCall]:
        """The unclaimed records that a new call may repeat: those of its name, or of the same work under another."""
        with self._lock:
            found = {
                address: each
                for address, each in self._groups.get((parent, call.name), {}).items()
                if each.call.digest == call.digest
                or not ((call.keyed and each.call.keyed) or self._is_skipped(each) or each.left_nothing)
            }
            if call.work and not self.saved:
                found |= self._groups.get((parent, call.work), {})
            return list(found.values())

    def was_confirmed(self, parent: str, call: CallId) -> bool:
        """Whether a person has given a result for a call like this one, which has changed again since."""
        doubted = self._groups.get((parent, call.name, "doubted"), {}).values()
        return any(each.doubt and isinstance(each.doubt.answer, Confirmed) and each.is_like(call) for each in doubted)

    def _is_skipped(self, recorded: RecordedCall) -> bool:
        """A function that skips ahead loses count, so only the order of events says which round a call is of."""
        return self.saved is not None and recorded.seq < self.past_question and not recorded.call.keyed

    def _match(self, parent: str, call: CallId) -> RecordedCall | None:
        for wanted in call.digest, None:
            for each in self._groups.get((parent, call.name, wanted), {}).values():
                if not self._is_skipped(each):
                    if self.saved and each.seq < self.saved.record.seq and each.call.work and not each.call.keyed:
                        self.assumed = each
                    return each
        doubted = self._groups.get((parent, call.name, "doubted"), {}).values()
        found = next((each for each in doubted if each.stands_for(call)), None)
        if found and found.doubt and found.is_same_work:
            # The call takes the place of the one that it repeats.
            shown = [each["input"] for each in found.doubt.asked.info["recorded"] if each["name"] == call.name]
            same = [each for each in self._groups[parent, call.name].values() if each.call.input in shown]
            self._remove(same[0].address if len(same) == 1 else "")
        return found

    def _remove(self, address: str) -> None:
        if recorded := self._unclaimed.pop(address, None):
            for group in _groups_of(recorded):
                del self._groups[group][address]


def changed(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that differ."""
    return sorted(name for name in {*one, *other} if repr(one.get(name)) != repr(other.get(name)))


def _groups_of(recorded: RecordedCall) -> list[tuple[object, ...]]:
    parent, call = recorded.address.rpartition("/")[0], recorded.call
    made: list[tuple[object, ...]] = [(parent, call.name), (parent, call.work)] if recorded.made else []
    return [(parent, call.name, call.digest), *made, *([(parent, call.name, "doubted")] if recorded.doubt else [])]
