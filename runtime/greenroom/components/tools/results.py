"""A tool's result as JSON: all of its data, or an error that names the type. No print form stands in for data."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, NoReturn

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from greenroom.schema.errors import UnstorableValue

# How arrays, tables and the objects of SDKs give their data.
_EXPORTS = "tolist", "to_pylist", "to_dicts", "as_py", "to_dict"


def as_json(result: Any) -> str:
    try:
        return json.dumps(_data(result), ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise UnstorableValue(f"This {type(result).__name__} holds itself, or is nested too deeply.") from None


def _data(value: Any) -> Any:
    if isinstance(value, Enum):
        return _data(value.value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return _object([(_data(key), _data(item)) for key, item in value.items()])
    if isinstance(value, list | tuple):
        return [_data(item) for item in value]
    return _data(_simpler(value))


def _object(pairs: list[tuple[Any, Any]]) -> Any:
    """Keys such as 1 and "1" are one key in JSON, so those stay pairs."""
    named = [(key if isinstance(key, str) else json.dumps(key, ensure_ascii=False), item) for key, item in pairs]
    return merged if len(merged := dict(named)) == len(named) else named


def _simpler(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, BaseModel):
        try:
            return json.loads(to_json(value, fallback=_data, bytes_mode="base64"), object_pairs_hook=_object)
        except PydanticSerializationError:
            # It holds what pydantic cannot write, such as a lone surrogate.
            return value.model_dump(by_alias=True)
    if is_dataclass(kind) and not hasattr(kind, "__pydantic_serializer__"):
        return {each.name: getattr(value, each.name) for each in fields(kind)}
    if isinstance(value, BaseException):
        return {"error": f"{kind.__name__}: {value}"}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, Fraction):
        return f"{value.numerator}/{value.denominator}"
    if (library := kind.__module__.partition(".")[0]) == "pandas":
        if kind.__name__ in ("NAType", "NaTType"):
            return None
        if hasattr(kind, "to_dict"):
            # Other forms lose rows or columns that share a label.
            return (value.to_frame() if value.ndim == 1 else value).to_dict("split")
    if library == "numpy" and hasattr(kind, "astype") and value.dtype.char in "gGMm":
        # Python has nothing that holds a longdouble, or a time in nanoseconds.
        return value.astype(str).tolist()
    if export := next((name for name in _EXPORTS if hasattr(kind, name)), None):
        return getattr(value, export)()
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        names = list(value.keys())
        # A database row, in which two columns may share a name.
        return dict(value) if len(set(names)) == len(names) else list(zip(names, value, strict=True))
    if isinstance(value, set | frozenset):
        return sorted(map(_data, value), key=json.dumps)
    if isinstance(value, Iterator | Collection) and not isinstance(value, bytes | bytearray):
        return list(value)
    # Times, Decimals, UUIDs, paths, URLs and the like. The fallback is for a pydantic dataclass's fields.
    return to_jsonable_python(value, fallback=_data if is_dataclass(kind) else _refuse, bytes_mode="base64")


def _refuse(value: object) -> NoReturn:
    raise UnstorableValue(
        f"A {type(value).__qualname__} cannot be written as JSON. Return text, data, a dataclass or a pydantic model."
    )
