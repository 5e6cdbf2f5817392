"""Measure each system on each workload, and print medians, their ratios to the peers, and the targets met."""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.cluster import loopback_only
from benchmarks.report import table
from benchmarks.server import running_server
from benchmarks.systems import SYSTEMS
from benchmarks.targets import FURTHER_TARGETS, TARGETS, Figures
from benchmarks.workloads import WORKLOADS

# No tracing, no proxy, and none of the user's keys or clusters.
_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_", "RAY_", "DBOS", "GREENROOM_"))
    and not name.upper().endswith("_PROXY")
} | {"LANGSMITH_TRACING": "false", "PYDANTIC_AI_NO_BANNER": "1"}
_OPEN_FILES = 8192


def _measure(script: str, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", f"benchmarks.{script}", *map(str, arguments)]
    start, isolated = time.monotonic(), loopback_only(command) if script == "measure_command" else command
    done = subprocess.run(isolated, env=_ENVIRONMENT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(f"This failed: {' '.join(command)}", file=sys.stderr)
        raise SystemExit(1)
    figures: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    print(f"{script} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return figures


def _is_due(options: argparse.Namespace, system: str, name: str, is_first_round: bool) -> bool:
    """A system that no target compares on this workload is measured once."""
    workload = WORKLOADS[name]
    if name not in options.measures or system not in options.systems or system not in workload.systems:
        return False
    targets = TARGETS if options.required else TARGETS + FURTHER_TARGETS
    is_judged = any((name, system) in target.needs for target in targets)
    return (is_judged or not options.required) if is_first_round else (is_judged and not workload.once)


def _suite(options: argparse.Namespace, server: str) -> Iterator[tuple[str, dict[str, float]]]:
    for round_number, system in product(range(options.rounds), SYSTEMS):
        due = [name for name in WORKLOADS if _is_due(options, system, name, not round_number)]
        # The rest are about a whole process, and each gets a new one.
        together = [name for name in due if WORKLOADS[name].script == "measure"]
        for names in filter(None, [together, *([name] for name in due if name not in together)]):
            yield system, _measure(WORKLOADS[names[0]].script, system, server, options.seconds, options.scale, *names)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--measures", nargs="*", choices=WORKLOADS, default=WORKLOADS, help="none: only report --json")
    parser.add_argument("--required", action="store_true", help="only what the main targets compare")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5, help="how long each measurement starts new runs")
    parser.add_argument("--scale", type=float, default=1, help="a share of each workload's size, for a quick try")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures, keeping rows not measured now")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG bar chart")
    options = parser.parse_args()
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds is at least 1, and --scale is above 0.")
    if options.json and options.scale != 1:
        parser.error("--json keeps only figures at full size. Leave out --scale.")
    return options


def main() -> None:
    options = _options()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    earlier: Figures = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    fresh: Figures = {}
    with running_server() as server:
        for system, figures in _suite(options, server):
            print(f"{system}: {json.dumps({name: round(each, 2) for name, each in figures.items()})}", file=sys.stderr)
            for measure, figure in figures.items():
                fresh.setdefault(measure, {}).setdefault(system, []).append(figure)
            if options.json:
                # A row is replaced whole, so that no ratio spans two runs of this command.
                options.json.write_text(json.dumps(earlier | fresh, indent=1) + "\n")
    print(table(earlier | fresh, options.scale == 1))
    if options.chart:
        options.chart.write_text(chart(earlier | fresh))


if __name__ == "__main__":
    main()
