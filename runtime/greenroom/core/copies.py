"""A node's own copy of its input."""

from collections import deque
from copy import copy
from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from greenroom.schema.messages import Message

IMMUTABLE = (str, int, float, bool, bytes, Decimal, Message, type(None))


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
        for field in fields(kind):
            object.__setattr__(twin, field.name, own_copy(getattr(value, field.name)))
    else:
        twin = copy(value) if isinstance(value, set) else value
    return twin
