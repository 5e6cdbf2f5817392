"""A graph's typed state. Each step edits a private view, and what it changed commits with its record."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, field, fields, is_dataclass
from decimal import Decimal
from functools import partial, reduce
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, create_model

from greenroom.core.attempts import Work
from greenroom.core.codec import Codec
from greenroom.core.frame import Frame
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message

Reducer = Callable[[Any, Any], Any]
# By field: "set" with the new value, "add" or "update" with only what is new, or "reduce" with each value assigned.
Changes = dict[str, tuple[str, Any]]
_OPERATIONS: dict[str, Reducer] = {"add": operator.add, "update": operator.or_, "set": lambda _, new: new}
_OPERATIONS["replace"] = _OPERATIONS["set"]
_IMMUTABLE = (str, int, float, bool, bytes, Decimal, Message)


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

    def change(self, old: Any, new: Any) -> tuple[str, Any]:
        if type(old) is type(new) and (self.divisible or self.reducer) and not isinstance(new, Counter):
            if isinstance(new, list | tuple | str) and (old or self.reducer) and new[: len(old)] == old:
                return "add", new[len(old) :]
            if isinstance(new, dict) and old.keys() <= new.keys():
                return "update", {key: value for key, value in new.items() if key not in old or old[key] != value}
            if isinstance(new, set) and old <= new:
                return "update", new - old
        if self.reducer is operator.add and isinstance(new, int | float | Decimal):
            return "add", new - old
        return "set", new


class StateSchema:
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

    def json_schema(self) -> dict[str, Any]:
        optional: dict[str, Any] = {name: (each.codec.annotation, None) for name, each in self.fields.items()}
        schema: dict[str, Any] = create_model(self.kind.__name__, **optional).model_json_schema()
        return schema

    def dump(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.fields[name].codec.dump(value) for name, value in values.items()}

    def load(self, data: Mapping[str, Any], frame: Frame) -> dict[str, Any]:
        if unknown := data.keys() - self.fields.keys():
            raise frame.misfit(f"the state {self.kind.__name__} has lost its field {min(unknown)!r}")
        return {name: frame.at(name).rebuild(self.fields[name].codec, value) for name, value in data.items()}


def _read_field(hint: Any) -> _Field:
    kind, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    reducer = next((note for note in notes if callable(note)), None)
    flat = get_origin(kind) in (list, set, dict) and all(each in _IMMUTABLE for each in get_args(kind))
    return _Field(Codec(kind), reducer, flat, (get_origin(kind) or kind) in (list, tuple, str, dict, set))


def _converted(changes: Changes, convert: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Changes:
    converted: Changes = {}
    for name, (operation, value) in changes.items():
        many = operation == "reduce"
        values = [convert({name: each})[name] for each in (value if many else [value])]
        converted[name] = operation, values if many else values[0]
    return converted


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
            if self._schema.fields[name].own_reducer and value != self._base[name]:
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

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in {**self._base, **self._copies}.items())
        return f"{self._schema.kind.__name__}({shown})"


@dataclass
class GraphState:
    """One invocation's state. A graph with none of its own works on `outer`, the view of the node around it."""

    schema: StateSchema | None
    values: dict[str, Any]
    outer: StateView | None = None
    _version: int = 0
    _written: dict[str, tuple[int, str]] = field(default_factory=dict)
    _pending: dict[str, tuple[int, Changes]] = field(default_factory=dict)
    applied: set[str] = field(default_factory=set)
    # Whether a person's edit has been applied in this round. A replay applies it again, so no snapshot may hold it.
    mid_round: bool = False

    @classmethod
    def within(cls, schema: StateSchema | None, frame: Frame) -> "GraphState":
        outer = frame.state
        if isinstance(outer, StateView) and (schema is None or schema.kind is outer._schema.kind):
            outer._assign_edits()
            return cls(outer._schema, {**outer._base, **outer._copies}, outer)
        return cls(schema, schema.initial() if schema else {})

    async def edited_by(self, work: Work[Any], frame: Frame) -> Any:
        """Run a step's work on a private view. What it changed goes in the notes that commit with its outcome."""
        frame.state = view = self.schema and StateView(self.schema, self.values)
        version = self._version
        output = await work(frame)
        if view:
            self._note_changes(view, version, frame)
        return output

    def _note_changes(self, view: StateView, version: int, frame: Frame) -> None:
        view._assign_edits()
        changes = {
            name: view._schema.fields[name].change(view._base[name], value)
            for name, value in view._copies.items()
            if value != view._base[name]
        }
        for name, assigned in view._assigned.items():
            changes[name] = ("replace", view._base[name]) if assigned is None else ("reduce", assigned)
        if changes:
            stored = _converted(changes, view._schema.dump) if frame.env.journal else changes
            frame.scope.notes["state"] = [version, stored]

    def stage(self, node: str, notes: Mapping[str, Any], frame: Frame) -> None:
        if "state" not in notes or frame.address in self.applied:
            return
        if self.schema is None:
            raise frame.misfit("the run changed a state that the graph no longer has")
        version, changes = notes["state"]
        if frame.env.journal:
            changes = _converted(changes, partial(self.schema.load, frame=frame))
        self._pending[node] = version, changes

    def replay_in_journal_order(self, frame: Frame) -> None:
        """In a DAG, changes apply as nodes finish. Only the journal knows in which order that was."""
        for record in list(frame.scope.latest.values()):
            if record.phase == "done" and record.round:
                self.stage(record.address, record.read(), frame)
                self.commit(record.address)
                self.applied.add(record.address)

    def commit(self, node: str) -> None:
        self.mid_round = False
        if node not in self._pending:
            return
        assert self.schema is not None
        seen, changes = self._pending.pop(node)
        self._version += 1
        for name, (operation, value) in changes.items():
            reducer = self.schema.fields[name].reducer
            version, writer = self._written.get(name, (0, ""))
            if version > seen and operation != "replace" and (reducer is None or operation == "set"):
                mend = (
                    "only add to it"
                    if reducer
                    else f"give it a reducer, as in {name}: Annotated[list[str], operator.add]"
                )
                raise DefinitionError(
                    f"{writer!r} and {node!r} both changed the state's field {name!r} at once: {mend}."
                )
            if operation != "reduce":
                self.values[name] = _OPERATIONS[operation](self.values[name], value)
            else:
                # A reducer may edit its arguments, which steps under way still read.
                self.values[name] = reduce(reducer or _OPERATIONS["set"], deepcopy(value), deepcopy(self.values[name]))
            self._written[name] = self._version, node
            if self.outer:
                self.outer._take_over(name, operation, value, self.values[name])

    def dump(self) -> Any:
        # What an outer view holds comes back only by replaying every step that changed it.
        if self.outer or self.mid_round:
            return None
        return [self._version, self.schema.dump(self.values) if self.schema else {}]

    def restore(self, data: Any, frame: Frame) -> None:
        self._version, values = data
        if values and self.schema is None:
            raise frame.misfit("the run has a state that the graph no longer has")
        self.values |= self.schema.load(values, frame) if self.schema else {}

    def replace(self, data: Mapping[str, Any], frame: Frame) -> None:
        """Note a person's edit, which overrides reducers."""
        frame.scope.notes["state"] = [self._version, {name: ["replace", value] for name, value in data.items()}]
