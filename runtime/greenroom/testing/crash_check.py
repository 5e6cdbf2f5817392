"""Checking that an agent or graph comes to the same end wherever it crashes."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from greenroom.compose.runnable import Runnable
from greenroom.core.functions import call_here
from greenroom.core.journal.inbox import TimedOut
from greenroom.runner.client.run import Result, Run
from greenroom.runner.coordinator.service import Coordinator
from greenroom.runner.runner import Runner
from greenroom.schema.errors import Conflict, InvalidAnswer, InvalidInput
from greenroom.schema.interrupts import Approve, Interrupt
from greenroom.testing.crashing import Point, Process, Side
from greenroom.testing.outcomes import Outcome, effect_differences

Root = Runnable[Any, Any]
MAX_ANSWERS = 1000
# How many crashes a report names for each finding.
_EXAMPLES = 2
_POLL_SECONDS = 0.03


@dataclass(frozen=True)
class Crash:
    """One crash and its recovery. `stored` is what had reached the store before it."""

    side: Side
    point: Point
    stored: list[Point]
    outcome: Outcome
    problems: list[str]
    unknown_outcomes: list[Interrupt]

    def __str__(self) -> str:
        return f"{self.side} {self.point}"


@dataclass(frozen=True, repr=False)
class CrashReport:
    """What `check_crashes` found. Print it for the details.

    `points` are the undisturbed run's writes. Timing can keep a later run from one, which then has no crash.
    """

    undisturbed: Outcome
    undisturbed_problems: list[str]
    points: list[Point]
    crashes: list[Crash]

    @property
    def ok(self) -> bool:
        return not self.undisturbed_problems and not any(crash.problems for crash in self.crashes)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        bad = sum(bool(crash.problems) for crash in self.crashes)
        yield f"The undisturbed run {self.undisturbed.ending}. Of {len(self.crashes)} crashes, {bad} showed a problem."
        yield from (f"With no crash, {problem}" for problem in self.undisturbed_problems)
        findings: dict[str, list[Crash]] = {}
        for crash in self.crashes:
            asked = [f"unknown outcome, which a person must settle: {each.address}" for each in crash.unknown_outcomes]
            for finding in dict.fromkeys([*crash.problems, *asked]):
                findings.setdefault(finding, []).append(crash)
        for finding, crashes in findings.items():
            yield finding
            yield from (f"    on a crash {crash}" for crash in crashes[:_EXAMPLES])
            if len(crashes) > _EXAMPLES:
                yield f"    and {len(crashes) - _EXAMPLES} more"
        if waiting := sum(crash.outcome.status == "paused" for crash in self.crashes):
            yield f"{waiting} runs were checked only as far as an unknown outcome. To go on, settle it in answer=."


async def check_crashes(
    root: Root | Callable[[], Root],
    input: Any,
    *,
    answer: Callable[[Interrupt], Any] | None = None,
    effects: list[Any] | dict[Any, Any] | None = None,
    deps: Callable[[], Any] | None = None,
    values: Mapping[str, Any] | None = None,
    files: Mapping[str, str] | None = None,
    messages: Sequence[tuple[str, Any]] = (),
) -> CrashReport:
    """Run `root` undisturbed, then crash and recover it before and after each write to the store, and compare.

    `root` may be a function, which builds it anew for each Runner. `answer` gives the answer to an interrupt, or
    None to approve it or to leave an unknown outcome open. `effects` is the list or dict in which your fakes note
    what they do. It is emptied before each run, and no two of its values may be equal. `messages` are names
    and values to send to the run at its start. Any sleep or timeout that it then waits for is skipped.
    """
    if not isinstance(effects, list | dict | None):
        raise InvalidInput("effects is the list or dict in which your tools note what they do.")
    if not (isinstance(root, Runnable) or callable(root)):
        raise InvalidInput("root is an agent, a compiled graph, or a function that returns one.")
    with TemporaryDirectory(prefix="greenroom-") as folder:
        options = {"values": values, "files": files}
        check = _Check(root, input, options, answer, [] if effects is None else effects, deps, Path(folder), messages)
        return await check.report()


async def _skipping_time(runner: Runner, run: Run[Any]) -> Result[Any]:
    """The run's result. Whenever it is waiting, its earliest timer goes off."""
    await run.recorded()
    while not (await asyncio.wait([run.task], timeout=_POLL_SECONDS))[0]:
        row = await runner.store.find(run.tenant, run.id)
        if row and row.status == "waiting":
            inbox = await runner.store.inbox(row.key)
            waits = [(row.key, each.asked) for each in inbox.interrupts if each.is_open]
            for child in await runner.store.descendants(row.key):
                raised = (await runner.store.inbox(child.key)).interrupts if child.status == "waiting" else ()
                waits += [(child.key, each.asked) for each in raised if each.is_open]
            if await runner.store.find(run.tenant, run.id) != row or not waits:
                continue
            if not (timers := [(each.expires_at, key, each.id) for key, each in waits if each.expires_at is not None]):
                raise InvalidInput("The run waits for a message that never comes. Give it in messages=.")
            with suppress(Conflict, InvalidAnswer):
                await runner.store.answer(min(timers)[1], {min(timers)[2]: TimedOut()})
            runner.link(run.tenant, run.id).tell(Coordinator.nudge, run.tenant, run.id)
    return await run


@dataclass
class _Check:
    root: Root | Callable[[], Root]
    input: Any
    options: dict[str, Any]
    answer: Callable[[Interrupt], Any] | None
    effects: list[Any] | dict[Any, Any]
    deps: Callable[[], Any] | None
    folder: Path
    messages: Sequence[tuple[str, Any]]

    async def report(self) -> CrashReport:
        stores = (self.folder / f"{number}.db" for number in count())
        self.effects.clear()
        expected = await self._run(undisturbed := Process(next(stores)), {})
        assert expected is not None
        effects = self._happened()
        problems = [*expected.flaws(), *effect_differences(effects, effects, finished=True)]
        if expected.status != "completed":
            problems.append(f"it did not complete: {expected.error or 'an unknown outcome was left open'}")
        crashes = [
            await self._crash(next(stores), side, point, expected, effects)
            for point in undisturbed.stored
            for side in get_args(Side)
        ]
        return CrashReport(expected, problems, undisturbed.stored, [crash for crash in crashes if crash])

    async def _crash(
        self, store: Path, side: Side, point: Point, expected: Outcome, effects: list[str]
    ) -> Crash | None:
        self.effects.clear()
        unknown: dict[str, Interrupt] = {}
        await self._run(doomed := Process(store, lambda reached: side if reached == point else None), unknown)
        if not doomed.crashed:
            return None
        outcome = await self._run(Process(store), unknown)
        assert outcome is not None
        finished = outcome.status != "paused"
        problems = [*outcome.flaws(), *(outcome.differences(expected) if finished else ())]
        problems += effect_differences(self._happened(), effects, finished=finished)
        return Crash(side, point, doomed.stored, outcome, problems, list(unknown.values()))

    def _happened(self) -> list[str]:
        return list(map(repr, self.effects.values() if isinstance(self.effects, dict) else self.effects))

    async def _run(self, process: Process, unknown: dict[str, Interrupt]) -> Outcome | None:
        root = self.root if isinstance(self.root, Runnable) else self.root()
        try:
            return await asyncio.to_thread(process.run, root, partial(self._see_through, unknown), self.deps)
        except asyncio.CancelledError:
            process.stop()
            raise

    async def _see_through(self, unknown: dict[str, Interrupt], runner: Runner) -> Outcome:
        """Interrupts are answered one at a time, so that some branches stay paused while others run."""
        run = runner.run(self.input, run_id="check", session="check", **self.options)
        await run.recorded()
        for number, (name, value) in enumerate(self.messages):
            # The run may end without needing them all.
            with suppress(Conflict):
                await runner.send(run.id, name, value, id=str(number))
        result = await _skipping_time(runner, run)
        for _ in range(MAX_ANSWERS):
            unknown |= {each.id: each for each in result.interrupts if each.kind == "unknown_outcome"}
            if result.status != "paused" or not (answers := await self._first_answer(result.interrupts)):
                return await Outcome.of(runner, result)
            result = await _skipping_time(runner, runner.resume(result.run_id, answers))
        raise InvalidInput(f"The run is still paused after {MAX_ANSWERS} answers. Give answers that let it end.")

    async def _first_answer(self, interrupts: tuple[Interrupt, ...]) -> dict[str, Any]:
        for interrupt in sorted(interrupts, key=lambda each: each.address):
            if interrupt.kind == "question" and not self.answer:
                raise InvalidInput(f"The run asks {interrupt.info!r}. Give answer=, a function of the Interrupt.")
            given = await call_here(self.answer, interrupt) if self.answer else None
            if given is not None or interrupt.kind == "question":
                return {interrupt.id: given}
            if interrupt.kind != "unknown_outcome":
                return {interrupt.id: Approve()}
        return {}
