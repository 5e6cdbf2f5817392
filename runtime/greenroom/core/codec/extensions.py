"""Plain data: what msgpack holds by itself, and the closed set of types that have an extension of ours."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cache, lru_cache, partial
from pathlib import Path
from types import NoneType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, available_timezones

from msgpack import unpackb
from pydantic_core import TzInfo, to_jsonable_python

MAX_VALUE_BYTES = 32 << 20
MAX_VALUE_DEPTH = 100


class ModelData(dict[str, Any]):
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


unpack_with = partial(unpackb, strict_map_key=False, unicode_errors="surrogatepass")
_zone_keys = cache(available_timezones)
ATOMS = frozenset({str, int, float, bool, bytes, NoneType})
# Extension codes are never reused. 2 is the store's reference to a long string.
BIG_INT = 1
# For each type its code, and how to take it apart and make it again. The payload is those parts, packed.
SCALARS: dict[type, tuple[int, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    Decimal: (3, lambda value: [str(value)], lambda text: Decimal(str(text))),
    UUID: (4, lambda value: [value.bytes], lambda data: UUID(data.hex())),
    date: (5, lambda value: [value.isoformat()], date.fromisoformat),
    time: (6, _write_clock, lambda *parts: _read_clock(time, *parts)),
    datetime: (7, _write_clock, lambda *parts: _read_clock(datetime, *parts)),
    timedelta: (8, lambda value: [value.days, value.seconds, value.microseconds], timedelta),
    type(Path()): (9, lambda value: [str(value)], Path),
}
# A container is an array of an empty extension and then its parts, so msgpack's own limits hold inside it.
CONTAINERS: dict[type, tuple[int, Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    tuple: (16, iter, lambda *items: items),
    set: (17, lambda value: in_order(value), lambda *items: set(items)),
    frozenset: (18, lambda value: in_order(value), lambda *items: frozenset(items)),
    Counter: (19, lambda value: [dict(value)], lambda counts: Counter(dict(counts))),
    ModelData: (20, lambda value: [dict(value), value.unset], ModelData),
}
_MAKE_SCALAR = {code: make for code, _, make in SCALARS.values()}
_MAKE_CONTAINER = {code: make for code, _, make in CONTAINERS.values()}


def unpack_extended(packed: bytes, others: Mapping[int, Callable[[bytes], Any]], nested: int = 0) -> Any:
    opened: list[Callable[..., Any]] = []

    def extension(code: int, payload: bytes) -> Any:
        if code == BIG_INT:
            return int.from_bytes(payload, signed=True)
        if code in others:
            return others[code](payload)
        if code in _MAKE_CONTAINER and not payload:
            opened.append(_MAKE_CONTAINER[code])
            return opened[-1]
        # A time holds its offset, and nothing goes deeper.
        if code not in _MAKE_SCALAR or nested > 1:
            raise ValueError(f"unknown msgpack extension {code}")
        return _MAKE_SCALAR[code](*unpack_extended(payload, {}, nested + 1))

    def array(items: list[Any]) -> Any:
        return opened.pop()(*items[1:]) if opened and items and items[0] is opened[-1] else items

    try:
        data = unpack_with(packed, ext_hook=extension, list_hook=array)
    except (ArithmeticError, AttributeError, RecursionError) as error:
        raise ValueError(f"malformed msgpack extension: {type(error).__name__}") from None
    if opened:
        raise ValueError("misplaced msgpack extension")
    return data


def in_order(items: Iterable[Any]) -> list[Any]:
    """A set's own order differs between processes, and so does the repr of a set inside it."""
    return sorted(items, key=lambda item: repr(json_form(item)) if "frozenset(" in (text := repr(item)) else text)


def json_form(data: Any, sequence: type = list) -> Any:
    """With lists for tuples and sets, and text for Decimals, times and the like. Format 1 stored data this way."""
    if type(data) in ATOMS:
        return data
    if (names := _dataclass_fields(data.__class__)) is not None:
        return {name: each if type(each := getattr(data, name)) in ATOMS else json_form(each) for name in names}
    if isinstance(data, dict):
        return {json_form(key, tuple): json_form(item) for key, item in data.items()}
    if isinstance(data, list | tuple | set | frozenset):
        items = in_order(data) if isinstance(data, set | frozenset) else data
        return sequence(json_form(item, sequence) for item in items)
    return to_jsonable_python(data, bytes_mode="base64")


@lru_cache(maxsize=1024)
def _dataclass_fields(kind: Any) -> list[str] | None:
    """None for a class that is no dataclass, or that pydantic has its own rules for."""
    is_plain = is_dataclass(kind) and not hasattr(kind, "__pydantic_serializer__")
    return [field.name for field in fields(kind)] if is_plain else None
