"""Values to plain data and msgpack, and back. A value comes back as it went in, or is refused.

Plain data is what msgpack holds by itself, and the types in _SCALARS and _CONTAINERS.
"""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import fields, is_dataclass, replace
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property, partial
from itertools import repeat
from operator import is_
from pathlib import Path
from types import GenericAlias, NoneType
from typing import Any, Generic, Protocol, TypeVar, cast, get_args, get_origin
from uuid import UUID
from zoneinfo import ZoneInfo, available_timezones

from msgpack import ExtType, Packer, unpackb
from pydantic import BaseModel, PydanticUserError, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic_core import TzInfo, to_jsonable_python

from greenroom.core.unions import require_distinct
from greenroom.schema.errors import DefinitionError, UnstorableValue
from greenroom.schema.messages import Message, ToolResult

MAX_VALUE_BYTES = 32 << 20
MAX_VALUE_DEPTH = 100

T = TypeVar("T")


class IllTyped(UnstorableValue):
    """A value is not of the type that it is to be stored as."""


class _Fields(dict[str, Any]):
    """A model's data. To every other reader it is a dict of all the fields."""

    def __init__(self, data: Any, unset: Iterable[str]) -> None:
        super().__init__(data)
        self.unset = sorted(map(str, unset))


def _write_clock(value: datetime | time) -> list[Any]:
    zone: Any = value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key in _zone_keys():
        zone = zone.key
    elif isinstance(zone, timezone):
        zone = list(zone.__getinitargs__())  # type: ignore[attr-defined]
    elif zone is not None:
        zone = (value.utcoffset() or timedelta()).total_seconds()
    return [value.replace(tzinfo=None).isoformat(), value.fold, zone]


def _read_clock(kind: type[datetime | time], text: str, fold: int, zone: Any) -> datetime | time:
    if isinstance(zone, str):
        # ZoneInfo would look for any other key among files and packages.
        if zone not in _zone_keys():
            raise ValueError(f"this machine has no time zone {zone[:60]!r}")
        zone = ZoneInfo(zone)
    elif zone is not None:
        zone = timezone(*zone) if isinstance(zone, list) else TzInfo(zone)
    return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


_unpackb = partial(unpackb, strict_map_key=False, unicode_errors="surrogatepass")
_zone_keys = cache(available_timezones)
_ATOMS = frozenset({str, int, float, bool, bytes, NoneType})
_NATIVE_CONTAINERS: tuple[type, ...] = list, dict
_SEQUENCES = list, tuple, deque
_COLLECTIONS = dict, list, tuple, deque, set, frozenset
# Extension codes are never reused. 2 is the store's reference to a long string.
_BIG_INT = 1
# For each type its code, and how to take it apart and make it again. The payload is those parts, packed.
_SCALARS: dict[type, tuple[int, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    Decimal: (3, lambda value: [str(value)], lambda text: Decimal(str(text))),
    UUID: (4, lambda value: [value.bytes], lambda data: UUID(data.hex())),
    date: (5, lambda value: [value.isoformat()], date.fromisoformat),
    time: (6, _write_clock, lambda *parts: _read_clock(time, *parts)),
    datetime: (7, _write_clock, lambda *parts: _read_clock(datetime, *parts)),
    timedelta: (8, lambda value: [value.days, value.seconds, value.microseconds], timedelta),
    type(Path()): (9, lambda value: [str(value)], Path),
}
# A container is an array of an empty extension and then its parts, so msgpack's own limits hold inside it.
_CONTAINERS: dict[type, tuple[int, Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    tuple: (16, iter, lambda *items: items),
    set: (17, lambda value: _in_order(value), lambda *items: set(items)),
    frozenset: (18, lambda value: _in_order(value), lambda *items: frozenset(items)),
    Counter: (19, lambda value: [dict(value)], lambda counts: Counter(dict(counts))),
    _Fields: (20, lambda value: [dict(value), value.unset], _Fields),
}
_MAKE_SCALAR = {code: make for code, _, make in _SCALARS.values()}
_MAKE_CONTAINER = {code: make for code, _, make in _CONTAINERS.values()}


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
        return ExtType(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    if kind in _SCALARS:
        return ExtType(_SCALARS[kind][0], pack(_SCALARS[kind][1](value)))
    if kind in _CONTAINERS:
        return [ExtType(_CONTAINERS[kind][0], b""), *_CONTAINERS[kind][1](value)]
    return data if type(data := plain_data(value)) in (*_ATOMS, dict, list) else _extend(data)


class _NotNative(Exception):
    """The bytes hold an extension."""


def _stop(code: int, payload: bytes) -> None:
    raise _NotNative


def unpack(packed: bytes, others: Mapping[int, Callable[[bytes], Any]] | None = None) -> Any:
    """Raises ValueError or TypeError if the bytes are damaged. `others` reads the caller's own extensions."""
    try:
        # Most data is spared a hook on every list.
        return unpackb(packed, ext_hook=_stop, strict_map_key=False, unicode_errors="surrogatepass")
    except _NotNative:
        return _unpack_extended(packed, others or {})


def _unpack_extended(packed: bytes, others: Mapping[int, Callable[[bytes], Any]], nested: int = 0) -> Any:
    opened: list[Callable[..., Any]] = []

    def extension(code: int, payload: bytes) -> Any:
        if code == _BIG_INT:
            return int.from_bytes(payload, signed=True)
        if code in others:
            return others[code](payload)
        if code in _MAKE_CONTAINER and not payload:
            opened.append(_MAKE_CONTAINER[code])
            return opened[-1]
        # A time holds its offset, and nothing goes deeper.
        if code not in _MAKE_SCALAR or nested > 1:
            raise ValueError(f"unknown msgpack extension {code}")
        return _MAKE_SCALAR[code](*_unpack_extended(payload, {}, nested + 1))

    def array(items: list[Any]) -> Any:
        return opened.pop()(*items[1:]) if opened and items and items[0] is opened[-1] else items

    try:
        data = _unpackb(packed, ext_hook=extension, list_hook=array)
    except (ArithmeticError, AttributeError, RecursionError) as error:
        raise ValueError(f"malformed msgpack extension: {type(error).__name__}") from None
    if opened:
        raise ValueError("misplaced msgpack extension")
    return data


def _in_order(items: Iterable[Any]) -> list[Any]:
    """A set's own order differs between processes, and so does the repr of a set inside it."""
    return sorted(items, key=lambda item: repr(json_form(item)) if "frozenset(" in (text := repr(item)) else text)


def json_form(data: Any, sequence: type = list) -> Any:
    """With lists for tuples and sets, and text for Decimals, times and the like. Format 1 stored data this way."""
    if type(data) in _ATOMS:
        return data
    if isinstance(data, dict):
        return {json_form(key, tuple): json_form(item) for key, item in data.items()}
    if isinstance(data, list | tuple | set | frozenset):
        items = _in_order(data) if isinstance(data, set | frozenset) else data
        return sequence(json_form(item, sequence) for item in items)
    if is_dataclass(data) and not hasattr(data, "__pydantic_serializer__"):
        return {field.name: json_form(getattr(data, field.name)) for field in fields(data)}
    return to_jsonable_python(data, bytes_mode="base64")


def json_text(value: Any) -> str:
    """One line of ASCII, whatever the value holds. JSON has no NaN or Infinity, so they become text."""
    data = to_jsonable_python(json_form(value), bytes_mode="base64")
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
        return tuple(set(_classes_in(self._adapter.core_schema)))

    @property
    def name(self) -> str:
        return self.annotation.__name__ if isinstance(self.annotation, type) else str(self.annotation)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return self.adapter.json_schema()

    def dump(self, value: T) -> Any:
        """Plain data that is known to load as this value."""
        if _is_native(value):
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
        return _has_fields(value) and not _has_fields(loaded) and not isinstance(value, self._classes)

    def _is_converted(self, value: Any, loaded: Any) -> bool:
        """A dict may stand for the class that is declared, and a whole number for a Decimal, as an empty sum does."""
        built = (isinstance(value, dict) and _has_fields(loaded)) or (type(value), type(loaded)) == (int, Decimal)
        return built or self._is_undeclared(value, loaded)

    def _data(self, value: Any, by_alias: bool = True) -> Any:
        dumped = self._adapter.serializer.to_python(
            value, by_alias=by_alias, round_trip=True, polymorphic_serialization=True, warnings=False
        )
        return _plain(dumped, value, self._classes, MAX_VALUE_DEPTH)

    def load(self, data: Any) -> T:
        if self.annotation is Any or (type(data) is self.annotation and type(data) in _ATOMS):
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
                if any(_has_keys_of(self._data(loaded, by_alias), data) for by_alias in (True, False)):
                    return loaded
            raise

    def _validated(self, data: Any, extra: Any) -> T:
        loaded = self._adapter.validator.validate_python(data, strict=False, extra=extra, by_alias=True, by_name=True)
        restored: T = _restore(loaded, data, keep_unknown=not extra)
        return restored


class InputCodec(Codec[T]):
    """For a caller's input, which may be mere data for its type, as the text of a CSV file is for numbers."""

    def dump(self, value: T) -> Any:
        adapter = self._adapter if type(value) in _ATOMS else self.adapter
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


def _is_native(value: Any, room: int = MAX_VALUE_DEPTH) -> bool:
    """Whether it is made only of dicts, lists and _ATOMS, within the limit on nesting."""
    if (kind := type(value)) is dict and _ATOMS.issuperset(map(type, value)):
        value = value.values()
    elif kind is not list:
        return kind in _ATOMS
    return room > 0 and (_ATOMS.issuperset(map(type, value)) or all(map(_is_native, value, repeat(room - 1))))


def plain_data(value: Any) -> Any:
    """The nearest plain data, unchecked: for what is only shown, or is rebuilt by a type that is not known here."""
    return PLAIN._data(value)


def _plain(dumped: Any, value: Any, declared: tuple[type, ...], room: int) -> Any:
    """What pydantic made of a value as plain data, with what it left out."""
    if (kind := type(dumped)) in _ATOMS or kind in _SCALARS:
        return dumped
    if not isinstance(dumped, _COLLECTIONS):
        return _plain(_simpler(dumped), None, declared, room)
    if getattr(type(value), "__pydantic_root_model__", False):
        value = value.root
    if (room := room - 1) < 0:
        raise UnstorableValue(f"A value is nested more than {MAX_VALUE_DEPTH} levels deep. Flatten it.")
    if not isinstance(dumped, dict):
        sources = value if isinstance(value, _SEQUENCES) and len(value) == len(dumped) else repeat(None)
        items = [_plain(item, source, declared, room) for item, source in zip(dumped, sources, strict=False)]
        return kind(items) if kind in _CONTAINERS else tuple(items) if isinstance(dumped, tuple) else items
    if not isinstance(value, dict):
        value_of = {key: getattr(value, name, None) for key, name in _field_names(value, dumped).items()}
    elif len(value) > len(dumped):
        value_of, dumped = (
            value,
            {key: dumped[key] if key in dumped else plain_data(value[key]) for key in value} | dumped,
        )
    else:
        value_of = value
    data = {
        key if type(key) is str else _plain(key, None, (), room): (
            item if type(item) in _ATOMS else _plain(item, value_of.get(key), declared, room)
        )
        for key, item in dumped.items()
    }
    if isinstance(value, declared) and isinstance(value, BaseModel):
        unset = value.__pydantic_fields__.keys() - value.model_fields_set
        return _Fields(data, unset) if unset else data
    return Counter(data) if type(value) is Counter else data


def _simpler(value: Any) -> Any:
    if isinstance(value, Secret | SecretStr | SecretBytes):
        raise UnstorableValue("A secret cannot be stored in a run. Reach it through ctx.deps instead.")
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, Enum):
        return plain_data(value.value)
    return value.item() if _is_numpy_scalar(value) else json.loads(json.dumps(to_jsonable_python(value)))


def _restore(loaded: Any, data: Any, keep_unknown: bool) -> Any:
    """Undo what validation does to data that was of its declared type already."""
    if loaded is data or _holds_same(loaded, data):
        return loaded
    if getattr(type(loaded), "__pydantic_root_model__", False):
        object.__setattr__(loaded, "root", _restore(loaded.root, data, keep_unknown))
        return loaded
    if (kind := type(loaded)) in (int, float):
        return data if isinstance(data, int) and data == loaded else loaded
    if isinstance(loaded, _SEQUENCES) and isinstance(data, list | tuple) and len(loaded) == len(data):
        items = map(_restore, loaded, data, repeat(keep_unknown))
        return kind(items) if kind in (list, tuple, deque) else kind._make(items) if hasattr(kind, "_make") else loaded
    if kind in (set, frozenset) and type(data) is kind and loaded == data:
        return data if {*map(type, loaded)} <= {int, float} and {*map(type, data)} <= _ATOMS else loaded
    if not isinstance(data, dict):
        return loaded
    if kind is dict:
        if loaded.keys() == data.keys() or (keep_unknown and loaded.keys() < data.keys()):
            keys = {key: key for key in loaded}
            pairs = [((keys.get(key, key), loaded.get(key, item)), (key, item)) for key, item in data.items()]
        elif len(loaded) == len(data):
            pairs = list(zip(loaded.items(), data.items(), strict=True))
        else:
            return loaded
        restored = dict(_restore(*pair, keep_unknown) for pair in pairs)
        return Counter(restored) if type(data) is Counter else restored
    unset, changed = getattr(data, "unset", ()), {}
    for key, name in _field_names(loaded, data).items():
        if (held := getattr(loaded, name, None)) is data[key]:
            continue
        part = _restore(held, data[key], keep_unknown)
        # A default is not validated, so it may be of another type than its field.
        default = loaded.__pydantic_fields__[name].default if name in unset and isinstance(loaded, BaseModel) else part
        if type(default) is not type(part) and (default.value if isinstance(default, Enum) else default) == data[key]:
            part = copy(default)
        if part is not held:
            changed[name] = part
    if changed and is_dataclass(loaded) and not all(field.init for field in fields(loaded)):
        # What it works out for itself follows from what it is given.
        return replace(loaded, **changed)  # type: ignore[type-var]
    for name, part in changed.items():
        object.__setattr__(loaded, name, part)
    if isinstance(loaded, BaseModel):
        loaded.model_fields_set.difference_update(unset)
    return loaded


def difference(one: Any, other: Any, allowed: Callable[[Any, Any], bool] | None = None, room: int = 250) -> str | None:
    """The path to where two values first differ in type, order or content, and how to store the first unchanged.

    NaN equals NaN. `allowed` says whether a pair of different types may pass.
    """
    if one is other or _holds_same(one, other):
        return None
    # Page(...) is how a Page[Item] is usually made.
    if (kind := type(one)) is not type(other) and kind is not _generic_origin(other):
        if _is_numpy_scalar(one) or kind is _Fields:
            return difference(dict(one) if kind is _Fields else one.item(), other, allowed, room)
        if allowed and allowed(one, other):
            return None
        return f" would come back as {type(other).__name__}, not {kind.__name__}. {_fix_for_type(one, other)}."
    if kind in (str, int, bytes):
        return None if one == other else _CHANGED
    if kind is float or kind in _SCALARS:
        zoned = getattr(one, "tzinfo", None)
        return None if repr(one) == repr(other) else _CHANGED if zoned is None else _REZONED
    if not room:
        return " is nested too deeply. Flatten it."
    if isinstance(one, _COLLECTIONS):
        for setting in ("maxlen", "default_factory") if kind not in (list, dict) else ():
            if getattr(one, setting, None) != getattr(other, setting, None):
                return f" would come back without its {setting}. Use a plain list or dict."
        if len(one) != len(other):
            return _CHANGED
        if isinstance(one, dict):
            for (key, item), (other_key, other_item) in zip(one.items(), other.items(), strict=True):
                if found := difference(key, other_key, None, room - 1):
                    return f" has a key that{found}"
                if found := difference(item, other_item, allowed, room - 1):
                    return f"[{key!r}]{found}"
        else:
            pairs = (_in_order(one), _in_order(other)) if isinstance(one, set | frozenset) else (one, other)
            for position, (item, other_item) in enumerate(zip(*pairs, strict=True)):
                if found := difference(item, other_item, allowed, room - 1):
                    return f"[{position}]{found}"
        return None
    if _has_fields(one):
        ours, theirs = _attributes(one), _attributes(other)
        for name in ours | theirs:
            if found := difference(ours.get(name), theirs.get(name), allowed, room - 1):
                return f".{name}{found}"
        return None
    if not (isinstance(one, Enum) or callable(one) or any("__eq__" in vars(base) for base in kind.__mro__[:-1])):
        return difference(one.__getstate__(), other.__getstate__(), None, room - 1) and _CHANGED
    if hasattr(one, "tolist"):
        return difference(one.tolist(), other.tolist(), None, room - 1)
    try:
        return None if one == other else _CHANGED
    except (TypeError, ValueError):
        return _CHANGED


def _holds_same(one: Any, other: Any) -> bool:
    """Whether two lists or dicts hold the very same objects, which is quick to see."""
    if (kind := type(one)) not in _NATIVE_CONTAINERS or kind is not type(other) or len(one) != len(other):
        return False
    return all(map(is_, one, other)) and (kind is list or all(map(is_, one.values(), other.values())))


_CHANGED = (
    " would come back changed. Keep it in an ordinary field (not private, exclude=True or init=False), "
    "give a serializer when_used='json', and make a validator leave its own result as it is."
)
_REZONED = " would come back in another time zone. Use zoneinfo.ZoneInfo or datetime.timezone."


def _fix_for_type(value: Any, loaded: Any) -> str:
    if _has_fields(value):
        return "Declare each class there, and give it a field such as kind: Literal[...]"
    if loaded is None:
        return "Keep it in an ordinary field (not private, exclude=True or init=False)"
    return f"Declare it as {type(value).__name__} alone, or convert it to {type(loaded).__name__} first"


def _attributes(value: Any) -> dict[str, Any]:
    """All that an instance holds, but for what it has cached."""
    kind = type(value)
    held = {name: getattr(value, name, None) for name in getattr(kind, "__dataclass_fields__", ())}
    for name, part in getattr(value, "__dict__", {}).items():
        if not (name.startswith("__") or isinstance(vars(kind).get(name), cached_property)):
            held[name] = part
    if isinstance(value, BaseModel):
        held |= (value.model_extra or {}) | (value.__pydantic_private__ or {})
        held["model_fields_set"] = sorted(value.model_fields_set)
    return held


def _field_names(value: Any, data: dict[Any, Any]) -> dict[str, str]:
    """By its key in the data, the name of each field of a model or a dataclass."""
    if not (declared := getattr(type(value), "__pydantic_fields__", None)):
        return {name: name for name in getattr(value, "__dataclass_fields__", ()) if name in data}
    aliases = ((field.serialization_alias, name) for name, field in declared.items())
    return {key: name for alias, name in aliases if (key := alias if alias in data else name) in data}


def _generic_origin(value: Any) -> type | None:
    return value.__pydantic_generic_metadata__["origin"] if isinstance(value, BaseModel) else None


def _has_fields(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") or isinstance(value, BaseModel)


def _is_numpy_scalar(value: Any) -> bool:
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    # Python has nothing that holds a longdouble, or a time in nanoseconds.
    return is_scalar and value.dtype.char not in "gGMm"


def _classes_in(schema: Any) -> Iterator[type]:
    if isinstance(schema, dict) and schema.get("type") in ("model", "dataclass"):
        yield schema.get("generic_origin") or schema["cls"]
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        yield from _classes_in(part)


def _has_keys_of(kept: Any, data: Any) -> bool:
    if isinstance(data, dict):
        return isinstance(kept, dict) and all(key in kept and _has_keys_of(kept[key], data[key]) for key in data)
    return not isinstance(data, list | tuple) or (isinstance(kept, list | tuple) and all(map(_has_keys_of, kept, data)))


PLAIN: Codec[Any] = Codec(Any)
MESSAGE: Codec[Message] = OwnCodec(Message)
MESSAGES: Codec[list[Message]] = OwnCodec(list[Message])
TOOL_RESULT: Codec[ToolResult] = OwnCodec(ToolResult)
