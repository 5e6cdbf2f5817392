"""How values and errors get into records, and out again. All that is journalled is redacted here."""

from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass, replace
from decimal import Decimal
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from greenroom.core.codec import Coder, pack, unpack
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import Failure, GreenroomError
from greenroom.schema.messages import Message, ToolResult, ToolSpec

T = TypeVar("T")
IMMUTABLE = (str, int, float, bool, bytes, Decimal, Message, type(None))


@dataclass(frozen=True, slots=True)
class StoredValue:
    """A value that no longer fits its type, as a migration hook sees it."""

    address: str
    data: Any
    version: str | None
    problem: str


Migration = Callable[[StoredValue], Any]


@dataclass(frozen=True, slots=True)
class Recorder:
    """The converter between a step's values and its records. Each value makes the trip, so a replay changes nothing."""

    redactor: Redactor = field(default_factory=Redactor)
    migrate: Migration | None = None

    def dump(self, codec: Coder[T], value: T, *, redact: bool = True) -> Any:
        return self.checked(codec.dump(self._redacted(codec, value) if redact and self.redactor.rules else value))

    def _redacted(self, codec: Coder[T], value: T) -> Any:
        redactor = self.redactor
        if isinstance(value, Message):
            return redactor.message(value)
        if isinstance(value, ToolResult):
            return redactor.block(value)
        dumped = codec.dump(value)
        if isinstance(loaded := codec.load(dumped), list):
            if all(isinstance(each, Message) for each in loaded):
                return redactor.messages(loaded)
            if all(isinstance(each, ToolSpec) for each in loaded):
                # A changed name or schema would no longer describe the tool.
                return [replace(each, description=redactor.text(each.description)) for each in loaded]
        return value if (redacted := redactor.data(dumped)) == dumped else codec.load(redacted)

    def checked(self, data: T) -> T:
        """The data as a replay would read it. Raises UnstorableValue if it is too large."""
        read: T = unpack(pack(data))
        return read

    def load(self, codec: Coder[T], data: Any) -> T:
        return codec.load(data)

    def failure(self, error: BaseException | Failure, address: str = "") -> Failure:
        return self.redactor.failure(error if isinstance(error, Failure) else Failure.of(error, address))

    def private(self, value: T) -> T:
        """A value for user code. An edit in place would reach siblings, later tries and snapshots, but no replay."""
        copied: T = own_copy(value)
        return copied


class MemoryRecorder(Recorder):
    """A recorder whose records hold the values and errors themselves, which then need not be data."""

    def dump(self, codec: Coder[T], value: T, *, redact: bool = True) -> T:
        return value

    def checked(self, data: T) -> T:
        return data

    def load(self, codec: Coder[T], data: Any) -> T:
        return cast(T, data)

    def failure(self, error: BaseException | Failure, address: str = "") -> Failure:
        if isinstance(error, Failure):
            return error
        failure = Failure.of(error, address)
        return _Raised(failure.code, failure.message, failure.address, cause=error)

    def private(self, value: T) -> T:
        return value


@dataclass(frozen=True, slots=True)
class _Raised(Failure):
    """A failure that still has its exception."""

    cause: BaseException | None = field(default=None, compare=False, repr=False)

    def exception(self) -> GreenroomError:
        if isinstance(self.cause, GreenroomError):
            return self.cause
        error = Failure.exception(self)
        error.__cause__ = self.cause
        return error


def own_copy(value: Any) -> Any:
    """Data is copied at every depth. Unlike deepcopy, this leaves any other object, such as a client, shared."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind in (list, tuple):
        return kind(map(own_copy, value))
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(map(own_copy, value))
    if kind is deque:
        return deque(map(own_copy, value), value.maxlen)
    if isinstance(value, dict):
        twin: Any = copy(value)
        for key, each in value.items():
            if type(each) not in IMMUTABLE:
                twin[key] = own_copy(each)
    elif isinstance(value, BaseModel):
        twin = copy(value)
        vars(twin).update(own_copy(vars(value)))
        if value.model_extra:
            twin.model_extra.update(own_copy(value.model_extra))
    elif is_dataclass(kind):
        twin = copy(value)
        for each in fields(kind):
            object.__setattr__(twin, each.name, own_copy(getattr(value, each.name)))
    else:
        twin = copy(value) if isinstance(value, set) else value
    return twin
