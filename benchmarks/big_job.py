"""Run `greenroom job` on three nodes, kill its driver twice and a worker node once, and check every row."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.cluster import Cluster, Node, can_isolate, loopback_only
from benchmarks.postgres import Postgres
from benchmarks.processes import actors
from benchmarks.server import calls_by_row, calls_served, running_server
from benchmarks.systems.with_greenroom import build
from benchmarks.workloads import ROW, row_answer, row_prompt
from greenroom import Agent

# Shares of the rows. The node's turn comes early, in case an agent is on no worker node until a later driver.
DRIVER_KILLS_AT = (0.35, 0.65)
NODE_KILL_FROM = 0.15
KILLS = len(DRIVER_KILLS_AT) + 1
STALL_SECONDS = 120
_SERVER_VARIABLE = "BIG_JOB_SERVER"


def agent() -> Agent[str]:
    return build(ROW, os.environ[_SERVER_VARIABLE])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.big_job", description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--store", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.concurrency < 1 or options.rows < 20 * options.concurrency:
        parser.error("--concurrency is at least 1, and --rows at least 20 times that, to leave time for the kills.")
    if not options.isolated:
        if not can_isolate():
            parser.error("This needs Linux network namespaces, with `unshare` and `ip`.")
        os.execvp("unshare", loopback_only([sys.executable, "-m", "benchmarks.big_job", "--isolated", *sys.argv[1:]]))

    folder = Path(tempfile.mkdtemp(prefix="big-job-"))
    source, output = folder / "rows.jsonl", folder / "out.jsonl"
    source.write_text("".join(json.dumps({"id": f"r{n}", "input": row_prompt(n)}) + "\n" for n in range(options.rows)))
    with ExitStack() as running:
        store = running.enter_context(Postgres()).url if options.store == "postgres" else str(folder / "runs.db")
        server = running.enter_context(running_server())
        cluster = running.enter_context(Cluster(workers=2))
        command = [str(Path(sys.executable).with_name("greenroom")), "job", "benchmarks.big_job:agent", str(source)]
        command += ["--out", str(output), "--store", store, "--concurrency", str(options.concurrency)]
        start = time.monotonic()
        complaints = _drive(command, cluster, server, options.rows, folder / "driver.log")
        print(f"{options.rows:,} rows on {options.store}: {time.monotonic() - start:.0f} s, restarts included")
        complaints += _check_records(output, options.rows)
        complaints += _check_calls(calls_by_row(server), options.rows, options.concurrency)
    if complaints:
        print(*complaints, f"The files and the log are in {folder}.", sep="\n", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    return 0


def _drive(command: list[str], cluster: Cluster, server: str, rows: int, log: Path) -> list[str]:
    environment, node_killed = cluster.environment | {_SERVER_VARIABLE: server}, False
    for kill_at in (*DRIVER_KILLS_AT, None):
        left_over = [actor for node in cluster.nodes for actor in actors(node.processes())]
        served, moved_at = 0, time.monotonic()
        with log.open("ab") as output:
            driver = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            while driver.poll() is None:
                if (now := calls_served(server)) > served:
                    served, moved_at = now, time.monotonic()
                elif time.monotonic() - moved_at > STALL_SECONDS:
                    return [f"The job made no model call for {STALL_SECONDS} s."]
                if kill_at and served >= kill_at * rows:
                    print(f"Killed the driver after {served:,} calls", flush=True)
                    break
                if not node_killed and NODE_KILL_FROM <= served / rows < 0.9 and (node := _victim(cluster, left_over)):
                    node.kill()
                    node_killed = True
                    print(f"Killed the node {node.ip} after {served:,} calls", flush=True)
                time.sleep(0.05)
            else:
                if driver.returncode or kill_at:
                    return [f"A driver ended by itself, with status {driver.returncode}, after {served:,} calls."]
        finally:
            driver.kill()
            driver.wait()
    return [] if node_killed else ["No worker node ever hosted an agent actor, so none was killed. Run this again."]


def _victim(cluster: Cluster, left_over: list[psutil.Process]) -> Node | None:
    """A worker node with an agent actor that is not an earlier driver's."""
    return next((node for node in cluster.nodes[1:] if set(actors(node.processes(), "Agent")) - set(left_over)), None)


def _check_records(output: Path, rows: int) -> list[str]:
    records = [json.loads(line) for line in output.read_text().splitlines()] if output.exists() else []
    found = Counter((each.get("id"), each["status"], each["output"]) for each in records)
    correct = sum(found[f"r{n}", "completed", row_answer(n)] == 1 for n in range(rows))
    print(f"Records: {len(records):,}. Rows with exactly one correct record: {correct:,} of {rows:,}")
    return [] if len(records) == correct == rows else ["The output is not exactly one correct record for each row."]


def _check_calls(calls: dict[int, int], rows: int, concurrency: int) -> list[str]:
    repeated, bound, most = sum(calls.values()) - len(calls), KILLS * concurrency, max(calls.values(), default=0)
    print(f"Repeated calls: {repeated}, against a bound of {bound} ({KILLS} kills x {concurrency} in flight)")
    complaints = [] if calls.keys() == set(range(rows)) else ["The model server did not see every row."]
    if repeated > bound or most > KILLS + 1:
        complaints.append(f"More was repeated than was in flight. The most calls for one row: {most}.")
    return complaints


if __name__ == "__main__":
    sys.exit(main())
