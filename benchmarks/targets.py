"""What Greenroom has to reach, and what it aims for."""

from dataclasses import dataclass
from statistics import median

from benchmarks.systems import SYSTEMS
from benchmarks.workloads import SLOW

Figures = dict[str, dict[str, list[float]]]
"""By measure, then system: one figure for each round."""


def ratio(ours: list[float], theirs: list[float]) -> float:
    """A machine's speed drifts, so each ratio is taken within its round."""
    return median(a / b for a, b in zip(ours, theirs, strict=False))


@dataclass(frozen=True)
class Target:
    """A system's figure is divided by `over`: another system's, another measure of its own, or a number."""

    measure: str
    required: float
    goal: float | None
    over: str | float
    at_most: bool = False
    system: str = "greenroom"

    @property
    def needs(self) -> list[tuple[str, str]]:
        """The measure and the system of each figure in it."""
        if not isinstance(self.over, str):
            return [(self.measure, self.system)]
        divisor = (self.measure, self.over) if self.over in SYSTEMS else (self.over, self.system)
        return [(self.measure, self.system), divisor]

    def value(self, figures: Figures) -> float | None:
        found = [figures.get(measure, {}).get(system, []) for measure, system in self.needs]
        if not all(found):
            return None
        return ratio(*found) if isinstance(self.over, str) else median(found[0]) / self.over

    def meets(self, value: float, bound: float) -> bool:
        return value <= bound if self.at_most else value >= bound


TARGETS = [
    Target("react", 4, 7, "dbos"),
    Target("deep", 5, 7, "dbos"),
    Target("react", 10, 20, "langgraph"),
    Target("deep", 10, 20, "langgraph"),
    Target("stream", 25, 40, "langgraph"),
    Target("job-speed", 1.6, 3, "ray-data"),
    Target("timed-tool", 0.8, 1, "slow-tool"),
    Target("long-session", 3, 1.2, "bare", at_most=True),
    Target("deep-agent-cpu", 1.25, 1.1, "react-cpu", at_most=True),
    Target("redact-cpu", 1.2, 1.1, "react-cpu", at_most=True),
    Target("rest-cpu", 1.2, 1.1, "react-cpu", at_most=True),
    Target("paced-words", 2.5, 1.7, "bare", at_most=True),
    Target("specialists", 2.2, 1.5, "cold-start", at_most=True),
    Target("specialists-memory", 1200, 800, 1, at_most=True),
    Target("command", 2.5, 1.3, "greenroom-local", at_most=True),
    Target("graph-idempotent", 6, 15, "langgraph", system="greenroom-local"),
    Target("storage", 900, 450, 1, at_most=True),
]
# These are judged too when they are measured, but `--required` leaves them out to save time.
FURTHER_TARGETS = [
    Target("react-alone", 0.9, 0.4, "langgraph", at_most=True),
    Target("react-alone", 0.35, 0.2, "langgraph", at_most=True, system="greenroom-local"),
    Target("stream-nested", 10, 20, "langgraph"),
    Target("graph", 8, 20, "langgraph", system="greenroom-local"),
    Target("graph-stored", 2, 5, "langgraph", system="greenroom-local"),
    # The bare commits alone. Where they miss the chain's target, nothing that makes them can meet it.
    Target("graph-idempotent", 6, 15, "langgraph", system="bare"),
    Target("storage", 12, None, "storage-short", at_most=True),
    Target("slow-model", 1.3, 1.05, SLOW.delay * SLOW.model_calls, at_most=True),
    Target("job-memory", 1.2, 1.0, "job-memory-short", at_most=True),
    Target("cold-start", 2.2, 1.4, "ray-init", at_most=True),
]
