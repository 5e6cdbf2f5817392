"""A job: one run for each row, which can be killed and mapped again without repeating finished work."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Generic, NamedTuple, TypedDict

from greenroom.core.addresses import digest
from greenroom.core.codec import Coder, json_form
from greenroom.core.journal.records import Created
from greenroom.core.options import require_whole
from greenroom.runner.client.run import Out, Result, Run
from greenroom.runner.wire import Ending
from greenroom.schema.errors import Conflict, Failure, HostError, InvalidInput, JobHalted, ModelUnavailable
from greenroom.schema.usage import Limits
from greenroom.stores.protocol import WORKING, NewRun, RunFilter, Store, StoredRun

ROWS_PER_LOOKUP = 200
# This many failures in a row, all of one kind, are taken for a fault that every row would meet.
HALT_AFTER = 20
ANSWER_POLL_SECONDS = 1.0
# These say nothing about the row, so mapping again tries it again unasked.
_OUTAGES = (ModelUnavailable.code, HostError.code)


class MapOptions(TypedDict, total=False):
    """The options of `Runner.map`."""

    key: Callable[[Any], str | int] | None
    to_input: Callable[[Any], Any] | None
    concurrency: int
    limits: Limits | None
    retry_failed: bool
    tenant: str


@dataclass(frozen=True, slots=True)
class JobItem(Generic[Out]):
    """One row's result. `number` is the row's position, from 1."""

    key: str
    number: int
    result: Result[Out]


@dataclass(slots=True)
class JobProgress:
    """A job's counts so far. `reused` rows had finished earlier, and are in the other counts too."""

    completed: int = 0
    failed: int = 0
    paused: int = 0
    running: int = 0
    reused: int = 0
    tokens: int = 0


class JobRuns(NamedTuple):
    """What a job needs of its Runner. `resume` is told whether the run is a failed one being tried again."""

    new: Callable[[str, Any], NewRun]
    start: Callable[[NewRun], Run[Any]]
    resume: Callable[[str, bool], Run[Any]]


@dataclass(frozen=True, slots=True)
class _Row:
    """A row that has been read: its run, or why it cannot have one."""

    key: str
    number: int
    run: NewRun | Failure


@dataclass
class Job(Generic[Out]):
    """One run for each row. Iterating it does the work, and gives one item a row. Rows still paused come last."""

    id: str
    tenant: str
    _rows: Iterable[Any] | AsyncIterable[Any]
    _options: MapOptions
    _store: Store
    _runs: JobRuns
    _codec: Coder[Any]

    def __post_init__(self) -> None:
        self.progress = JobProgress()
        self._concurrency = self._options.get("concurrency", 64)
        self._retry_failed = self._options.get("retry_failed", False)
        require_whole("concurrency", self._concurrency, 1, InvalidInput)
        if isinstance(self._rows, str | bytes | Mapping):
            raise InvalidInput(f"rows is an iterable of rows, not one {type(self._rows).__name__}.")
        self._keys: set[bytes] = set()
        self._paused: dict[str, int] = {}
        self._ended: asyncio.Queue[tuple[str, int, asyncio.Task[Result[Out]]]] = asyncio.Queue()
        self._streak: list[Failure] = []
        self._next_poll = 0.0

    async def __aiter__(self) -> AsyncGenerator[JobItem[Out], None]:
        if self._keys:
            raise InvalidInput("A job is iterated once. Call runner.map again to continue it.")
        await self._store.save_job(self.tenant, self.id, time.time())
        total = 0
        async with aclosing(self._batches()) as batches:
            async for batch in batches:
                total += len(batch)
                run_ids = [row.run.run_id for row in batch if isinstance(row.run, NewRun)]
                stored = await self._store.stored(self.tenant, run_ids)
                for row in batch:
                    async for item in self._make_room(self._concurrency - 1):
                        yield item
                    if result := self._begin(row, stored.get(self._run_id(row.key))):
                        yield self._count(row.key, row.number, result)
        while self.progress.running or await self._take_up_answered():
            async for item in self._make_room(0):
                yield item
        while self._paused:
            keys = list(islice(self._paused, ROWS_PER_LOOKUP))
            stored = await self._store.stored(self.tenant, [self._run_id(key) for key in keys])
            for key in keys:
                found = stored.get(self._run_id(key))
                # Another Runner may have carried the row on, or may be doing so now.
                result = self._result(found) if found and found.ending else await self._resume(key)
                self.progress.paused -= result.status != "paused"
                yield self._count(key, self._paused.pop(key), result)
        await self._store.save_job(self.tenant, self.id, time.time(), total)

    async def _batches(self) -> AsyncGenerator[list[_Row], None]:
        """Rows are read ahead by at most `concurrency`."""
        size, count = min(ROWS_PER_LOOKUP, self._concurrency), 0
        batch: list[_Row] = []
        async for row in self._rows if isinstance(self._rows, AsyncIterable) else _each(self._rows):
            batch.append(self._read(row, count := count + 1))
            if len(batch) == size:
                yield batch
                batch = []
        yield batch

    def _read(self, row: Any, number: int) -> _Row:
        key, key_of, to_input = str(number), self._options.get("key"), self._options.get("to_input")
        try:
            key = str(key_of(row)) if key_of else key
            if (seen := digest(key, size=12)) in self._keys:
                raise InvalidInput(f"Row {number} repeats the key {key!r}. Give each row its own.")
            self._keys.add(seen)
            return _Row(key, number, self._runs.new(self._run_id(key), to_input(row) if to_input else row))
        except Exception as error:
            return _Row(key, number, Failure(InvalidInput.code, Failure.of(error).message))

    def _begin(self, row: _Row, stored: StoredRun | None) -> Result[Out] | None:
        """Return the row's result if it has one already."""
        if isinstance(row.run, Failure):
            return Result.refused(self._run_id(row.key), row.run)
        if stored is None:
            self._follow(row.key, row.number, self._runs.start(replace(row.run, job=self.id)))
            return None
        if (stored.row.job, stored.row.root) != (self.id, row.run.root):
            raise Conflict(f"The run {row.run.run_id} belongs to another job or program. Choose a new job id.")
        if json_form(stored.created.read(Created).input) != json_form(row.run.created.read(Created).input):
            raise Conflict(
                f"Row {row.number} (key {row.key!r}) has changed since job {self.id} ran it. "
                "Restore it, give it a new key, or choose a new job id."
            )
        result = self._result(stored) if stored.ending else None
        outage = bool(result and result.error and result.error.code in _OUTAGES)
        retrying = result is not None and result.status == "failed" and (self._retry_failed or outage)
        if result is None or retrying or stored.row.wake_at is not None:
            self._follow(row.key, row.number, self._resume(row.key, retrying))
        elif result.status == "paused":
            self._park(row.key, row.number)
        else:
            self.progress.reused += 1
            return result
        return None

    def _follow(self, key: str, number: int, run: Run[Out]) -> None:
        self.progress.running += 1
        run.task.add_done_callback(lambda task: self._ended.put_nowait((key, number, task)))

    async def _make_room(self, at_most: int) -> AsyncGenerator[JobItem[Out], None]:
        """Give what has finished, waiting until no more than `at_most` rows are running."""
        while self.progress.running > at_most or not self._ended.empty():
            if self._paused and asyncio.get_running_loop().time() >= self._next_poll:
                await self._take_up_answered()
            try:
                async with asyncio.timeout(ANSWER_POLL_SECONDS if self._paused else None):
                    key, number, task = await self._ended.get()
            except TimeoutError:
                continue
            self.progress.running -= 1
            if (result := task.result()).status == "paused":
                self._streak.clear()
                self._park(key, number)
            else:
                yield self._count(key, number, result)
                self._halt_if_hopeless(result)

    def _park(self, key: str, number: int) -> None:
        self._paused[key] = number
        self.progress.paused += 1

    async def _take_up_answered(self) -> bool:
        self._next_poll = asyncio.get_running_loop().time() + ANSWER_POLL_SECONDS
        # The newest rows may be running already, so the query leaves room for those.
        where = RunFilter(self.tenant, WORKING, job=self.id, unowned=True, limit=2 * self._concurrency)
        keys = [row.run_id.removeprefix(f"{self.id}:") for row in await self._store.runs(where)] if self._paused else []
        answered = [key for key in keys if key in self._paused][: max(1, self._concurrency - self.progress.running)]
        for key in answered:
            self.progress.paused -= 1
            self._follow(key, self._paused.pop(key), self._resume(key))
        if answered:
            self._next_poll = 0
        return bool(answered)

    def _halt_if_hopeless(self, result: Result[Out]) -> None:
        error = result.error
        if error is None or (self._streak and _kind(self._streak[0]) != _kind(error)):
            self._streak.clear()
        # Rows that are being retried were picked for failing, so their failing again says little.
        if error and (error.code in _OUTAGES or not self._retry_failed):
            self._streak.append(error)
        if error and len(self._streak) >= HALT_AFTER and (error.code in _OUTAGES or not self.progress.completed):
            fix = "continue it" if error.code in _OUTAGES else "continue it with its failed rows retried"
            raise JobHalted(f"Job {self.id} halted, as {HALT_AFTER} rows failed alike: {error} Fix that, and {fix}.")

    def _count(self, key: str, number: int, result: Result[Out]) -> JobItem[Out]:
        self.progress.completed += result.status == "completed"
        self.progress.failed += result.status in ("failed", "cancelled")
        self.progress.tokens += result.usage.tokens
        return JobItem(key, number, result)

    def _result(self, stored: StoredRun) -> Result[Out]:
        assert stored.ending is not None
        ending = Ending(stored.ending, stored.row.usage, stored.open_interrupts)
        return Result.of(stored.row.run_id, ending, self._codec)

    def _resume(self, key: str, retrying: bool = False) -> Run[Out]:
        return self._runs.resume(self._run_id(key), retrying)

    def _run_id(self, key: str) -> str:
        return f"{self.id}:{key}"


def _kind(error: Failure) -> str:
    return error.code if error.code in _OUTAGES else error.message


async def _each(rows: Iterable[Any]) -> AsyncGenerator[Any, None]:
    for row in rows:
        yield row
