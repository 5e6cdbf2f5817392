"""What Greenroom has to reach, and what it aims for."""

from dataclasses import dataclass
from statistics import median

from benchmarks.systems import BASELINE
from benchmarks.workloads import SLOW

Figures = dict[str, dict[str, list[float]]]
"""By measure, then system: one figure for each round."""


def ratio(ours: list[float], theirs: list[float]) -> float:
    """A machine's speed drifts, so each ratio is taken within its round."""
    return median(a / b for a, b in zip(ours, theirs, strict=False))


@dataclass(frozen=True)
class Target:
    """A system's figure is divided by `over`: the baseline's, another measure of its own, or a number."""

    measure: str
    required: float
    goal: float | None
    over: str | float = BASELINE
    at_most: bool = False
    system: str = "greenroom"

    def value(self, figures: Figures) -> float | None:
        ours = figures.get(self.measure, {}).get(self.system)
        if not isinstance(self.over, str):
            return median(ours) / self.over if ours else None
        measure, system = (self.measure, BASELINE) if self.over == BASELINE else (self.over, self.system)
        theirs = figures.get(measure, {}).get(system)
        return ratio(ours, theirs) if ours and theirs else None

    def meets(self, value: float, bound: float) -> bool:
        return value <= bound if self.at_most else value >= bound


TARGETS = [
    Target("react-alone", 0.9, 0.4, at_most=True),
    Target("react-alone", 0.35, 0.2, at_most=True, system="greenroom-local"),
    Target("react", 6, 10),
    Target("deep", 6, 10),
    Target("stream", 10, 20),
    Target("stream-nested", 10, 20),
    Target("graph", 8, 20, system="greenroom-local"),
    Target("graph-stored", 2, 5, system="greenroom-local"),
    Target("storage", 1000, 450, over=1, at_most=True),
    Target("storage", 12, None, over="storage-short", at_most=True),
    Target("slow-model", 1.3, 1.05, over=SLOW.delay * SLOW.model_calls, at_most=True),
    Target("job-memory", 1.2, 1.0, over="job-memory-short", at_most=True),
    Target("cold-start", 2.2, 1.4, over="ray-init", at_most=True),
]
