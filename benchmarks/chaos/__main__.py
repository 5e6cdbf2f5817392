"""Kill and freeze actors, drivers and nodes of a three-node cluster, and check that no run or effect suffers."""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.chaos.faults import deal
from benchmarks.chaos.trial import Trial
from benchmarks.chaos.verdict import Verdict, judge, table
from benchmarks.cluster import Cluster, can_isolate, loopback_only
from benchmarks.postgres import Postgres

STORES = ["sqlite", "postgres"]
RECOVERY_SECONDS = 5


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the order of the faults")
    parser.add_argument("--runs", type=int, default=1000, help="at least this many, over all stores")
    parser.add_argument("--faults", type=int, default=100, help="over all stores")
    parser.add_argument("--store", choices=[*STORES, "both"], default="both")
    parser.add_argument("--workers", action="store_true", help="drivers are workers, and every run is submitted")
    parser.add_argument("--untimed", action="store_true", help="report the recovery time, but do not judge it")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.runs < 2 or options.faults < 0:
        parser.error("--runs is at least 2, and --faults at least 0.")
    if not options.isolated:
        if not can_isolate():
            parser.error("This needs Linux network namespaces, with `unshare` and `ip`.")
        os.execvp("unshare", loopback_only([sys.executable, "-m", "benchmarks.chaos", "--isolated", *sys.argv[1:]]))

    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    stores = STORES if options.store == "both" else [options.store]
    verdicts = _try_each(stores, folder, options.runs, options.faults, options.seed, options.workers)
    print(table(verdicts))
    complaints = []
    for store, verdict in verdicts.items():
        complaints += [f"{store}, {label}: {case}" for label, cases in verdict.violations.items() for case in cases[:5]]
        if not options.untimed and verdict.recoveries and median(verdict.recoveries) >= RECOVERY_SECONDS:
            complaints.append(f"{store}: the median recovery is not under {RECOVERY_SECONDS} s.")
    if complaints:
        print(*complaints, f"The ledgers and logs are in {folder}.", sep="\n", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    return 0


def _try_each(stores: list[str], folder: Path, runs: int, faults: int, seed: int, workers: bool) -> dict[str, Verdict]:
    verdicts = {}
    with ExitStack() as running:
        postgres = running.enter_context(Postgres()).url if "postgres" in stores else ""
        cluster = running.enter_context(Cluster(workers=2, health_timeout=3))
        for index, store in enumerate(stores):
            print(store, file=sys.stderr)
            (folder / store).mkdir()
            random = Random(f"{seed} {store}")
            hand = deal(faults * index // len(stores), faults * (index + 1) // len(stores), random)
            location = postgres if store == "postgres" else str(folder / store / "runs.db")
            trial = Trial(cluster, location, folder / store, random, workers)
            asyncio.run(trial.run(-(-runs // len(stores)), hand))
            verdicts[store] = judge(trial.reader, trial.landed, len(hand))
    return verdicts


if __name__ == "__main__":
    sys.exit(main())
