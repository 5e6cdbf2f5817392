"""A graph's typed state as one step sees it: a private view that knows what has changed."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, fields, is_dataclass
from decimal import Decimal
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ValidationError, create_model

from greenroom.core.codec import Codec, difference, explain
from greenroom.core.frame import Frame
from greenroom.core.journal.recorder import IMMUTABLE, own_copy
from greenroom.core.journal.records import StateOperation
from greenroom.schema.errors import DefinitionError, InvalidAnswer

Reducer = Callable[[Any, Any], Any]
# By field: "set" with the new value, "add" or "update" with only what is new, "reduce" with each value assigned,
# or "move" with a number before and after.
Changes = dict[str, tuple[StateOperation, Any]]


@dataclass(frozen=True)
class _Field:
    codec: Codec[Any]
    reducer: Reducer | None
    # A container of immutable values needs only a shallow copy, which keeps a long list cheap.
    flat: bool
    # Whether a part of a value fits the field's type too, as that of a Literal or a TypedDict does not.
    divisible: bool

    @property
    def own_reducer(self) -> Reducer | None:
        """A reducer of the user's, for which what is new cannot be worked out from before and after."""
        return None if self.reducer in (operator.add, operator.or_) else self.reducer

    def change(self, old: Any, new: Any) -> tuple[StateOperation, Any]:
        if type(old) is type(new) and (self.divisible or self.reducer) and not isinstance(new, Counter):
            if isinstance(new, list | tuple | str) and (old or self.reducer) and _same(old, new[: len(old)]):
                return "add", new[len(old) :]
            if isinstance(new, dict) and old.keys() <= new.keys() and (self.reducer or all(map(_same, old, new))):
                return "update", {key: new[key] for key in new if key not in old or not _same(old[key], new[key])}
            if isinstance(new, set) and old <= new:
                return "update", new - old
        if self.reducer is operator.add and isinstance(new, int | float | Decimal):
            # Rounding can keep a sum from coming to what was assigned.
            return ("add", new - old) if _same(old + (new - old), new) else ("move", [old, new])
        return "set", new


def _same(old: Any, new: Any) -> bool:
    return difference(old, new) is None


class StateSchema:
    """The type of a graph's state, field by field."""

    def __init__(self, kind: type) -> None:
        if not (is_dataclass(kind) or (isinstance(kind, type) and issubclass(kind, BaseModel))):
            raise DefinitionError("A graph's state is a dataclass or a pydantic model.")
        self.kind = kind
        hints = get_type_hints(kind, include_extras=True)
        names = [each.name for each in fields(kind)] if is_dataclass(kind) else list(kind.model_fields)
        self.fields = {name: _read_field(hints[name]) for name in names}
        try:
            self.initial()
        except (TypeError, ValueError):
            raise DefinitionError(f"Each field of the state {kind.__name__} needs a default.") from None

    def initial(self) -> dict[str, Any]:
        state = self.kind()
        return {name: getattr(state, name) for name in self.fields}

    def edit_schema(self) -> dict[str, Any]:
        """`Approve(arguments=...)` replaces any of the fields."""
        optional: dict[str, Any] = {name: (each.codec.annotation, None) for name, each in self.fields.items()}
        schema: dict[str, Any] = create_model(self.kind.__name__, **optional).model_json_schema()
        return schema | {"additionalProperties": False}

    def dump(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.fields[name].codec.dump(value) for name, value in values.items()}

    def parse(self, edit: Mapping[str, Any]) -> dict[str, Any]:
        """A person's edit, or InvalidAnswer."""
        values = {}
        for name in edit.keys() & self.fields.keys():
            try:
                values[name] = self.fields[name].codec.load(edit[name])
            except ValidationError as error:
                raise InvalidAnswer(f"{name}: {explain(error)}") from None
        return values

    def load(self, data: Mapping[str, Any], frame: Frame) -> dict[str, Any]:
        if unknown := data.keys() - self.fields.keys():
            raise frame.misfit(f"the state {self.kind.__name__} has lost its field {min(unknown)!r}")
        return {name: frame.at(name).rebuild(self.fields[name].codec, value) for name, value in data.items()}


def _read_field(hint: Any) -> _Field:
    kind, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    reducer = next((note for note in notes if callable(note)), None)
    flat = get_origin(kind) in (list, set, dict) and all(each in IMMUTABLE for each in get_args(kind) or [Any])
    return _Field(Codec(kind), reducer, flat, (get_origin(kind) or kind) in (list, tuple, str, dict, set))


class StateView:
    """What `ctx.state` is. It reads like the state, and copies each field when that is first used."""

    __slots__ = ("_assigned", "_base", "_copies", "_schema")
    _schema: StateSchema
    _base: dict[str, Any]
    _copies: dict[str, Any]
    # For fields with their own reducer: what `_base` has taken in, or None once a person has replaced the value.
    _assigned: dict[str, list[Any] | None]

    def __init__(self, schema: StateSchema, base: Mapping[str, Any]) -> None:
        for name, value in ("_schema", schema), ("_base", dict(base)), ("_copies", {}), ("_assigned", {}):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name not in self._base:
            attribute = getattr(self._schema.kind, name)
            return attribute.__get__(self) if hasattr(attribute, "__get__") else attribute
        if name not in self._copies:
            self._copies[name] = (copy if self._schema.fields[name].flat else deepcopy)(self._base[name])
        return self._copies[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._base:
            raise AttributeError(f"The state {self._schema.kind.__name__} has no field {name!r}.")
        if reducer := self._schema.fields[name].own_reducer:
            self._base[name] = reducer(deepcopy(self._base[name]), deepcopy(value))
            self._copies.pop(name, None)
            if (assigned := self._assigned.setdefault(name, [])) is not None:
                assigned.append(deepcopy(value))
        else:
            self._copies[name] = value

    def _assign_edits(self) -> None:
        """To its own reducer, a field that was edited in place counts as assigned."""
        for name, value in list(self._copies.items()):
            field = self._schema.fields[name]
            if field.own_reducer and not _same(self._base[name], value):
                setattr(self, name, value)

    def _take_over(self, name: str, operation: str, value: Any, result: Any) -> None:
        """Take in a change that a step inside this one committed."""
        if operation == "reduce":
            for each in value:
                setattr(self, name, each)
        elif self._schema.fields[name].own_reducer:
            self._base[name], self._assigned[name] = result, None
            self._copies.pop(name, None)
        else:
            self._copies[name] = result

    def _watch(self) -> Callable[[], bool]:
        """Gives a test of whether the view has been changed since now."""
        before = {**self._base, **own_copy(self._copies)}
        return lambda: not _same(before, {**self._base, **self._copies})

    def _changes(self) -> Changes:
        self._assign_edits()
        changes = {
            name: self._schema.fields[name].change(self._base[name], value)
            for name, value in self._copies.items()
            if not _same(self._base[name], value)
        }
        for name, assigned in self._assigned.items():
            changes[name] = ("replace", self._base[name]) if assigned is None else ("reduce", assigned)
        return changes

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in {**self._base, **self._copies}.items())
        return f"{self._schema.kind.__name__}({shown})"
