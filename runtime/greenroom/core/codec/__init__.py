"""Values to plain data and msgpack, and back. A value comes back as it went in, or is refused."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from itertools import repeat
from types import GenericAlias
from typing import Any, Generic, Protocol, TypeVar, cast, get_args, get_origin

from msgpack import ExtType, Packer
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json, to_jsonable_python

from greenroom.core.codec.conversion import classes_in, data_of, has_fields, has_keys_of, restore
from greenroom.core.codec.conversion import difference as difference
from greenroom.core.codec.conversion import plain_data as plain_data
from greenroom.core.codec.extensions import ATOMS, BIG_INT, CONTAINERS, SCALARS, unpack_extended, unpack_with
from greenroom.core.codec.extensions import MAX_VALUE_BYTES as MAX_VALUE_BYTES
from greenroom.core.codec.extensions import MAX_VALUE_DEPTH as MAX_VALUE_DEPTH
from greenroom.core.codec.extensions import json_form as json_form
from greenroom.core.codec.unions import require_distinct
from greenroom.schema.errors import DefinitionError, UnstorableValue
from greenroom.schema.messages import Message, ToolResult

T = TypeVar("T")


class IllTyped(UnstorableValue):
    """A value is not of the type that it is to be stored as."""


def pack(data: Any, limit: int | None = MAX_VALUE_BYTES) -> bytes:
    """Equal sets give the same bytes in every process."""
    try:
        packed: bytes = Packer(default=_extend, strict_types=True, unicode_errors="surrogatepass").pack(data)
    except ValueError as error:
        raise UnstorableValue(f"Cannot store this value ({error}). Use data or a pydantic model.") from None
    if limit and len(packed) > limit:
        raise UnstorableValue(
            f"A value of {len(packed) >> 20} MB is over the limit of {limit >> 20} MB. "
            "Keep it in a file or an object store and pass its name."
        )
    return packed


def _extend(value: Any) -> Any:
    if (kind := type(value)) is int:
        return ExtType(BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    if kind in SCALARS:
        return ExtType(SCALARS[kind][0], pack(SCALARS[kind][1](value)))
    if kind in CONTAINERS:
        return [ExtType(CONTAINERS[kind][0], b""), *CONTAINERS[kind][1](value)]
    return data if type(data := plain_data(value)) in (*ATOMS, dict, list) else _extend(data)


class _NotNative(Exception):
    """The bytes hold an extension."""


def _stop(code: int, payload: bytes) -> None:
    raise _NotNative


def unpack(packed: bytes, others: Mapping[int, Callable[[bytes], Any]] | None = None) -> Any:
    """Raises ValueError or TypeError if the bytes are damaged. `others` reads the caller's own extensions."""
    try:
        # Most data is spared a hook on every list.
        return unpack_with(packed, ext_hook=_stop)
    except _NotNative:
        return unpack_extended(packed, others or {})


def json_text(value: Any) -> str:
    """One line of ASCII, whatever the value holds. JSON has no NaN or Infinity, so they become text."""
    data = json_form(value)
    try:
        return to_json(data, bytes_mode="base64", inf_nan_mode="strings", ensure_ascii=True).decode()
    except ValueError:
        # pydantic refuses half of a surrogate pair, so the value is written in parts.
        if isinstance(data, dict):
            return f"{{{','.join(f'{_json_key(key)}:{json_text(each)}' for key, each in data.items())}}}"
        return f"[{','.join(map(json_text, data))}]" if isinstance(data, list) else json.dumps(data)


def _json_key(key: Any) -> str:
    return json.dumps(key if isinstance(key, str) else next(iter(to_jsonable_python({key: 0}, bytes_mode="base64"))))


def explain(error: ValidationError) -> str:
    """A validation error on one line, without the offending values."""
    problems = ((".".join(map(str, problem["loc"])), problem["msg"]) for problem in error.errors()[:5])
    return "; ".join(": ".join(filter(None, problem)) for problem in problems)


class Coder(Protocol[T]):
    def dump(self, value: T) -> Any: ...

    def load(self, data: Any) -> T:
        """Raises ValidationError if the data does not fit."""


class Codec(Generic[T]):
    """Stores the values of one annotation. It can be pickled, which a TypeAdapter cannot always be."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._is_iterable = (get_origin(annotation) or annotation) is Iterable

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.annotation,)

    @cached_property
    def adapter(self) -> TypeAdapter[T]:
        """For data from a model or a person."""
        require_distinct(self.annotation)
        return self._adapter

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        # For an Iterable, pydantic would give an iterator, which only its first reader finds full.
        kind: Any = GenericAlias(Sequence, get_args(self.annotation) or Any) if self._is_iterable else self.annotation
        try:
            return TypeAdapter(kind)
        except PydanticUserError as error:
            reason = error.message.partition(". ")[0]
            raise DefinitionError(
                f"Values of {self.name} cannot be stored ({reason}). Use data, a dataclass or a pydantic model."
            ) from None

    @cached_property
    def _classes(self) -> tuple[type, ...]:
        return tuple(set(classes_in(self._adapter.core_schema)))

    @property
    def name(self) -> str:
        kind = self.annotation
        return kind.__name__ if isinstance(kind, type) and not get_args(kind) else re.sub(r"\btyping\.", "", str(kind))

    @cached_property
    def schema(self) -> dict[str, Any]:
        return self.adapter.json_schema()

    def dump(self, value: T) -> Any:
        """Plain data that is known to load as this value."""
        if is_native(value):
            # Msgpack gives these back exactly, so only the declared type could change them.
            data = unpack(pack(value))
            with suppress(ValidationError, TypeError):
                if (loaded := self.load(data)) is data or (data == value and not difference(data, loaded)):
                    return data
        if self._is_iterable and isinstance(value, Iterable) and not isinstance(value, Sequence):
            value = cast(T, list(value))
        refusal: UnstorableValue | None = None
        # By name if only that reads back the same, as when a serialization_alias is never read.
        for by_alias in True, False:
            try:
                data = self._data(value, by_alias)
                loaded = self.load(unpack(pack(data)))
            except ValidationError as error:
                problem = f"This {type(value).__name__} does not fit its declared type {self.name}: {explain(error)}"
                refusal = refusal or IllTyped(problem)
                continue
            except (TypeError, ValueError) as error:
                raise UnstorableValue(f"Cannot store this {type(value).__name__}: {error}") from None
            if not difference(value, loaded, self._is_undeclared):
                return data
            if not (found := difference(value, loaded, self._is_converted)):
                return self.dump(loaded)
            refusal = refusal or UnstorableValue(f"Cannot store this {type(value).__name__}: value{found}")
        raise refusal or AssertionError

    def _is_undeclared(self, value: Any, loaded: Any) -> bool:
        """Whether it is an instance of a class that no annotation names, which comes back as its data."""
        return has_fields(value) and not has_fields(loaded) and not isinstance(value, self._classes)

    def _is_converted(self, value: Any, loaded: Any) -> bool:
        """A dict may stand for the class that is declared, and a whole number for a Decimal, as an empty sum does."""
        built = (isinstance(value, dict) and has_fields(loaded)) or (type(value), type(loaded)) == (int, Decimal)
        return built or self._is_undeclared(value, loaded)

    def _data(self, value: Any, by_alias: bool = True) -> Any:
        return data_of(value, self._adapter, self._classes, by_alias)

    def load(self, data: Any) -> T:
        if self.annotation is Any or (type(data) is self.annotation and type(data) in ATOMS):
            return data  # type: ignore[no-any-return]
        try:
            return self._validated(data, "forbid")
        except ValidationError as error:
            with suppress(ValidationError):
                if all(problem["type"] != "extra_forbidden" for problem in error.errors()):
                    # An answer is checked as JSON, where a UUID or a date is text.
                    return self._validated(json_form(data), "forbid")
                # A TypedDict, or a model with extra="allow", keeps its unknown keys, so nothing is dropped.
                loaded = self._validated(data, None)
                if any(has_keys_of(self._data(loaded, by_alias), data) for by_alias in (True, False)):
                    return loaded
            raise

    def _validated(self, data: Any, extra: Any) -> T:
        loaded = self._adapter.validator.validate_python(data, strict=False, extra=extra, by_alias=True, by_name=True)
        restored: T = restore(loaded, data, keep_unknown=not extra)
        return restored


class InputCodec(Codec[T]):
    """For a caller's input, which may be mere data for its type, as the text of a CSV file is for numbers."""

    def dump(self, value: T) -> Any:
        adapter = self._adapter if type(value) in ATOMS else self.adapter
        try:
            return super().dump(value)
        except UnstorableValue:
            with suppress(ValidationError):
                return super().dump(adapter.validate_python(value))
            raise


class OwnCodec(Codec[T]):
    """For Greenroom's own classes, which always load again and whose empty fields are not worth storing."""

    def dump(self, value: T) -> Any:
        data = self._adapter.serializer.to_python(value, exclude_none=True)
        # Content is a tuple by its declared type, and a list costs less to pack.
        holders = data.copy() if type(data) is list else [data]
        for holder in holders:
            if "content" in holder and type(blocks := holder["content"]) is tuple:
                holder["content"] = [*blocks]
                holders += blocks
        return data

    def load(self, data: Any) -> T:
        loaded: T = self._adapter.validator.validate_python(data)
        return loaded


class ShownCodec(Codec[Any]):
    """For what people read and no step gets back, such as a question. The nearest plain data will do."""

    def dump(self, value: Any) -> Any:
        return plain_data(value)


def given_data(value: Any) -> Any:
    """For a value that a type elsewhere will rebuild. A model's own type knows which aliases can be read back."""
    return Codec[Any](type(value)).dump(value) if isinstance(value, BaseModel) else plain_data(value)


def is_native(value: Any, room: int = MAX_VALUE_DEPTH) -> bool:
    """Whether it is made only of dicts, lists and ATOMS, within the limit on nesting."""
    if (kind := type(value)) is dict and ATOMS.issuperset(map(type, value)):
        value = value.values()
    elif kind is not list:
        return kind in ATOMS
    return room > 0 and (ATOMS.issuperset(map(type, value)) or all(map(is_native, value, repeat(room - 1))))


PLAIN: Codec[Any] = Codec(Any)
SHOWN: Codec[Any] = ShownCodec(Any)
MESSAGE: Codec[Message] = OwnCodec(Message)
MESSAGES: Codec[list[Message]] = OwnCodec(list[Message])
TOOL_RESULT: Codec[ToolResult] = OwnCodec(ToolResult)
