"""One use of a program under faults, and the judgement of it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.simulation.agents import GOODBYE, SECRET
from benchmarks.simulation.arrivals import YEARLY, bring_what_is_awaited, move_to, tick_at, until_tick_is_past
from benchmarks.simulation.program import Program
from benchmarks.simulation.world import FORK, tokens
from greenroom import Conflict, LimitReached, Limits, Result, Run, Runner, RunNotFound
from greenroom.testing import Clock
from greenroom.testing.crashing import Point, Process, Side
from greenroom.testing.outcomes import Outcome, effect_differences

FAULTS = {"crashes": 12.0, "closes": 3.0, "pauses": 2.0, "steering": 4.0, "cancels": 0.4}
STUCK_SECONDS = 20
MOST_TRIES_OF_FUNCTION, MOST_TRIES_OF_RUNNABLE = 4, 10
MAX_RESUMES = 1000
SESSION, LAST = "session", "goodbye"


@dataclass(frozen=True)
class Fault:
    """It comes `gap` writes after the fault before it. `choice` picks among the ways in which its kind can strike."""

    kind: str
    gap: int
    choice: int


def draw_faults(random: Random, program: Program, writes: int, kinds: Sequence[str]) -> list[Fault]:
    """Some trials keep to one kind, so that no crash excuses what a pause did."""
    kinds = [kind for kind in kinds if kind != "steering" or program.can_be_steered]
    if kinds and random.random() < 0.2:
        kinds = [random.choice(kinds)]
    count = random.choice([1, 4, 12, 24, 24]) if kinds else 0
    drawn = random.choices(kinds, [FAULTS[kind] for kind in kinds], k=count) if kinds else []
    # A cancel ends a turn, so one that came early would leave the other faults nothing to strike.
    drawn.sort(key=lambda kind: kind == "cancels" and len(program.inputs) == 1)
    widest = max(4, writes if count == 1 else 2 * writes // max(count, 1))
    return [Fault(kind, random.randint(1, widest), random.randrange(4)) for kind in drawn]


class Tries:
    """Counts each step's tries in a row that have no outcome. Greenroom gives up on a step that has too many."""

    def __init__(self, program: Program) -> None:
        self._runnables = {part.name for part in program.part.walk() if not part.is_function} | {"inner", "task"}
        self._counts: Counter[str] = Counter()

    def note(self, point: Point) -> None:
        if point.action == "started" and "/" in point.address:
            self._counts[point.address] += 1
        elif point.action in ("done", "failed", "paused"):
            del self._counts[point.address]

    def forget(self) -> None:
        self._counts.clear()

    def are_used_up(self, point: Point) -> bool:
        """Whether a crash at this point could be some step's last."""
        counts = self._counts + Counter([point.address] if point.action == "started" else [])
        return any(count >= self._most(address) for address, count in counts.items())

    def _most(self, address: str) -> int:
        *_, name = (name for part in address.split("/") if (name := part.partition("#")[0]) != "item")
        return MOST_TRIES_OF_RUNNABLE if name in self._runnables else MOST_TRIES_OF_FUNCTION


class Trial:
    """It plays the user and the operator, who outlive every Runner. `struck` counts the faults that took hold."""

    def __init__(self, program: Program, faults: Sequence[Fault], random: Random, store: Path) -> None:
        self.program, self.world = program, program.world
        self.struck: Counter[str] = Counter()
        self.log: list[str] = []
        self.unknown_outcomes: list[str] = []
        self.outcomes: dict[str, Outcome] = {}
        self._faults, self._random, self._store = list(faults), random, store
        self._inputs = {f"turn{number}": text for number, text in enumerate(program.inputs)}
        self._fork_at = random.random()
        # Then every run, answer and retry goes through the store, to the claim loop.
        self._as_worker = random.random() < 0.3 or program.ticks > 0
        self._has_rival = self._as_worker and random.random() < (0.5 if program.features & {"waits", "ticks"} else 0.1)
        self._ticks = [YEARLY.run_id(tick_at(number)) for number in range(program.ticks)]
        self._clock = Clock()
        self._run_id, self._since_fault = "turn0", 0
        self._cursors: dict[str, int] = {}
        self._budgets: dict[str, int] = {}
        self._closed_during: str | None = None
        self._errands: list[asyncio.Task[None]] = []
        self._runner: Runner | None = None
        self._holds: set[str] = set()
        # A crash can hide whether a message was accepted. Each maps to whether that is known.
        self._steering: dict[str, bool] = {}
        self._cancels: set[str] = set()
        self._effects_at_end: dict[str, int] = {}
        self._kinds: set[str] = set()
        self._tries = Tries(program)

    def run(self, undisturbed: "Trial | None") -> list[str]:
        """The problems found, each as `kind: details`."""
        self.world.reset()
        move_to(self._clock, tick_at(-1) + 1)
        schedules = [YEARLY] if self._ticks else []
        try:
            with self._clock:
                while True:
                    self._errands, self._process = [], Process(self._store, self._reached)
                    if self._process.run(self.program.root, self._use, None, schedules, 1 + self._has_rival):
                        break
        except TimeoutError:
            last = "; ".join(map(str, self._process.stored[-3:]))
            return [f"stuck run: {self._run_id} did not end. Its last writes: {last}", *self.world.complaints]
        except Exception as error:
            return [f"raised {type(error).__name__}: {error}, in {self._run_id}", *self.world.complaints]
        self.unknown_outcomes = list(self.world.unknown_outcomes.values())
        return list(dict.fromkeys([*self.world.complaints, *self._problems(undisturbed)]))

    def _reached(self, point: Point) -> Side | None:
        if (side := self._strike(point)) != "before":
            self._tries.note(point)
        return side

    def _strike(self, point: Point) -> Side | None:
        self._since_fault += 1
        if not self._faults or self._since_fault < self._faults[0].gap or self._run_id == LAST:
            return None
        if not self._suits(self._faults[0], point):
            return None
        fault, self._since_fault = self._faults.pop(0), 0
        self._kinds.add(fault.kind)
        side: Side = "before" if fault.kind == "crashes" and fault.choice % 2 else "after"
        self.log.append(f"{fault.kind}: in {self._run_id}, {side} {point}")
        if fault.kind == "crashes":
            self.struck["crashes"] += 1
            return side
        if fault.kind == "closes":
            self._closed_during = self._run_id
            self._process.stop()
        else:
            self._process.call_soon(partial(self._start_errand, fault, self._run_id))
        return None

    def _suits(self, fault: Fault, point: Point) -> bool:
        if fault.kind == "steering" and fault.choice == 0:
            # Steering is easiest to lose when it comes while the root's model is at work.
            return point.action == "started" and point.address.startswith(f"{self.program.root.name}/model#")
        return fault.kind not in ("crashes", "closes") or not self._tries.are_used_up(point)

    def _start_errand(self, fault: Fault, run_id: str) -> None:
        if self._runner:
            self._errands.append(asyncio.create_task(self._intervene(self._runner, fault, run_id)))

    async def _intervene(self, runner: Runner, fault: Fault, run_id: str) -> None:
        with suppress(RunNotFound):
            if fault.kind == "pauses":
                await runner.pause(run_id)
            elif fault.kind == "cancels":
                self._cancels.add(run_id)
                await runner.cancel(run_id, mode=("now", "now", "safe_point", "after_tools")[fault.choice])
            elif run_id != FORK:
                await self._steer(runner, f"Steering number {len(self.log)}-{len(self._steering)}.")

    async def _steer(self, runner: Runner, text: str) -> None:
        self._steering[text] = False
        with suppress(Conflict):
            run = await runner.steer(SESSION, text)
            self._steering[text] = True
            self.struck["steering"] += 1
            await run

    async def _use(self, runner: Runner, *rivals: Runner) -> bool:
        self._runner = runner
        bringing = asyncio.create_task(bring_what_is_awaited(runner, self.world, self._clock))
        try:
            async with asyncio.timeout(STUCK_SECONDS), AsyncExitStack() as workers:
                for worker in (runner, *rivals) if self._as_worker else ():
                    await workers.enter_async_context(worker.working())
                if run_id := self._closed_during:
                    self._closed_during = None
                    self.struck["closes"] += any(each.run_id == run_id for each in await runner.runs(status="running"))
                await self._see_ticks(runner)
                await self._take_turns(runner)
                await self._check_finality(runner)
        finally:
            self._runner = None
            for errand in bringing, *self._errands:
                errand.cancel()
            await asyncio.gather(bringing, *self._errands, return_exceptions=True)
        return True

    async def _see_ticks(self, runner: Runner) -> None:
        for number, run_id in enumerate(self._ticks):
            if run_id not in self.outcomes:
                move_to(self._clock, tick_at(number))
                await until_tick_is_past(self._store, number)
                await self._see_through(runner, run_id, partial(runner.resume, run_id))

    async def _take_turns(self, runner: Runner) -> None:
        budget = self.program.budget
        limits = Limits(model_calls=budget, tool_calls=budget) if budget else None
        begin = partial(runner.submit, runner.root.name) if self._as_worker else runner.run
        for run_id, text in self._inputs.items():
            start = partial(begin, text, run_id=run_id, session=SESSION, limits=limits)
            if (await self._see_through(runner, run_id, start)).status == "failed":
                return
        if self.program.forks and self.outcomes[run_id].status == "completed":
            cursor = 1 + int(self._fork_at * (self._cursors[run_id] - 1))
            await self._see_through(runner, FORK, partial(runner.fork, run_id, at=cursor, fork_id=FORK))
        if self.program.converses and (self._steering or self._cancels):
            await self._see_through(runner, LAST, partial(runner.run, GOODBYE, run_id=LAST, session=SESSION))

    async def _see_through(self, runner: Runner, run_id: str, start: Callable[[], Run[Any]]) -> Outcome:
        """`start` is safe to repeat, and gives the run as it stands."""
        if run_id in self.outcomes:
            return self.outcomes[run_id]
        self._run_id = run_id
        result = await start()
        for _ in range(MAX_RESUMES):
            if self._errands:
                await asyncio.gather(*self._errands[: (done := len(self._errands))])
                del self._errands[:done]
                result = await start()
            elif result.status == "paused":
                result = await runner.resume(run_id, self._answers(result))
            elif result.error and result.error.code == LimitReached.code and self._budgets.get(run_id, 0) < 10_000:
                calls = self._budgets[run_id] = 2 * self._budgets.get(run_id, self.program.budget or 1)
                result = await runner.resume(run_id, limits=Limits(model_calls=calls, tool_calls=calls))
            else:
                self._tries.forget()
                self._cursors[run_id] = result.cursor
                self._effects_at_end.setdefault(run_id, self._effects_of(run_id))
                self.outcomes[run_id] = await Outcome.of(runner, result)
                self.struck["cancels"] += result.status == "cancelled"
                return self.outcomes[run_id]
        raise TimeoutError

    def _answers(self, result: Result[Any]) -> dict[str, Any]:
        """All the interrupts, or some, so that branches stay paused while others run."""
        waiting = sorted(result.interrupts, key=lambda each: (each.address, each.kind))
        self._holds |= {each.id for each in waiting if each.kind == "breakpoint" and each.info.get("from_outside")}
        self.struck["pauses"] = len(self._holds)
        if len(waiting) > 1 and self._random.random() < 0.3:
            waiting = self._random.sample(waiting, self._random.randint(1, len(waiting) - 1))
        return {each.id: self.world.answer(each) for each in waiting}

    def _effects_of(self, run_id: str) -> int:
        return sum(effect.run_id == run_id for effect in self.world.effects)

    async def _check_finality(self, runner: Runner) -> None:
        tops = reversed(await runner.runs(root=runner.root.name))
        ticked = [each.run_id for each in tops if each.run_id.startswith(f"{YEARLY.name}@")]
        if ticked != self._ticks:
            self.world.complaints.append(f"wrong ticks: {ticked}, not {self._ticks}")
        for run_id, outcome in self.outcomes.items():
            if outcome.status == "cancelled" and (status := (await runner.resume(run_id)).status) != "cancelled":
                self.world.complaints.append(f"revived run: {run_id} was cancelled, and is now {status}")

    def _problems(self, undisturbed: "Trial | None") -> Iterator[str]:
        for run_id, outcome in self.outcomes.items():
            yield from (f"{problem} ({run_id})" for problem in self._run_problems(run_id, outcome))
            # Steering and cancels rightly change the conversation.
            if undisturbed and not (self._steering or self._cancels):
                yield from (f"{problem} ({run_id})" for problem in outcome.differences(undisturbed.outcomes[run_id]))
        yield from self._steering_problems()
        entries = {
            entry["id"]: (entry["run_id"], entry["agent"], entry["call_id"])
            for entry in self.world.audit
            if entry["event"] == "tool"
        }
        yield from (f"audited twice: {call}" for call, count in Counter(entries.values()).items() if count > 1)
        # With these features, a mere restart can raise a doubt, at a place that depends on timing.
        has_doubts = self.program.features & {"budgets", "unordered", "forks"} or self.program.features >= {
            "waits",
            "callers",
        }
        is_orderly = self._kinds <= {"pauses", "steering", "closes"}
        if undisturbed and not (has_doubts or undisturbed.unknown_outcomes) and is_orderly:
            yield from (f"needless unknown outcome: {address}" for address in self.unknown_outcomes)

    def _run_problems(self, run_id: str, outcome: Outcome) -> Iterator[str]:
        yield from outcome.flaws()
        effects: list[str] = []
        text = self.program.inputs[-1] if run_id == FORK else self._inputs.get(run_id)
        text = YEARLY.input if run_id in self._ticks else text
        output = self.program.part.expect(text, effects) if text else ""
        if outcome.status == "completed":
            if tokens(outcome.output) != tokens(output):
                yield f"wrong output: {outcome.output!r}, where the oracle gives {output!r}"
        elif outcome.status != "cancelled" or run_id not in self._cancels:
            yield f"lost run: {outcome.status}, {outcome.error}"
        # A fork inherits some of its effects.
        finished = outcome.status == "completed" and run_id != FORK
        yield from effect_differences(self.world.counted(run_id), effects, finished=finished)
        if self._effects_of(run_id) != self._effects_at_end[run_id]:
            yield "late effect: one came after the run had ended"
        if SECRET in repr(outcome.history):
            yield "leaked secret: it is in the history"

    def _steering_problems(self) -> Iterator[str]:
        if LAST not in self.outcomes:
            return
        views = {
            "the history": self.outcomes[LAST].history,
            "the last prompt": self.world.last_prompts[self.program.root.name],
        }
        for text, accepted in self._steering.items():
            for place, messages in views.items():
                count = sum(message.text.count(text) for message in messages)
                if count > 1:
                    yield f"repeated steering: {text!r} is {count} times in {place}"
                elif accepted and not count:
                    yield f"dropped steering: {text!r} is not in {place}"
