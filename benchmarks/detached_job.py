"""Detach a scored job on three nodes with PostgreSQL, kill a worker twice, and check its records, memory and budget.

The first budget covers half of the calls. Once the job has halted at it, a second submission raises it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cluster import Cluster, can_isolate, loopback_only
from benchmarks.postgres import Postgres
from benchmarks.processes import actors
from benchmarks.server import calls_by_row, calls_served, running_server
from benchmarks.workloads import ROW, row_answer, row_prompt
from greenroom import Agent, OpenAIChat, Price, Result

SAMPLES = 4
# Shares of the calls, one under each budget.
KILLS_AT = (0.25, 0.7)
# The server bills 103 tokens a call. A call reserves more than that, so the budget may not be passed at all.
CALL_COST, MAX_TOKENS = Decimal("0.000103"), 128
MOST_GROWTH = 1.25
STALL_SECONDS = 180
_SERVER_VARIABLE = "DETACHED_JOB_SERVER"
_TARGET, _SCORER = "benchmarks.detached_job:agent", "benchmarks.detached_job:correct"


def agent() -> Agent[str]:
    url, price = ROW.base_url(os.environ[_SERVER_VARIABLE]), Price(input=1, output=1)
    return Agent(ROW.name, OpenAIChat("m", base_url=url, api_key="unused", price=price, max_tokens=MAX_TOKENS))


def correct(row: dict[str, Any], result: Result[str]) -> bool:
    return result.output == row_answer(row["id"])


class Trial:
    """The processes of one trial, and what was seen of them."""

    def __init__(self, folder: Path, store: str, server: str, cluster: Cluster, options: argparse.Namespace) -> None:
        self._folder, self._store, self._server, self._cluster = folder, store, server, cluster
        self._environment = cluster.environment | {_SERVER_VARIABLE: server}
        self._calls, self._max_runs = options.tasks * SAMPLES, options.max_runs
        self._kills = list(KILLS_AT)
        self.workers = [self._start_worker() for _ in range(2)]
        # By quarter of the calls, the most memory that any one worker or actor had.
        self.memory = [0] * 4

    def greenroom(self, *words: str) -> Any:
        done = subprocess.run(self._command(*words, "--json"), env=self._environment, capture_output=True, text=True)
        return json.loads(done.stdout) if done.stdout else sys.exit(done.stderr)

    def run(self, budget: Decimal, *more: str) -> dict[str, Any]:
        """Submit the job, and give its report once its work has stopped."""
        flags = "--detach", "--job-id", "j", "--samples", str(SAMPLES), "--score", _SCORER, "--max-cost", str(budget)
        self.greenroom("job", _TARGET, str(self._folder / "tasks.jsonl"), *flags)
        served, to_score, moved_at = 0, 0, time.monotonic()
        with tempfile.TemporaryFile() as report:
            watcher = subprocess.Popen(self._command("jobs", "j", "--watch", "--json", *more), stdout=report)
            try:
                while watcher.poll() is None:
                    if (now := calls_served(self._server)) > served:
                        served, moved_at = now, time.monotonic()
                    elif time.monotonic() - moved_at > STALL_SECONDS:
                        if to_score == (to_score := self.greenroom("jobs", "j")["to_score"]):
                            sys.exit(f"The job made no call or score for {STALL_SECONDS} s. See {self._folder}.")
                        moved_at = time.monotonic()
                    if any(worker.poll() is not None for worker in self.workers):
                        sys.exit(f"A worker ended by itself. See {self._folder}.")
                    self._note_memory(min(3, 4 * served // self._calls))
                    if self._kills and served >= self._kills[0] * self._calls:
                        self._kill_worker(served)
                    time.sleep(0.25)
            finally:
                watcher.kill()
                watcher.wait()
            report.seek(0)
            return dict(json.load(report))

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.wait()

    def _kill_worker(self, served: int) -> None:
        """Always the same one's place, so that the other shows its memory over the whole job."""
        del self._kills[0]
        self.workers[0].kill()
        self.workers[0].wait()
        self.workers[0] = self._start_worker()
        print(f"Killed a worker after {served:,} calls", flush=True)

    def _note_memory(self, quarter: int) -> None:
        on_nodes = [actor for node in self._cluster.nodes for actor in actors(node.processes())]
        with suppress(psutil.NoSuchProcess):
            processes = *on_nodes, *(psutil.Process(worker.pid) for worker in self.workers)
            self.memory[quarter] = max(self.memory[quarter], *(each.memory_info().rss for each in processes))

    def _start_worker(self) -> "subprocess.Popen[bytes]":
        flags = "--score", _SCORER, "--max-runs", str(self._max_runs), "--log-level", "warning"
        with (self._folder / "workers.log").open("ab") as log:
            return subprocess.Popen(
                self._command("worker", _TARGET, *flags), env=self._environment, stdout=log, stderr=log
            )

    def _command(self, *words: str) -> list[str]:
        return [sys.executable, "-m", "greenroom", *words, "--store", self._store]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detached_job", description=__doc__)
    parser.add_argument("--tasks", type=int, default=25_000)
    parser.add_argument("--max-runs", type=int, default=128, help="For each of the two workers.")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.max_runs < 1 or options.tasks < 10 * options.max_runs:
        parser.error("--max-runs is at least 1, and --tasks at least 10 times that, to leave time for the kills.")
    if not options.isolated:
        if not can_isolate():
            parser.error("This needs Linux network namespaces, with `unshare` and `ip`.")
        os.execvp("unshare", loopback_only([sys.executable, "-m", __spec__.name, "--isolated", *sys.argv[1:]]))

    folder, calls = Path(tempfile.mkdtemp(prefix="detached-job-")), options.tasks * SAMPLES
    tasks = (json.dumps({"id": n, "input": row_prompt(n)}) + "\n" for n in range(options.tasks))
    (folder / "tasks.jsonl").write_text("".join(tasks))
    with ExitStack() as running:
        store, server = running.enter_context(Postgres()).url, running.enter_context(running_server())
        trial = Trial(folder, store, server, running.enter_context(Cluster(workers=2)), options)
        running.callback(trial.close)
        start, budget = time.monotonic(), CALL_COST * calls / 2
        halted, billed = trial.run(budget), CALL_COST * calls_served(server)
        print(f"With a budget of ${budget}, the job was {halted['state']} after the server had billed ${billed}")
        report = trial.run(4 * budget, "--out", str(folder / "out.jsonl"))
        print(f"{calls:,} samples: {time.monotonic() - start:.0f} s, restarts included")
        by_task = calls_by_row(server)
    records = [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]
    found = Counter((each["id"], each["sample"], each["output"], str(each["scores"])) for each in records)
    expected = ((str(n), k, row_answer(n), str({"score": 1.0})) for n in range(options.tasks) for k in range(SAMPLES))
    right, repeated = sum(found[each] == 1 for each in expected), sum(by_task.values()) - calls
    print(f"Records: {len(records):,}. Samples with exactly one correct, scored record: {right:,} of {calls:,}")
    print(f"Repeated calls: {repeated}, against a bound of {(bound := len(KILLS_AT) * options.max_runs)}")
    print("The largest process, by quarter of the job:", ", ".join(f"{each >> 20} MB" for each in trial.memory))
    checks = {
        "The job did not halt within its budget.": halted["state"] == "halted" and billed <= budget,
        "The output is not one correct record for each sample.": len(records) == right == report["scored"] == calls,
        "More was repeated than was in flight.": 0 <= repeated <= bound,
        "Memory grew.": trial.memory[3] <= MOST_GROWTH * max(trial.memory[:2]),
    }
    if complaints := [complaint for complaint, holds in checks.items() if not holds]:
        print(*complaints, f"The files and the log are in {folder}.", sep="\n", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
