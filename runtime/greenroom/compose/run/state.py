"""One invocation's state. What a step changed commits with its record, and is applied from there."""

import operator
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

from greenroom.compose.run.state_view import Changes, Reducer, StateSchema, StateView
from greenroom.compose.runnable import Runnable
from greenroom.core.frame import Frame, Work
from greenroom.core.journal.inbox import Answer, InterruptRecord
from greenroom.core.journal.records import Asked, Done, Started, StateEdit
from greenroom.core.steps.interrupts import ask
from greenroom.core.steps.step import Recovery, Step
from greenroom.schema.errors import DefinitionError
from greenroom.schema.interrupts import Approve

_NO_EDITS = {"type": "object", "additionalProperties": False}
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
        info = {"before": before, "after": after, "state": _recorded(schema, frame, self.values) if schema else {}}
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
                fix = (
                    "only add to it"
                    if reducer
                    else f"give it a reducer, as in {name}: Annotated[list[str], operator.add]"
                )
                raise DefinitionError(
                    f"{writer!r} and {node!r} both changed the state's field {name!r} at once: {fix}."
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
    return StateEdit(version, _converted(changes, partial(_recorded, view._schema, frame))) if changes else None


def _recorded(schema: StateSchema, frame: Frame, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: frame.env.recorder.dump(schema.fields[name].codec, value) for name, value in values.items()}


def _converted(changes: Changes, convert: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Changes:
    converted: Changes = {}
    for name, (operation, value) in changes.items():
        many = operation in ("reduce", "move")
        values = [convert({name: each})[name] for each in (value if many else [value])]
        converted[name] = operation, values if many else values[0]
    return converted
