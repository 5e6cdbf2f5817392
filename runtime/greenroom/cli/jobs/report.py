"""A job's report, as a table."""

from rich.table import Column, Table
from rich.text import Text

from greenroom.cli.screen import Screen
from greenroom.cli.wording import counted, one_line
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
    table = Table(Column(Text(one_line(by or "").upper())), "SCORE", box=None, pad_edge=False, header_style="dim")
    passes = [f"PASS{sign}{k}" for k in ks for sign in "@^"]
    for heading in "MEAN", "STDERR", *passes, "ROWS", "SAMPLES", "UNSCORED", "FAILED":
        table.add_column(heading, justify="right")
    for label, group in [("all", report), *report.groups.items()]:
        shown, apart = Text(one_line(label) or "(none)"), (f"{group.unscored:,}", f"{group.failed:,}")
        for name, score in group.scores.items():
            figures = score.mean, score.stderr, *(each.get(k) for k in ks for each in (score.pass_at, score.pass_all))
            cells = ("-" if figure is None else f"{figure:.3f}" for figure in figures)
            table.add_row(shown, Text(one_line(name)), *cells, f"{score.rows:,}", f"{score.samples:,}", *apart)
        if not group.scores:
            table.add_row(shown, *["-"] * (3 + len(passes)), "0", "0", *apart)
    # No figure is clipped to fit.
    screen.results.width = 4096
    screen.results.print(table)
