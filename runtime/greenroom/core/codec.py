"""Values to plain data and msgpack, and back through the types that the running code declares."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from types import GenericAlias
from typing import Any, Generic, Protocol, TypeVar, get_args, get_origin

import msgpack
from pydantic import PydanticUserError, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from greenroom.core.round_trip import RoundTrip, equal, require_distinct
from greenroom.schema.errors import DefinitionError, UnstorableValue
from greenroom.schema.messages import Message, ToolResult

MAX_VALUE_BYTES = 32 << 20
MAX_VALUE_DEPTH = 100
_BIG_INT = 1

T = TypeVar("T")


class IllTyped(UnstorableValue):
    """A value is not of the type that it is to be stored as."""


def pack(data: Any, limit: int | None = MAX_VALUE_BYTES) -> bytes:
    try:
        packed: bytes = msgpack.packb(data, default=_plain, unicode_errors="surrogatepass")
    except ValueError as error:
        raise UnstorableValue(f"Cannot store this value ({error}). Use data or a pydantic model.") from None
    if limit and len(packed) > limit:
        raise UnstorableValue(
            f"A value of {len(packed) >> 20} MB is over the limit of {limit >> 20} MB. "
            "Keep it in a file or an object store and pass its name."
        )
    return packed


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, ext_hook=extension, strict_map_key=False, unicode_errors="surrogatepass")


def extension(code: int, payload: bytes) -> int:
    if code != _BIG_INT:
        raise ValueError(f"unknown msgpack extension {code}")
    return int.from_bytes(payload, signed=True)


def _plain(value: object) -> object:
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    if isinstance(value, Secret | SecretStr | SecretBytes):
        raise UnstorableValue("A secret cannot be stored in a run. Reach it through ctx.deps instead.")
    # A set's own order differs between processes.
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else to_jsonable_python(value)


def json_text(value: Any) -> str:
    """One line of ASCII, whatever the value holds. JSON has no NaN or Infinity, so they become text."""
    data = to_jsonable_python(value, bytes_mode="base64")
    try:
        return json.dumps(data, separators=(",", ":"), allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(data), parse_constant=str), separators=(",", ":"))


def explain(error: ValidationError) -> str:
    """A validation error on one line, without the offending values."""
    problems = [
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]])) for problem in error.errors()[:5]
    ]
    return "; ".join(problems)


class Coder(Protocol[T]):
    def dump(self, value: T) -> Any: ...

    def load(self, data: Any) -> T:
        """Raises ValidationError if the data does not fit."""


class Codec(Generic[T]):
    """Stores the values of one annotation. It can be pickled, which a TypeAdapter cannot always be."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.annotation,)

    @cached_property
    def adapter(self) -> TypeAdapter[T]:
        require_distinct(kind := self.annotation)
        if (get_origin(kind) or kind) is Iterable:
            # Pydantic would give an iterator, which only its first reader finds full.
            kind = GenericAlias(list, get_args(kind) or Any)
        try:
            return TypeAdapter(kind)
        except PydanticUserError as error:
            reason = error.message.partition(". ")[0]
            raise DefinitionError(
                f"Values of {self.name} cannot be stored ({reason}). Use data, a dataclass or a pydantic model."
            ) from None

    @cached_property
    def _round_trip(self) -> RoundTrip:
        return RoundTrip(self.annotation)

    @property
    def name(self) -> str:
        return self.annotation.__name__ if isinstance(self.annotation, type) else str(self.annotation)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return self.adapter.json_schema()

    def dump(self, value: T) -> Any:
        """Plain data that is known to load again."""
        try:
            return self._faithful_data(self.adapter.validate_python(value))
        except ValidationError as error:
            raise IllTyped(
                f"This {type(value).__name__} does not fit its declared type {self.name}: {explain(error)}"
            ) from None
        except (TypeError, ValueError) as error:
            raise UnstorableValue(f"Cannot store this {type(value).__name__}: {error}") from None

    def _faithful_data(self, value: T) -> Any:
        """By alias, or by name if only that reads back the same, as when a serialization_alias is never read."""
        readable: list[tuple[Any, T, bool]] = []
        for by_alias in True, False:
            try:
                loaded = self.load(data := self._data(value, by_alias))
            except ValidationError:
                if by_alias or readable:
                    continue
                raise
            if self.annotation is Any:
                return data
            if equal(loaded, value):
                return data if self._round_trip.trusts_equality else self._unless_lost(data, value, loaded)
            readable.append((data, loaded, by_alias))
        data, loaded, by_alias = readable[0]
        if self._keeps_changing(loaded, by_alias):
            raise UnstorableValue(
                f"A value of {self.name} changes each time it is stored and read back. "
                "Make its validators and serializers leave a value that they have already made as it is."
            )
        return self._unless_lost(data, value, loaded)

    def _unless_lost(self, data: Any, value: T, loaded: T) -> Any:
        if loss := self._round_trip.loss(value, loaded):
            raise UnstorableValue(f"Cannot store this {type(value).__name__}: {loss}")
        return data

    def load(self, data: Any) -> T:
        try:
            return self.adapter.validate_python(data, strict=False, extra="forbid", by_alias=True, by_name=True)
        except ValidationError as error:
            if all(problem["type"] != "extra_forbidden" for problem in error.errors()):
                raise
            # A model with extra="allow" keeps its unknown fields, so nothing is dropped.
            with suppress(ValidationError):
                loaded = self.adapter.validate_python(data, strict=False, by_alias=True, by_name=True)
                read = (self._data(loaded, by_alias, exclude_unset=True) for by_alias in (True, False))
                if any(_has_keys_of(each, data) for each in read):
                    return loaded
            raise

    def _keeps_changing(self, loaded: T, by_alias: bool) -> bool:
        """A first reading may coerce what was never validated, such as a default. A second must change nothing."""
        data = self._data(loaded, by_alias)
        return pack(data) != pack(self._data(self.load(data), by_alias))

    def _data(self, value: T, by_alias: bool, exclude_unset: bool = False) -> Any:
        dumped = self.adapter.dump_python(
            value,
            by_alias=by_alias,
            exclude_unset=exclude_unset,
            round_trip=True,
            polymorphic_serialization=True,
            warnings=False,
        )
        if isinstance(dumped, dict | list | tuple):
            _check_depth(dumped)
        packed = pack(dumped)
        try:
            return unpack(packed)
        except TypeError:
            raise UnstorableValue("A dict whose keys are tuples or models cannot be stored. Key it by text.") from None


class OwnCodec(Codec[T]):
    """For Greenroom's own types, which always load again and whose empty fields are not worth storing."""

    def dump(self, value: T) -> Any:
        return self.adapter.serializer.to_python(value, exclude_none=True)

    def load(self, data: Any) -> T:
        loaded: T = self.adapter.validator.validate_python(data)
        return loaded


def _has_keys_of(kept: Any, data: Any) -> bool:
    if isinstance(data, dict):
        return isinstance(kept, dict) and all(key in kept and _has_keys_of(kept[key], data[key]) for key in data)
    return not isinstance(data, list) or (isinstance(kept, list) and all(map(_has_keys_of, kept, data)))


def _check_depth(data: object) -> None:
    level = [data]
    for _ in range(MAX_VALUE_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise UnstorableValue(f"A value is nested more than {MAX_VALUE_DEPTH} levels deep. Flatten it.")


PLAIN: Codec[Any] = Codec(Any)
MESSAGE: Codec[Message] = OwnCodec(Message)
MESSAGES: Codec[list[Message]] = OwnCodec(list[Message])
TOOL_RESULT: Codec[ToolResult] = OwnCodec(ToolResult)
