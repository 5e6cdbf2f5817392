"""The one strict comparison, by which a value that would come back changed is refused."""

from collections.abc import Callable
from enum import Enum
from functools import cached_property
from operator import is_
from typing import Any

from pydantic import BaseModel

from greenroom.core.codec.extensions import (
    COLLECTIONS,
    SCALARS,
    ModelData,
    in_order,
)

_NATIVE_CONTAINERS: tuple[type, ...] = list, dict


def difference(one: Any, other: Any, allowed: Callable[[Any, Any], bool] | None = None, room: int = 250) -> str | None:
    """The path to where two values first differ in type, order or content, and how to store the first unchanged.

    NaN equals NaN. `allowed` says whether a pair of different types may pass.
    """
    if one is other or holds_same(one, other):
        return None
    # Page(...) is how a Page[Item] is usually made.
    if (kind := type(one)) is not type(other) and kind is not _generic_origin(other):
        if is_numpy_scalar(one) or kind is ModelData:
            return difference(dict(one) if kind is ModelData else one.item(), other, allowed, room)
        if allowed and allowed(one, other):
            return None
        return f" would come back as {type(other).__name__}, not {kind.__name__}. {_fix_for_type(one, other)}."
    if kind in (str, int, bytes):
        return None if one == other else _CHANGED
    if kind is float or kind in SCALARS:
        zoned = getattr(one, "tzinfo", None)
        return None if repr(one) == repr(other) else _CHANGED if zoned is None else _REZONED
    if not room:
        return " is nested too deeply. Flatten it."
    if isinstance(one, COLLECTIONS):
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
            pairs = (in_order(one), in_order(other)) if isinstance(one, set | frozenset) else (one, other)
            for position, (item, other_item) in enumerate(zip(*pairs, strict=True)):
                if found := difference(item, other_item, allowed, room - 1):
                    return f"[{position}]{found}"
        return None
    if has_fields(one):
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


def holds_same(one: Any, other: Any) -> bool:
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
    if has_fields(value):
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


def _generic_origin(value: Any) -> type | None:
    return value.__pydantic_generic_metadata__["origin"] if isinstance(value, BaseModel) else None


def has_fields(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") or isinstance(value, BaseModel)


def is_numpy_scalar(value: Any) -> bool:
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    # Python has nothing that holds a longdouble, or a time in nanoseconds.
    return is_scalar and value.dtype.char not in "gGMm"
