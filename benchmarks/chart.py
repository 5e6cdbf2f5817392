"""The speeds, as an SVG bar chart. Each workload has a linear scale of its own, from zero."""

from statistics import median

from benchmarks.report import number
from benchmarks.systems import SYSTEMS
from benchmarks.targets import Figures

_PANELS = {
    "react": "Ten tool turns, 50 at once (runs/s)",
    "deep": "Four sub-agents, 50 at once (runs/s)",
    "stream": "One long streamed answer (words/s)",
    "graph-stored": "A chain of 100 nodes on SQLite (nodes/s)",
}
_WIDTH, _BARS_AT, _LONGEST, _LINE = 720, 200, 440, 20


def chart(figures: Figures) -> str:
    shapes, y = ['<text x="16" y="24">Longer is better. Blue and dark grey save every step.</text>'], 24
    for measure in filter(figures.__contains__, _PANELS):
        y += 2 * _LINE
        shapes.append(f'<text x="16" y="{y}" font-weight="bold">{_PANELS[measure]}</text>')
        medians = {system: median(figures[measure][system]) for system in SYSTEMS if system in figures[measure]}
        for system, figure in medians.items():
            y += _LINE
            length, stores = _LONGEST * figure / max(medians.values()), SYSTEMS[system].has_store
            colour = "#1f6fb2" if system.startswith("greenroom") else "#555" if stores else "#bbb"
            shapes += [
                f'<text x="{_BARS_AT - 8}" y="{y}" text-anchor="end">{system}{"" if stores else ", no store"}</text>',
                f'<rect x="{_BARS_AT}" y="{y - 12}" width="{length:.1f}" height="15" fill="{colour}"/>',
                f'<text x="{_BARS_AT + length + 6:.1f}" y="{y}">{number(figure)}</text>',
            ]
    size = f'width="{_WIDTH}" height="{y + _LINE}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
