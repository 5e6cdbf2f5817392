"""Measure each system on each workload, and print medians, with their ratios to LangGraph."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.report import Figures, table
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS

# No tracing, no proxy and none of the user's keys.
_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_")) and not name.upper().endswith("_PROXY")
} | {"LANGSMITH_TRACING": "false"}


@contextmanager
def _server() -> Iterator[str]:
    with subprocess.Popen([sys.executable, "-m", "benchmarks.server"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def _measure(system: str, workload: str, server: str, seconds: float) -> float:
    command = [sys.executable, "-m", "benchmarks.measure", system, workload, server, str(seconds)]
    done = subprocess.run(command, env=_ENVIRONMENT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{system} failed on {workload}.")
    figure = float(done.stdout.split()[-1])
    print(f"{workload}: {system} {figure:,.1f} {WORKLOADS[workload].unit}", file=sys.stderr)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="how long each measurement starts new runs")
    arguments = parser.parse_args()

    figures: Figures = {}
    with _server() as server:
        for workload in arguments.workloads:
            is_size = WORKLOADS[workload].unit == "KB"
            needs_more = is_size or WORKLOADS[workload].agent is None
            systems = [system for system in arguments.systems if SYSTEMS[system].has_store or not needs_more]
            figures[workload] = {system: [] for system in systems}
            for _ in range(1 if is_size else arguments.rounds):
                for system in systems:
                    figures[workload][system].append(_measure(system, workload, server, arguments.seconds))
    print(table(figures, arguments.systems))


if __name__ == "__main__":
    main()
