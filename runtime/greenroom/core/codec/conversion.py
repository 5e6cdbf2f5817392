"""What pydantic drops when it dumps a value or changes when it loads one, and the comparison that finds the rest."""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import repeat
from operator import is_
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic_core import to_jsonable_python

from greenroom.core.codec.extensions import ATOMS, CONTAINERS, MAX_VALUE_DEPTH, SCALARS, ModelData, in_order
from greenroom.schema.errors import UnstorableValue

SEQUENCES = list, tuple, deque
COLLECTIONS = dict, list, tuple, deque, set, frozenset
_ANY: TypeAdapter[Any] = TypeAdapter(Any)
_NATIVE_CONTAINERS: tuple[type, ...] = list, dict


def plain_data(value: Any) -> Any:
    """The nearest plain data, unchecked: for what is only shown, or is rebuilt by a type that is not known here."""
    return data_of(value, _ANY)


def data_of(value: Any, adapter: TypeAdapter[Any], declared: tuple[type, ...] = (), by_alias: bool = True) -> Any:
    dumped = adapter.serializer.to_python(
        value, by_alias=by_alias, round_trip=True, polymorphic_serialization=True, warnings=False
    )
    return _plain(dumped, value, declared, MAX_VALUE_DEPTH)


def _plain(dumped: Any, value: Any, declared: tuple[type, ...], room: int) -> Any:
    """What pydantic made of a value as plain data, with what it left out."""
    if (kind := type(dumped)) in ATOMS or kind in SCALARS:
        return dumped
    if not isinstance(dumped, COLLECTIONS):
        return _plain(_simpler(dumped), None, declared, room)
    if getattr(type(value), "__pydantic_root_model__", False):
        value = value.root
    if (room := room - 1) < 0:
        raise UnstorableValue(f"A value is nested more than {MAX_VALUE_DEPTH} levels deep. Flatten it.")
    if not isinstance(dumped, dict):
        sources = value if isinstance(value, SEQUENCES) and len(value) == len(dumped) else repeat(None)
        items = [_plain(item, source, declared, room) for item, source in zip(dumped, sources, strict=False)]
        return kind(items) if kind in CONTAINERS else tuple(items) if isinstance(dumped, tuple) else items
    if not isinstance(value, dict):
        value_of = {key: getattr(value, name, None) for key, name in _field_names(value, dumped).items()}
    elif len(value) > len(dumped):
        value_of = value
        dumped = {key: dumped[key] if key in dumped else plain_data(value[key]) for key in value} | dumped
    else:
        value_of = value
    data = {
        key if type(key) is str else _plain(key, None, (), room): (
            item if type(item) in ATOMS else _plain(item, value_of.get(key), declared, room)
        )
        for key, item in dumped.items()
    }
    if isinstance(value, declared) and isinstance(value, BaseModel):
        unset = value.__pydantic_fields__.keys() - value.model_fields_set
        return ModelData(data, unset) if unset else data
    return Counter(data) if type(value) is Counter else data


def _simpler(value: Any) -> Any:
    if isinstance(value, Secret | SecretStr | SecretBytes):
        raise UnstorableValue("A secret cannot be stored in a run. Reach it through ctx.deps instead.")
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, Enum):
        return plain_data(value.value)
    return value.item() if is_numpy_scalar(value) else json.loads(json.dumps(to_jsonable_python(value)))


def restore(loaded: Any, data: Any, keep_unknown: bool) -> Any:
    """Undo what validation does to data that was of its declared type already."""
    if loaded is data or holds_same(loaded, data):
        return loaded
    if getattr(type(loaded), "__pydantic_root_model__", False):
        object.__setattr__(loaded, "root", restore(loaded.root, data, keep_unknown))
        return loaded
    if (kind := type(loaded)) in (int, float):
        return data if isinstance(data, int) and data == loaded else loaded
    if isinstance(loaded, SEQUENCES) and isinstance(data, list | tuple) and len(loaded) == len(data):
        items = map(restore, loaded, data, repeat(keep_unknown))
        return kind(items) if kind in (list, tuple, deque) else kind._make(items) if hasattr(kind, "_make") else loaded
    if kind in (set, frozenset) and type(data) is kind and loaded == data:
        return data if {*map(type, loaded)} <= {int, float} and {*map(type, data)} <= ATOMS else loaded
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
        restored = dict(restore(*pair, keep_unknown) for pair in pairs)
        return Counter(restored) if type(data) is Counter else restored
    unset, changed = getattr(data, "unset", ()), {}
    for key, name in _field_names(loaded, data).items():
        if (held := getattr(loaded, name, None)) is data[key] and name not in unset:
            continue
        part = restore(held, data[key], keep_unknown)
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


def _field_names(value: Any, data: dict[Any, Any]) -> dict[str, str]:
    """By its key in the data, the name of each field of a model or a dataclass."""
    if not (declared := getattr(type(value), "__pydantic_fields__", None)):
        return {name: name for name in getattr(value, "__dataclass_fields__", ()) if name in data}
    aliases = ((field.serialization_alias, name) for name, field in declared.items())
    return {key: name for alias, name in aliases if (key := alias if alias in data else name) in data}


def classes_in(schema: Any) -> Iterator[type]:
    if isinstance(schema, dict) and schema.get("type") in ("model", "dataclass"):
        yield schema.get("generic_origin") or schema["cls"]
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        yield from classes_in(part)


def has_keys_of(kept: Any, data: Any) -> bool:
    if isinstance(data, dict):
        return isinstance(kept, dict) and all(key in kept and has_keys_of(kept[key], data[key]) for key in data)
    return not isinstance(data, list | tuple) or (isinstance(kept, list | tuple) and all(map(has_keys_of, kept, data)))


def difference(one: Any, other: Any, allowed: Callable[[Any, Any], bool] | None = None, room: int = 250) -> str | None:
    """The path to where two values first differ in type, order or content, and how to store the first unchanged.

    NaN equals NaN. `allowed` says whether a pair of different types may pass.
    """
    if one is other:
        return None
    # Page(...) is how a Page[Item] is usually made.
    if (kind := type(one)) is not type(other) and kind is not _generic_origin(other):
        if is_numpy_scalar(one) or kind is ModelData:
            return difference(dict(one) if kind is ModelData else one.item(), other, allowed, room)
        if allowed and allowed(one, other):
            return None
        return f" would come back as {type(other).__name__}, not {kind.__name__}. {_fix_for_type(one, other)}."
    if kind is str or kind is int or kind is bytes:
        return None if one == other else _CHANGED
    if kind in _NATIVE_CONTAINERS and holds_same(one, other):
        return None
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
        if isinstance(one, BaseModel) and one.__pydantic_fields_set__ != other.__pydantic_fields_set__:
            return f".model_fields_set{_CHANGED}"
        return None
    if not (isinstance(one, Enum) or callable(one) or defines_equality(kind)):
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
    kind, own = type(value), getattr(value, "__dict__", {})
    if is_model := isinstance(value, BaseModel):
        declared, held = value.__pydantic_fields__, dict(own)
    else:
        declared = value.__dataclass_fields__
        held = {name: getattr(value, name, None) for name in declared} | own
    for name in own.keys() - declared.keys():
        if name.startswith("__") or isinstance(vars(kind).get(name), cached_property):
            del held[name]
    return held | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {}) if is_model else held


def _generic_origin(value: Any) -> type | None:
    return value.__pydantic_generic_metadata__["origin"] if isinstance(value, BaseModel) else None


def has_fields(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") or isinstance(value, BaseModel)


def defines_equality(kind: type) -> bool:
    return any("__eq__" in vars(base) for base in kind.__mro__[:-1])


def is_numpy_scalar(value: Any) -> bool:
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    # Python has nothing that holds a longdouble, or a time in nanoseconds.
    return is_scalar and value.dtype.char not in "gGMm"
