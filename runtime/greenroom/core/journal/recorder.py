"""How values and errors get into records, and out again. All that is journalled is redacted here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from greenroom.core.codec import Coder, pack, unpack
from greenroom.core.copies import own_copy
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import Failure

T = TypeVar("T")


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
        return self.checked(codec.dump(self.redactor.value(codec, value) if redact and self.redactor.rules else value))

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
