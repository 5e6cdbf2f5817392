"""The results, as a Markdown table."""

from statistics import median

from benchmarks.systems import BASELINE, SYSTEMS
from benchmarks.targets import TARGETS, Figures, Target, ratio
from benchmarks.workloads import WORKLOADS

_UNITS: dict[str, str] = {name: workload.unit for name, workload in WORKLOADS.items()}
_UNITS |= {
    "slow-model-runs": "at once",
    "job-rows": "rows",
    "job-memory": "MB",
    "job-memory-short": "MB at a tenth of the rows",
    "job-speed": "rows/s",
    "job-runner-cpu": "ms a row",
    "react-runner-cpu": "ms a run",
    "cold-start": "s",
    "ray-init": "s",
}
FULL_SIZE = {
    "slow-model": ("slow-model-runs", WORKLOADS["slow-model"].concurrency),
    "job-memory": ("job-rows", 100_000),
}


def table(figures: Figures) -> str:
    systems = [system for system in SYSTEMS if any(system in row for row in figures.values())]
    rows = [["measure", *systems, "judged", "Required", "Goal"], ["---"] * (len(systems) + 4)]
    for measure in filter(figures.__contains__, _UNITS):
        cells = [f"{measure}, {_UNITS[measure]}", *(_cell(figures[measure], system) for system in systems)]
        verdicts = [_verdict(target, figures) for target in TARGETS if target.measure == measure]
        for verdict in list(filter(None, verdicts)) or [["", "", ""]]:
            rows.append(cells + verdict)
            cells = [""] * len(cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def _cell(by_system: dict[str, list[float]], system: str) -> str:
    if system not in by_system:
        return ""
    text = number(median(by_system[system]))
    if system == BASELINE or BASELINE not in by_system:
        return text
    return f"{text} ({number(ratio(by_system[system], by_system[BASELINE]))}x)"


def _verdict(target: Target, figures: Figures) -> list[str]:
    if (value := target.value(figures)) is None:
        return []
    divisor = "" if target.over == 1 else f" ÷ {target.over}"
    cells = [f"{target.system}{divisor}: {number(value)}"]
    if target.measure in FULL_SIZE:
        size, full = FULL_SIZE[target.measure]
        if figures[size][target.system][0] < full:
            return [*cells, "not at full size", ""]
    for bound in (target.required, target.goal):
        outcome = "met" if bound and target.meets(value, bound) else "MISSED"
        cells.append(f"{'≤' if target.at_most else '≥'} {bound:g}: {outcome}" if bound else "")
    return cells
