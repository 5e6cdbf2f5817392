"""Many trials, in processes that are killed if one hangs."""

import logging
import multiprocessing
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection, wait
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks.simulation.program import generate
from benchmarks.simulation.trial import FAULTS, STUCK_SECONDS, Trial, draw_faults
from greenroom import DefinitionError

TRIALS_PER_PROGRAM = 4
HUNG_SECONDS = 3 * STUCK_SECONDS


@dataclass(frozen=True)
class Batch:
    """The undisturbed trial of one program, which is number 0, and then those with these numbers."""

    seed: int
    numbers: range
    without: frozenset[str]


@dataclass(frozen=True)
class Verdict:
    """`story` describes the program and its faults, if there are `problems`."""

    seed: int
    number: int
    problems: list[str]
    story: list[str] = field(default_factory=list)
    struck: Counter[str] = field(default_factory=Counter)
    features: set[str] = field(default_factory=set)
    unknown_outcomes: int = 0


def try_batch(batch: Batch, folder: Path) -> Iterator[Verdict]:
    try:
        program = generate(batch.seed, batch.without)
    except DefinitionError as error:
        yield Verdict(batch.seed, 0, [f"refused program: {error}"])
        return
    kinds = [kind for kind in FAULTS if kind not in batch.without]
    undisturbed: Trial | None = None
    for number in [0, *batch.numbers]:
        random = Random(f"{batch.seed} {number}")
        # Timing moves the count of writes a little, and must not move the faults.
        writes = 12 * len(list(program.part.walk())) * len(program.inputs)
        faults = draw_faults(random, program, writes, kinds) if number else []
        with TemporaryDirectory(dir=folder) as own:
            trial = Trial(program, faults, random, Path(own, "runs.db"))
            problems = trial.run(undisturbed)
        errors = [f"tool error: {error}" for error in program.world.tool_errors]
        story = [*program.describe(), *trial.log, *errors] if problems else []
        unknown = len(program.world.unknown_outcomes)
        yield Verdict(batch.seed, number, problems, story, trial.struck, program.features, unknown)
        if problems:
            return
        undisturbed = undisturbed or trial


def _serve(connection: Connection, other_end: Connection, folder: Path) -> None:
    # With its copy of the other end closed, this process ends if its parent is killed.
    other_end.close()
    logging.getLogger("greenroom").setLevel(logging.ERROR)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            for verdict in try_batch(connection.recv(), folder):
                connection.send(verdict)
            connection.send(None)


class _Job:
    """A process that tries one batch at a time."""

    def __init__(self, folder: Path) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, self.connection, folder), daemon=True
        )
        self._process.start()
        theirs.close()

    def start(self, batch: Batch) -> None:
        self.batch, self._numbers, self.due = batch, [0, *batch.numbers], time.monotonic() + HUNG_SECONDS
        self.connection.send(batch)

    def receive(self) -> Verdict | None:
        """None at the end of the batch. Raises EOFError if the process has died or hung."""
        if not self.connection.poll():
            raise EOFError
        verdict: Verdict | None = self.connection.recv()
        self._numbers, self.due = self._numbers[1:], time.monotonic() + HUNG_SECONDS
        return verdict

    def lost(self) -> Verdict:
        story = list(generate(self.batch.seed, self.batch.without).describe())
        problem = f"hung process: it died, or said nothing for {HUNG_SECONDS} s"
        return Verdict(self.batch.seed, self._numbers[0] if self._numbers else 0, [problem], story)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


def programs_from(seed: int, without: frozenset[str]) -> Iterator[Batch]:
    return (Batch(seed * 1_000_000 + each, range(1, TRIALS_PER_PROGRAM + 1), without) for each in count())


def verdicts(batches: Iterator[Batch], jobs: int) -> Generator[Verdict, None, None]:
    """The verdict on each trial, as it ends."""
    memory = Path("/dev/shm")
    with TemporaryDirectory(prefix="simulation-", dir=memory if memory.is_dir() else None) as folder:
        idle, busy = [_Job(Path(folder)) for _ in range(jobs)], list[_Job]()
        try:
            while True:
                while idle and (batch := next(batches, None)):
                    busy.append(idle.pop())
                    busy[-1].start(batch)
                if not busy:
                    return
                ready = wait([job.connection for job in busy], timeout=1)
                for job in [job for job in busy if job.connection in ready or time.monotonic() > job.due]:
                    try:
                        verdict = job.receive()
                    except EOFError:
                        verdict = job.lost()
                        job.kill()
                        busy.remove(job)
                        idle.append(_Job(Path(folder)))
                    if verdict:
                        yield verdict
                    else:
                        busy.remove(job)
                        idle.append(job)
        finally:
            for job in [*idle, *busy]:
                job.kill()
