"""One invocation's state. What a step changed commits with its record, and is applied from there."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, field, fields, is_dataclass, replace
from decimal import Decimal
from functools import partial, reduce
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ValidationError, create_model

from greenroom.compose.runnable import Runnable
from greenroom.core.codec import Codec, difference, explain
from greenroom.core.frame import Frame, Work
from greenroom.core.journal.inbox import Answer, InterruptRecord
from greenroom.core.journal.recorder import IMMUTABLE, own_copy
from greenroom.core.journal.records import Asked, Done, Started, StateEdit, StateOperation
from greenroom.core.steps.interrupts import ask
from greenroom.core.steps.step import Recovery, Step
from greenroom.schema.errors import DefinitionError, InvalidAnswer
from greenroom.schema.interrupts import Approve

Reducer = Callable[[Any, Any], Any]
# By field: "set" with the new value, "add" or "update" with only what is new, "reduce" with each value assigned,
# or "move" with a number before and after.
Changes = dict[str, tuple[StateOperation, Any]]
_NO_EDITS = {"type": "object", "additionalProperties": False}
_OPERATIONS: dict[str, Reducer] = {
    "add": operator.add,
    "move": lambda now, ends: ends[1] if now == ends[0] else now + (ends[1] - ends[0]),
    "update": operator.or_,
    "set": lambda _, new: new,
    "replace": lambda _, new: new,
}


@dataclass(frozen=True)
class _Field:
    """One field of a state: how it is stored, copied and combined."""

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

    def is_shared_with(self, inner: "StateSchema | None") -> bool:
        """Whether a subgraph with that state works on this one."""
        return inner is None or inner.kind is self.kind

    def initial(self) -> dict[str, Any]:
        state = self.kind()
        return {name: getattr(state, name) for name in self.fields}

    def edit_schema(self) -> dict[str, Any]:
        """`Approve(arguments=...)` replaces any of the fields."""
        optional: dict[str, Any] = {name: (each.codec.annotation, None) for name, each in self.fields.items()}
        schema: dict[str, Any] = create_model(self.kind.__name__, **optional).model_json_schema()
        return schema | {"additionalProperties": False}

    def parse(self, edit: Mapping[str, Any]) -> dict[str, Any]:
        """A person's edit, or InvalidAnswer."""
        values = {}
        for name in edit.keys() & self.fields.keys():
            try:
                values[name] = self.fields[name].codec.load(edit[name])
            except ValidationError as error:
                raise InvalidAnswer(f"{name}: {explain(error)}") from None
        return values

    def dump(self, values: Mapping[str, Any], frame: Frame) -> dict[str, Any]:
        return {name: frame.env.recorder.dump(self.fields[name].codec, value) for name, value in values.items()}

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


@dataclass
class GraphState:
    """One invocation's state. A graph with none of its own works on `outer`, the view of the node around it."""

    schema: StateSchema | None
    values: dict[str, Any]
    outer: StateView | None = None
    _version: int = 0
    _written: dict[str, tuple[int, str]] = field(default_factory=dict)
    _pending: dict[str, tuple[int, Changes]] = field(default_factory=dict)
    # In a DAG, the values at each version.
    _versions: list[dict[str, Any]] = field(default_factory=list)
    applied: set[str] = field(default_factory=set)
    # Whether a person's edit has been applied in this round. A replay applies it again, so no snapshot may hold it.
    mid_round: bool = False

    @classmethod
    def within(cls, schema: StateSchema | None, frame: Frame) -> "GraphState":
        outer = frame.state
        if isinstance(outer, StateView) and outer._schema.is_shared_with(schema):
            outer._assign_edits()
            return cls(outer._schema, {**outer._base, **outer._copies}, outer)
        return cls(schema, schema.initial() if schema else {})

    def lend(self, step: Step[Any], component: Runnable[Any, Any]) -> Step[Any]:
        """A component's step, made to work on this state."""
        if self.schema is None:
            return step
        version, intent = None, step.intent
        if component.lends_state and self._versions:
            # Its recorded steps were made on the state that it first saw, so every later entry must see that too.
            earlier = step.frame.scope.records.intents.get(step.frame.address)
            version = earlier.read(Started).state_version if earlier else None
            intent = replace(intent, state_version=(version := self._version if version is None else version))
        recovery = _LostEdits(component.name, state=self) if component.edits_state else step.recovery
        return step._replace(work=partial(self.edited_by, step.work, version=version), intent=intent, recovery=recovery)

    async def edited_by(self, work: Work[Any], frame: Frame, version: int | None = None) -> Any:
        """Run a step's work on a private view. What it changed commits with its outcome."""
        version, values = (self._version, self.values) if version is None else (version, self._versions[version])
        view = StateView(self.schema, values) if self.schema else None
        output = await frame._replace(state=view).run(work)
        frame.scope.outcome.done.state = _edit_of(view, version, frame) if view else None
        return output

    def ask_for_edit(self, frame: Frame, key: str, before: list[str], after: list[str]) -> tuple[dict[str, Any], Asked]:
        """Pause at a breakpoint. Return the fields that a person gave, as data, and what that person was shown."""
        schema = self.schema
        info = {"before": before, "after": after, "state": schema.dump(self.values, frame) if schema else {}}
        fits, subject = (schema.edit_schema(), schema.kind.__name__) if schema else (_NO_EDITS, "")

        def accept(answer: Answer, raised: InterruptRecord) -> tuple[dict[str, Any], Asked]:
            edit = (answer.arguments if isinstance(answer, Approve) else None) or {}
            # If the type has changed since, the edit is not at fault, and loading it reports that.
            if schema and raised.asked.schema == fits:
                schema.parse(edit)
            return edit, raised.asked

        return ask(frame, Asked(key, "breakpoint", info, fits, subject, state=self._version), accept)

    def stage(self, node: str, edit: StateEdit | None, frame: Frame) -> None:
        if edit is None or frame.address in self.applied:
            return
        if self.schema is None:
            raise frame.misfit("the run changed a state that the graph no longer has")
        self._pending[node] = edit.version, _converted(edit.changes, partial(self.schema.load, frame=frame))

    def replay_in_journal_order(self, frame: Frame) -> None:
        """In a DAG, changes apply as nodes finish. Only the journal knows in which order that was."""
        self._versions.append(dict(self.values))
        for record in list(frame.scope.records.latest.values()):
            if record.phase == "done" and record.round:
                self.stage(record.address, record.read(Done).state, frame)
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
                clash = f"{writer!r} and {node!r} both changed the state's field {name!r} at once"
                example = f"{name}: Annotated[list[str], operator.add]"
                fix = "only add to it" if reducer else f"give it a reducer, as in {example}"
                raise DefinitionError(f"{clash}: {fix}.")
            if operation != "reduce":
                self.values[name] = _OPERATIONS[operation](self.values[name], value)
            else:
                # A reducer may edit its arguments, which steps under way still read.
                self.values[name] = reduce(reducer or _OPERATIONS["set"], deepcopy(value), deepcopy(self.values[name]))
            self._written[name] = self._version, node
            if self.outer:
                self.outer._take_over(name, operation, value, self.values[name])
        if self._versions:
            self._versions.append(dict(self.values))

    def dump(self) -> Any:
        # What an outer view holds comes back only by replaying every step that changed it.
        if self.outer or self.mid_round:
            return None
        fields = self.schema.fields if self.schema else {}
        return [self._version, {name: fields[name].codec.dump(value) for name, value in self.values.items()}]

    def restore(self, data: Any, frame: Frame) -> None:
        self._version, values = data
        if values and self.schema is None:
            raise frame.misfit("the run has a state that the graph no longer has")
        self.values |= self.schema.load(values, frame) if self.schema else {}

    def override(self, data: Mapping[str, Any]) -> StateEdit:
        """A person's edit, which goes past reducers."""
        return StateEdit(self._version, {name: ("replace", value) for name, value in data.items()})


@dataclass(frozen=True, kw_only=True)
class _LostEdits(Recovery):
    """The recovery of a node that may have changed the state. Whoever supplies its result must supply those changes."""

    state: GraphState

    def state_edit(self, frame: Frame, key: str) -> StateEdit | None:
        schema = self.state.schema
        assert schema is not None
        edit, shown = self.state.ask_for_edit(frame, f"{key}/state", [], [self.subject])
        # The edit is taken as the step's own, on the state that was shown, so that its siblings' edits still count.
        view = StateView(schema, schema.load(shown.info["state"], frame))
        for name, value in schema.load(edit, frame).items():
            setattr(view, name, value)
        return _edit_of(view, shown.state, frame)


def _edit_of(view: StateView, version: int, frame: Frame) -> StateEdit | None:
    """What a step's outcome records of its edits to the state as it was at `version`."""
    changes = view._changes()
    return StateEdit(version, _converted(changes, partial(view._schema.dump, frame=frame))) if changes else None


def _converted(changes: Changes, convert: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Changes:
    converted: Changes = {}
    for name, (operation, value) in changes.items():
        many = operation in ("reduce", "move")
        values = [convert({name: each})[name] for each in (value if many else [value])]
        converted[name] = operation, values if many else values[0]
    return converted
