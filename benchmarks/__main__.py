"""Measure each system on each workload, and print medians, their ratios to LangGraph, and the targets met."""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.report import FULL_SIZE, table
from benchmarks.server import running_server
from benchmarks.systems import BASELINE, SYSTEMS
from benchmarks.targets import Figures
from benchmarks.workloads import WORKLOADS

# No tracing, no proxy, and none of the user's keys or clusters.
_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_", "RAY_")) and not name.upper().endswith("_PROXY")
} | {"LANGSMITH_TRACING": "false", "PYDANTIC_AI_NO_BANNER": "1"}
_CHOICES = [*(name for name in WORKLOADS if name != "storage-short"), "job", "cold-start"]
_OPEN_FILES = 8192


def _measure(module: str, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    start = time.monotonic()
    done = subprocess.run(command, env=_ENVIRONMENT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(f"This failed: {' '.join(command)}", file=sys.stderr)
        raise SystemExit(1)
    figures: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    print(f"{module} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return figures


def _is_due(system: str, name: str, is_first_round: bool) -> bool:
    """Sizes, long waits and systems that no target mentions are measured once."""
    workload, has_store = WORKLOADS[name], SYSTEMS[system].has_store
    if name in ("slow-model", "storage-short"):
        return is_first_round and system == "greenroom"
    if name == "storage":
        return is_first_round and system in ("greenroom", BASELINE)
    if name == "graph" and system == "greenroom":
        return False  # With no store there is no Runner, and so no Ray.
    return has_store or (is_first_round and workload.agent is not None)


def _suite(options: argparse.Namespace, server: str) -> Iterator[tuple[str, dict[str, float]]]:
    wanted = {*options.workloads, *(["storage-short"] if "storage" in options.workloads else [])}
    for round_number in range(options.rounds):
        for system in options.systems:
            if names := [name for name in WORKLOADS if name in wanted and _is_due(system, name, not round_number)]:
                figures = _measure("measure", system, server, options.seconds, options.slow_runs, *names)
                yield system, figures | ({"slow-model-runs": options.slow_runs} if "slow-model" in names else {})
        if "cold-start" in wanted and "greenroom" in options.systems:
            bare = _measure("measure_start", server, "ray-init")
            yield "greenroom", bare | _measure("measure_start", server, "cold-start")
    if "job" in wanted and "greenroom" in options.systems:
        short = _measure("measure_job", server, options.rows // 10)["job-memory"]
        figures = _measure("measure_job", server, options.rows)
        yield "greenroom", figures | {"job-memory-short": short, "job-rows": options.rows}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--workloads", nargs="*", choices=_CHOICES, default=_CHOICES, help="none: only report --json")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5, help="how long each measurement starts new runs")
    parser.add_argument("--rows", type=int, default=FULL_SIZE["job-memory"][1], help="in the longer job")
    parser.add_argument("--slow-runs", type=int, default=FULL_SIZE["slow-model"][1], help="at once, in slow-model")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures, keeping rows not measured now")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG bar chart")
    options = parser.parse_args()
    if options.rounds < 1 or options.slow_runs < 1 or options.rows < 10:
        parser.error("--rounds and --slow-runs are at least 1, and --rows at least 10.")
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
    print(table(earlier | fresh))
    if options.chart:
        options.chart.write_text(chart(earlier | fresh))


if __name__ == "__main__":
    main()
