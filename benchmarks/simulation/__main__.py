"""Generate programs from a seed, disturb them, and check that no run or effect suffers."""

import argparse
import os
import signal
import sys
import time
from collections import Counter
from contextlib import closing
from itertools import takewhile
from textwrap import indent, shorten

from benchmarks.simulation.campaign import Batch, Verdict, programs_from, verdicts
from benchmarks.simulation.program import FEATURES
from benchmarks.simulation.trial import FAULTS

SWITCHES = [*FAULTS, *FEATURES]
# A failure that rests on a race may need several tries to show again.
REPEATS = 20


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the programs and their faults")
    parser.add_argument("--faults", type=int, default=2000, help="start no program once this many have struck")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--without", default="", metavar="FEATURE,...", help=f"any of {', '.join(SWITCHES)}")
    parser.add_argument("--failures", type=int, default=10, help="start no program once this many have failed")
    parser.add_argument("--replay", metavar="PROGRAM:TRIAL", help=f"try only this, up to {REPEATS} times")
    options = parser.parse_args()
    without = frozenset(filter(None, options.without.split(",")))
    if unknown := without - set(SWITCHES):
        parser.error(f"--without does not know {', '.join(sorted(unknown))}. Choose from {', '.join(SWITCHES)}.")
    if without >= FAULTS.keys() - {"steering"}:
        parser.error("--without must leave one of crashes, closes, pauses and cancels.")
    if min(options.faults, options.jobs, options.failures) < 1:
        parser.error("--faults, --jobs and --failures are at least 1.")

    tally, batches, most_failures = Tally(without), programs_from(options.seed, without), options.failures
    if options.replay:
        seed, _, number = options.replay.partition(":")
        if not (seed.isdecimal() and number.isdecimal()):
            parser.error("--replay takes two numbers as a failure prints them, such as 1000004:2.")
        numbers = range(max(int(number), 1), int(number) + 1)
        batches, most_failures = iter([Batch(int(seed), numbers, without)] * REPEATS), 1
    wanted = takewhile(lambda _: tally.struck.total() < options.faults and tally.failures < most_failures, batches)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(verdicts(wanted, options.jobs)) as stream:
            for verdict in stream:
                tally.add(verdict)
    except KeyboardInterrupt:
        print("Stopped early.")
        return 130
    finally:
        tally.show()
    return 1 if tally.failures else 0


class Tally:
    """Counts the verdicts, and prints each failure as it comes."""

    def __init__(self, without: frozenset[str]) -> None:
        self.struck: Counter[str] = Counter()
        self.failures = 0
        self._programs = self._trials = self._unknown_outcomes = 0
        self._without, self._began = without, time.monotonic()
        self._features: set[str] = set()
        self._by_kind: dict[str, list[str]] = {}

    def add(self, verdict: Verdict) -> None:
        self.struck += verdict.struck
        self._features |= verdict.features
        self._programs += verdict.number == 0
        self._trials += 1
        self._unknown_outcomes += verdict.unknown_outcomes
        if not verdict.problems:
            return
        self.failures += 1
        name = f"{verdict.seed}:{verdict.number}"
        for kind in dict.fromkeys(problem.partition(":")[0] for problem in verdict.problems):
            self._by_kind.setdefault(kind, []).append(name)
        without = f" --without {','.join(sorted(self._without))}" if self._without else ""
        print(f'FAILED: make simulate ARGS="--replay {name}{without}"')
        print(*(f"  ! {shorten(problem, 700)}" for problem in verdict.problems[:5]), sep="\n")
        print(indent("\n".join(verdict.story), "    "), end="\n\n", flush=True)

    def show(self) -> None:
        times, kinds = os.times(), ", ".join(f"{kind} {count}" for kind, count in self.struck.most_common())
        cpu = times.children_user + times.children_system
        print(f"{self._programs} programs, {self._trials} trials, {self.struck.total()} faults ({kinds}).")
        print(f"The operator settled {self._unknown_outcomes} unknown outcomes.")
        print(f"It took {time.monotonic() - self._began:.0f} s, and {cpu:.0f} s of CPU.")
        if unused := sorted(set(FEATURES) - self._features - self._without):
            print(f"No program had {', '.join(unused)}.")
        for kind, names in self._by_kind.items():
            print(f"{kind}: {len(names)} trials, such as {' '.join(names[:5])}")
        print(f"{self.failures} trials failed.")


if __name__ == "__main__":
    sys.exit(main())
