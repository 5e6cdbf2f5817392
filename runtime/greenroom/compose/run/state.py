"""One invocation's state. What a step changed commits with its record, and is applied from there."""

import operator
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

from greenroom.compose.run.state_view import Changes, Reducer, StateSchema, StateView
from greenroom.compose.runnable import Runnable
from greenroom.core.frame import Frame
from greenroom.core.steps.attempts import Work
from greenroom.core.steps.interrupts import answer_to, raise_interrupt
from greenroom.core.steps.step import Step
from greenroom.schema.errors import DefinitionError

_OPERATIONS: dict[str, Reducer] = {
    "add": operator.add,
    "move": lambda now, ends: ends[1] if now == ends[0] else now + (ends[1] - ends[0]),
    "update": operator.or_,
    "set": lambda _, new: new,
    "replace": lambda _, new: new,
}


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
        if isinstance(outer, StateView) and (schema is None or schema.kind is outer._schema.kind):
            outer._assign_edits()
            return cls(outer._schema, {**outer._base, **outer._copies}, outer)
        return cls(schema, schema.initial() if schema else {})

    def lend(self, step: Step[Any], component: Runnable[Any, Any]) -> None:
        """Let a component's step work on this state."""
        if self.schema is None:
            return
        version = None
        if component.lends_state and self._versions:
            # Its recorded steps were made on the state that it first saw, so every later entry must see that too.
            earlier = step.frame.scope.intents.get(step.frame.address)
            version = earlier.read().get("version", self._version) if earlier else self._version
            step.about = {"version": version}
        step.work = partial(self.edited_by, step.work, version=version)
        if component.edits_state:
            step.completion_notes = partial(self._ask_for_lost_edits, self.schema, component.name, step.frame)

    def _ask_for_lost_edits(self, schema: StateSchema, node: str, frame: Frame, key: str) -> dict[str, Any]:
        """Whoever supplies a lost node's result must also say what it did to the state."""
        info = {"before": [], "after": [node], "state": schema.dump(self.values)}
        raised = raise_interrupt(frame, f"{key}/state", "breakpoint", info, schema.edit_schema(), state=self._version)
        edit, shown = answer_to(frame, raised)["arguments"] or {}, raised.record.read()
        # The edit is taken as the step's own, on the state that was shown, so that its siblings' edits still count.
        view = StateView(schema, schema.load(shown["info"]["state"], frame))
        for name, value in schema.load(edit, frame).items():
            setattr(view, name, value)
        return _notes_on(view, shown["state"], frame)

    async def edited_by(self, work: Work[Any], frame: Frame, version: int | None = None) -> Any:
        """Run a step's work on a private view. What it changed goes in the notes that commit with its outcome."""
        version, values = (self._version, self.values) if version is None else (version, self._versions[version])
        frame.state = view = self.schema and StateView(self.schema, values)
        output = await work(frame)
        if view:
            frame.scope.notes |= _notes_on(view, version, frame)
        return output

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
        self._versions.append(dict(self.values))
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
        if self._versions:
            self._versions.append(dict(self.values))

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


def _notes_on(view: StateView, version: int, frame: Frame) -> dict[str, Any]:
    """What a step's outcome records of its edits to the state as it was at `version`."""
    if not (changes := view._changes()):
        return {}
    schema, redactor = view._schema, frame.env.redactor

    def dump(values: Mapping[str, Any]) -> dict[str, Any]:
        return schema.dump({name: redactor.value(schema.fields[name].codec, value) for name, value in values.items()})

    return {"state": [version, _converted(changes, dump) if frame.env.journal else changes]}


def _converted(changes: Changes, convert: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Changes:
    converted: Changes = {}
    for name, (operation, value) in changes.items():
        many = operation in ("reduce", "move")
        values = [convert({name: each})[name] for each in (value if many else [value])]
        converted[name] = operation, values if many else values[0]
    return converted
