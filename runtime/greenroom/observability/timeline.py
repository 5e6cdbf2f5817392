"""The records of runs at work, as timed steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from greenroom.core.addresses import name_of
from greenroom.core.codec import TOOL_RESULT
from greenroom.core.journal.records import OUTCOMES, Asked, Body, Created, Done, Ended, Record, Started, Wait, error_in
from greenroom.core.tracing import RunTrace
from greenroom.runner.client.monitor import NewRecords
from greenroom.schema.errors import Failure
from greenroom.schema.events import StepKind
from greenroom.schema.usage import Usage

_ENDINGS = {"completed": "done", "paused": "paused", "waiting": "paused", "failed": "failed", "cancelled": "stopped"}


@dataclass
class TimedStep:
    """One attempt. `intent` and `result` are the bodies of its first and last records."""

    kind: StepKind
    name: str
    address: str
    start: float
    span_id: int
    parent: "TimedStep | None" = None
    intent: Started = field(default_factory=Started)
    end: float = 0.0
    outcome: str = "lost"
    result: Body | None = None
    error: Failure | None = None
    usage: Usage = field(default_factory=Usage)
    # For a run: whether its root is an agent.
    is_agent: bool = False
    # The class of the first model that was called in it.
    model_type: str | None = None
    # For a tool: the agent that it turned out to hold, which has no record of its own.
    agent: "TimedStep | None" = None
    # The waits that it began, each with its time.
    waits: list[tuple[float, Wait]] = field(default_factory=list)

    @property
    def answered_by(self) -> str | None:
        """The model whose reply a model step gave, if a Failover chose it."""
        return self.result.model if isinstance(self.result, Done) else None

    def finish(self, record: Record) -> None:
        self.end, self.outcome, self.result = record.at, record.phase, (body := record.body)
        self.error = error_in(body)
        if isinstance(body, Ended):
            self.outcome = _ENDINGS[body.status]
        if self.kind == "model" and record.usage:
            self.usage = Usage.of(record.usage.counts)
        if self.kind == "tool" and isinstance(body, Done) and TOOL_RESULT.load(body.value).is_error:
            self.outcome, self.error = "failed", self.error or Failure("tool", "The tool returned an error.")


class Timeline:
    """One run from a start or resume to its next ending. It holds only the steps that are under way."""

    def __init__(self, new: NewRecords) -> None:
        about, self._created_at = new.created.read(Created), new.created.at
        self.trace, self._is_fork = RunTrace(about.salt, about.traceparent, new.row.cursor), bool(about.forked_from)
        address = new.created.address
        self._root = TimedStep("run", name_of(address), address, 0, self.trace.span_id(address))
        self._root.is_agent = about.kind == "agent"
        self._running: dict[str, TimedStep] = {}

    def ended_steps(self, new: NewRecords) -> Iterator[TimedStep]:
        """The steps that these records end, children first."""
        for record in new.records:
            # What a fork inherits was done, and counted, in the original.
            if not (self._is_fork and record.at < self._created_at):
                steps = list(self._read(record))
                yield from steps if record.seq > new.known else ()

    def _read(self, record: Record) -> Iterator[TimedStep]:
        root, address = self._root, record.address
        root.start = root.start or record.at
        if record.phase == "ended":
            for lost in reversed(list(self._running)):
                yield from self._end(lost, record.at)
            root.finish(record)
            yield root
        elif record.phase == "interrupt" and (wait := record.read(Asked).wait) and not wait.is_instant:
            while address and address not in self._running:
                address = address.rpartition("/")[0]
            self._running.get(address, root).waits.append((record.at, wait))
        elif record.kind in ("run", "decision"):
            return
        elif record.phase == "started":
            if address in self._running:
                yield from self._end(address, record.at)
            self._begin(record, record.read(Started), self.trace.span_id(address, record.attempt))
        elif record.phase in OUTCOMES:
            if address not in self._running:
                # A person's ruling on an attempt that has had its span already.
                self._begin(record, Started(), self.trace.span_id(address, "ruling", record.seq))
            self._running[address].finish(record)
            yield from self._end(address, record.at)

    def _begin(self, record: Record, intent: Started, span_id: int) -> None:
        above = record.address
        while (above := above.rpartition("/")[0]) and above not in self._running:
            pass
        parent = self._running.get(above, self._root)
        if parent.kind == "tool" and not parent.agent and (intent.role == "reply" or intent.tool):
            name = intent.speaker or (record.usage and record.usage.agent) or parent.name
            parent.agent = TimedStep(
                "agent", name, above, parent.start, self.trace.span_id(above, parent.span_id), parent
            )
        step = TimedStep(record.kind, name_of(record.address), record.address, record.at, span_id, intent=intent)
        step.parent, self._running[record.address] = parent.agent or parent, step
        around: TimedStep | None = step
        while intent.model_type and around and not around.model_type:
            around.model_type, around = intent.model_type, around.parent

    def _end(self, address: str, at: float) -> Iterator[TimedStep]:
        step = self._running.pop(address)
        step.end = at
        if step.agent:
            yield replace(step.agent, end=at, outcome=step.outcome, error=step.error)
        yield step


class Timelines:
    """One observer's timeline of each run that is at work."""

    def __init__(self) -> None:
        self._timelines: dict[tuple[int, str, str], Timeline] = {}

    def of(self, new: NewRecords) -> Timeline:
        key = new.row.key, new.row.tenant, new.row.run_id
        earlier = self._timelines.pop(key, None)
        timeline = Timeline(new) if new.is_first or earlier is None else earlier
        if not new.is_last:
            self._timelines[key] = timeline
        return timeline
