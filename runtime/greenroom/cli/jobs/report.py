"""A job's report, and a comparison of two jobs, as tables."""

from rich.table import Column, Table
from rich.text import Text

from greenroom.cli.screen import Screen
from greenroom.cli.wording import counted, one_line
from greenroom.jobs.compare import Comparison, change
from greenroom.jobs.report import JobReport
from greenroom.schema.usage import Usage


def _spent(usage: Usage) -> str:
    return counted(usage.tokens, "token") + ("" if usage.cost is None else f" (${usage.cost:,.4f})")


def show_report(screen: Screen, report: JobReport, by: str | None = None) -> None:
    counts = f"{report.scored:,} scored · {report.unscored:,} unscored · {report.failed:,} failed"
    spent = f"{_spent(report.usage)}, and {_spent(report.scoring_usage)} to score"
    screen.write(f"{counts} · {report.unfinished:,} unfinished · {spent}")
    if not (report.scores or report.groups):
        return
    most = max((len(score.pass_at) for score in report.scores.values()), default=0)
    ks = [k for k in range(2, most + 1) if k == most or k.bit_count() == 1]
    passes = [f"PASS{sign}{k}" for k in ks for sign in "@^"]
    headings = ["MEAN", "STDERR", *passes, "ROWS", "SAMPLES", "UNSCORED", "FAILED"]
    table = _table([one_line(by or "").upper(), "SCORE"], headings)
    for label, group in [("all", report), *report.groups.items()]:
        shown, apart = Text(one_line(label) or "(none)"), (f"{group.unscored:,}", f"{group.failed:,}")
        for name, score in group.scores.items():
            figures = score.mean, score.stderr, *(each.get(k) for k in ks for each in (score.pass_at, score.pass_all))
            cells = ("-" if figure is None else f"{figure:.3f}" for figure in figures)
            table.add_row(shown, Text(one_line(name)), *cells, f"{score.rows:,}", f"{score.samples:,}", *apart)
        if not group.scores:
            table.add_row(shown, *["-"] * (3 + len(passes)), "0", "0", *apart)
    _show(screen, table)


def show_comparison(screen: Screen, comparison: Comparison, limit: int) -> None:
    jobs = one_line(comparison.a), one_line(comparison.b)
    table = _table(["SCORE"], [*jobs, "DIFFERENCE", "95% INTERVAL", "ROWS", "HIGHER", "LOWER", "UNPAIRED"])
    changed, unlisted = _table(["ROW", "SCORE"], [*jobs, "DIFFERENCE"]), 0
    for name, score in comparison.scores.items():
        interval = "{:+.3f} to {:+.3f}".format(*score.interval) if score.interval else "-"
        counts = (f"{count:,}" for count in (score.rows, score.higher, score.lower, score.unpaired))
        table.add_row(Text(one_line(name)), *_pair(score.mean_a, score.mean_b), interval, *counts)
        paired = [(row.key, row.a[name], row.b[name]) for row in comparison.rows if name in row.a and name in row.b]
        moved = sorted((row for row in paired if change(*row[1:])), key=lambda row: -abs(change(*row[1:])))
        for key, a, b in moved[:limit]:
            changed.add_row(Text(one_line(key)), Text(one_line(name)), *_pair(a, b))
        unlisted += len(moved[limit:])
    _show(screen, table)
    if changed.rows:
        screen.write("")
        _show(screen, changed)
    if unlisted:
        screen.note(f"There are {unlisted:,} more changes: raise --limit.")


def _pair(a: float, b: float) -> list[str]:
    return [f"{a:.3f}", f"{b:.3f}", f"{change(a, b):+.3f}"]


def _table(labels: list[str], figures: list[str]) -> Table:
    columns = [*(Column(Text(each)) for each in labels), *(Column(Text(each), justify="right") for each in figures)]
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def _show(screen: Screen, table: Table) -> None:
    # No figure is clipped to fit.
    screen.results.width = 4096
    screen.results.print(table)
