"""A segment of a run as a tree of timed steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from greenroom.core.addresses import name_of
from greenroom.core.codec import TOOL_RESULT
from greenroom.core.journal.records import OUTCOMES, Body, Created, Done, Ended, Record, Started, error_in
from greenroom.runner.client.events import RunSegment
from greenroom.schema.errors import Failure
from greenroom.schema.events import StepKind
from greenroom.schema.usage import Usage

_ENDINGS = {"completed": "done", "paused": "paused", "failed": "failed", "cancelled": "stopped"}


@dataclass
class TimedStep:
    """One attempt. `intent` and `result` are the bodies of its first and last records."""

    kind: StepKind
    name: str
    address: str
    start: float
    intent: Started = field(default_factory=Started)
    end: float = 0.0
    outcome: str = "lost"
    result: Body | None = None
    error: Failure | None = None
    usage: Usage = field(default_factory=Usage)
    # For a run: whether its root is an agent.
    is_agent: bool = False
    children: list["TimedStep"] = field(default_factory=list)

    @property
    def answered_by(self) -> str | None:
        """The model whose reply a model step gave, if a Failover chose it."""
        return self.result.model if isinstance(self.result, Done) else None

    def walk(self) -> Iterator["TimedStep"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def finish(self, record: Record) -> None:
        self.end, self.outcome, self.result = record.at, record.phase, (body := record.body)
        self.error = error_in(body)
        if isinstance(body, Ended):
            self.outcome = _ENDINGS[body.status]
        if self.kind == "model" and record.usage:
            self.usage = Usage.of(record.usage.counts)
        if self.kind == "tool" and isinstance(body, Done) and TOOL_RESULT.load(body.value).is_error:
            self.outcome, self.error = "failed", self.error or Failure("tool", "The tool returned an error.")


def timeline(run_segment: RunSegment) -> TimedStep:
    """The root. Every step lies within its parent's time."""
    about, (*records, ending) = run_segment.created.read(Created), run_segment.records
    if about.forked_from:
        # What a fork inherits was done, and counted, in the original.
        records = [each for each in records if each.at >= run_segment.created.at]
    root = TimedStep("run", run_segment.row.root, ending.address, (records[0] if records else ending).at)
    root.is_agent = about.kind == "agent"
    latest, running = {root.address: root}, set[str]()
    for record in records:
        if record.kind in ("run", "decision") or record.phase not in ("started", *OUTCOMES):
            continue
        address = record.address
        # A step that holds others goes on after a crash, with the children that survived it.
        if address not in running or (record.phase == "started" and not latest[address].children):
            if address in running:
                latest[address].end = record.at
            step = TimedStep(record.kind, name_of(address), address, record.at)
            step.intent = record.read(Started) if record.phase == "started" else Started()
            _parent_of(address, latest).children.append(step)
            latest[address] = step
            running.add(address)
        if record.phase != "started":
            latest[address].finish(record)
            running.remove(address)
    root.finish(ending)
    _enclose(root, root.end)
    return root


def _parent_of(address: str, latest: dict[str, TimedStep]) -> TimedStep:
    while (address := address.rpartition("/")[0]) and address not in latest:
        pass
    return latest[address] if address else next(iter(latest.values()))


def _enclose(step: TimedStep, latest_end: float) -> None:
    step.end = max(step.start, step.end or latest_end)
    for child in step.children:
        _enclose(child, step.end)
        step.start, step.end = min(step.start, child.start), max(step.end, child.end)
    if step.kind == "tool" and (agent := _agent_inside(step)):
        inside = TimedStep("agent", agent, step.address, step.start, end=step.end, children=step.children)
        inside.outcome, inside.error, step.children = step.outcome, step.error, [inside]


def _agent_inside(tool: TimedStep) -> str | None:
    """An AgentTool's agent has no record of its own, but its model calls name it."""
    calls = (each for each in tool.children if each.intent.role == "reply")
    return next((each.intent.speaker for each in calls), None)
