"""The results, as a Markdown table."""

from statistics import median

from benchmarks.systems import SYSTEMS
from benchmarks.targets import FURTHER_TARGETS, TARGETS, Figures, Target
from benchmarks.workloads import BY_PRODUCTS, WORKLOADS

_UNITS: dict[str, str] = {name: workload.unit for name, workload in WORKLOADS.items()}
_UNITS |= {name: unit for name, (_, unit) in BY_PRODUCTS.items()}


def table(figures: Figures, is_full_size: bool) -> str:
    systems = [system for system in SYSTEMS if any(system in row for row in figures.values())]
    rows = [["measure", *systems, "judged", "Required", "Goal"], ["---"] * (len(systems) + 4)]
    for measure in filter(figures.__contains__, _UNITS):
        by_system = figures[measure]
        cells = [f"{measure}, {_UNITS[measure]}"]
        cells += [number(median(by_system[system])) if system in by_system else "" for system in systems]
        targets = [target for target in TARGETS + FURTHER_TARGETS if target.measure == measure]
        verdicts = [_verdict(target, figures, is_full_size) for target in targets]
        for verdict in list(filter(None, verdicts)) or [["", "", ""]]:
            rows.append(cells + verdict)
            cells = [""] * len(cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def _verdict(target: Target, figures: Figures, is_full_size: bool) -> list[str]:
    if (value := target.value(figures)) is None:
        return []
    divisor = "" if target.over == 1 else f" ÷ {target.over}"
    cells = [f"{target.system}{divisor}: {number(value)}"]
    if not is_full_size:
        return [*cells, "not at full size", ""]
    for bound in (target.required, target.goal):
        outcome = "met" if bound and target.meets(value, bound) else "MISSED"
        cells.append(f"{'≤' if target.at_most else '≥'} {bound:g}: {outcome}" if bound else "")
    return cells
