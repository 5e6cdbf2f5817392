"""The results, as a Markdown table."""

from statistics import median

from benchmarks.systems import BASELINE
from benchmarks.workloads import WORKLOADS

Figures = dict[str, dict[str, list[float]]]
"""By workload, then system: one figure for each round."""


def table(figures: Figures, systems: list[str]) -> str:
    rows = [["workload", *systems], ["---"] * (len(systems) + 1)]
    for workload, by_system in figures.items():
        cells = [_cell(by_system, system) for system in systems]
        rows.append([f"{workload}, {WORKLOADS[workload].unit}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(by_system: dict[str, list[float]], system: str) -> str:
    if system not in by_system:
        return ""
    figure = median(by_system[system])
    text = f"{figure:,.0f}" if figure >= 100 else f"{figure:.1f}"
    if system == BASELINE or BASELINE not in by_system:
        return text
    # A machine's speed drifts, so each ratio is taken within its round.
    ratio = median(ours / theirs for ours, theirs in zip(by_system[system], by_system[BASELINE], strict=True))
    return f"{text} ({ratio:.3g}x)"
