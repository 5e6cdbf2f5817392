"""A job: one run for each row, which can be killed and mapped again without repeating finished work."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Generic, NamedTuple, TypedDict

from greenroom.compose.runnable import Runnable
from greenroom.core.addresses import digest
from greenroom.core.codec import json_form
from greenroom.core.journal.records import Created
from greenroom.core.options import require_whole
from greenroom.core.signals import cancel_and_wait, error_of
from greenroom.jobs.definition import definition_digest
from greenroom.jobs.inputs import Inputs, fields_of
from greenroom.jobs.readers import Row
from greenroom.jobs.report import sample_run_id
from greenroom.jobs.reuse import require_reusable, reusing
from greenroom.jobs.scoring import Scorer, Scores, labels_of, scores_job
from greenroom.jobs.sources import require_rows, rows_of
from greenroom.runner.client.run import Out, Result, Run
from greenroom.runner.wire import Ending
from greenroom.schema.errors import Conflict, Failure, HostError, InvalidInput, JobHalted, ModelUnavailable
from greenroom.schema.usage import Limits
from greenroom.stores.protocol import WORKING, NewRun, RunFilter, Store, StoredJob, StoredRun

# No further row is begun while the inputs at work come to this much. A quarter of it may be read ahead.
BYTES_AT_WORK = 32 << 20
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
    template: str | None
    limit: int | None
    keep: Sequence[str]
    samples: int
    score: Callable[..., Any] | None
    continue_changed: bool
    reuse: str | None


@dataclass(frozen=True, slots=True)
class JobItem(Generic[Out]):
    """The result of one sample of a row. `number` is the row's position, from 1, and `place` its line in a file.

    `columns` has the fields that `keep` names. `score_error` says why a completed sample has no `scores`.
    """

    key: str
    number: int
    result: Result[Out]
    sample: int = 0
    scores: Scores = field(default_factory=dict)
    score_error: Failure | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    place: str = ""


@dataclass(slots=True)
class JobProgress:
    """A job's counts of samples so far. Those `reused` from earlier, or `unscored`, are in the other counts too."""

    completed: int = 0
    failed: int = 0
    paused: int = 0
    running: int = 0
    reused: int = 0
    tokens: int = 0
    unscored: int = 0


class JobRuns(NamedTuple):
    """What a job needs of its Runner. `resume` is told whether the run is a failed one being tried again."""

    new: Callable[[str, Any, int], NewRun]
    start: Callable[[NewRun], Run[Any]]
    resume: Callable[[str, bool], Run[Any]]


@dataclass(frozen=True, slots=True)
class _Sample:
    """What is held of a sample until its item is given. `row` is there only for a scorer."""

    run_id: str
    key: str
    number: int
    index: int
    place: str
    columns: Mapping[str, Any]
    row: Any
    size: int = 0

    def item(self, result: Result[Out], scores: Scores | None = None, error: Failure | None = None) -> JobItem[Out]:
        return JobItem(self.key, self.number, result, self.index, scores or {}, error, self.columns, self.place)


# A sample that has been read, with its run or why it cannot have one.
_Read = tuple[_Sample, NewRun | Failure]


@dataclass
class Job(Generic[Out]):
    """One run for each sample of each row. Iterating it does the work, and gives an item for each, paused ones last."""

    id: str
    tenant: str
    _rows: Any
    _options: MapOptions
    _store: Store
    _runs: JobRuns
    _root: Runnable[Any, Any]
    _version: str | None
    _open_scorer: Callable[[Scorer], AbstractAsyncContextManager[JobRuns]]

    def __post_init__(self) -> None:
        self.progress, options = JobProgress(), self._options
        self._concurrency, self._samples = options.get("concurrency", 64), options.get("samples", 1)
        self._retry_failed, self._limit = options.get("retry_failed", False), options.get("limit")
        require_whole("concurrency", self._concurrency, 1, InvalidInput)
        require_whole("samples", self._samples, 1, InvalidInput)
        if self._limit is not None:
            require_whole("limit", self._limit, 1, InvalidInput)
        if isinstance(options.get("keep"), str):
            raise InvalidInput('keep is a list of column names: keep=["topic"].')
        require_rows(self._rows)
        self._inputs = Inputs(self._root, options.get("template"), options.get("to_input"))
        self._scorer = None if (score := options.get("score")) is None else Scorer(score, self._root)
        self._keys: set[bytes] = set()
        self._paused: dict[str, _Sample] = {}
        self._ended: asyncio.Queue[tuple[_Sample, asyncio.Task[Any]]] = asyncio.Queue()
        self._scoring: set[asyncio.Task[JobItem[Out]]] = set()
        self._streak: list[Failure] = []
        self._next_poll = 0.0
        self._bytes = self._refused = self._rows_read = 0

    async def __aiter__(self) -> AsyncGenerator[JobItem[Out], None]:
        if self._keys:
            raise InvalidInput("A job is iterated once. Call runner.map again to continue it.")
        about = await self._check_definition()
        jobs = [self.id, scores_job(self.id)] if self._scorer else [self.id]
        for job in jobs:
            await self._store.save_job(self.tenant, job, time.time())
        if self._scorer and self._scorer.digest != about.scorer:
            # A report never mixes two scorers, even if this pass stops early.
            await self._store.drop_scores(self.tenant, self.id)
            about = replace(about, scorer=self._scorer.digest)
        await self._store.describe_job(self.tenant, self.id, about)
        async with AsyncExitStack() as cleanup:
            if self._scorer:
                self._score_runs = await cleanup.enter_async_context(self._open_scorer(self._scorer))
                cleanup.push_async_callback(lambda: cancel_and_wait(list(self._scoring)))
            async for item in await cleanup.enter_async_context(aclosing(self._items())):
                yield item
        # A job that stopped at its limit has not reached its end, and knows nothing of the rows beyond.
        whole = self._rows_read != self._limit
        refused = self._refused if whole else max(self._refused, about.refused)
        await self._store.describe_job(self.tenant, self.id, replace(about, refused=refused))
        for job in jobs if whole else ():
            await self._store.save_job(self.tenant, job, time.time(), self._rows_read)

    async def _check_definition(self) -> StoredJob:
        if (reuse := self._options.get("reuse")) is not None:
            await require_reusable(self._store, self.tenant, self.id, reuse)
        earlier = await self._store.job(self.tenant, self.id) or StoredJob()
        definition = definition_digest(self._root, self._version)
        changed = earlier.definition not in (None, definition) and not self._options.get("continue_changed")
        # Where every row failed, as with a misspelt model, there are no results to mix.
        with_results = RunFilter(self.tenant, ("completed", "paused", "waiting"), job=self.id, limit=1)
        if changed and await self._store.runs(with_results):
            raise Conflict(
                f"The instructions, models, tools or version of {self._root.name!r} have changed since job {self.id} "
                "ran, so its results would mix two programs. To keep the finished rows even so, pass "
                "--continue-changed (continue_changed=True). Otherwise choose a new job id, and pass "
                f"--reuse {self.id} (reuse={self.id!r}) to pay only for the model requests that have changed."
            )
        return replace(earlier, definition=definition)

    async def _items(self) -> AsyncGenerator[JobItem[Out], None]:
        async with aclosing(self._batches()) as batches:
            async for batch in batches:
                run_ids = [run.run_id for _, run in batch if isinstance(run, NewRun)]
                stored = await self._store.stored(self.tenant, run_ids)
                for sample, run in batch:
                    async for item in self._make_room(self._concurrency - 1):
                        yield item
                    if isinstance(run, Failure):
                        self._refused += 1
                        yield self._count(sample.item(Result.refused(sample.run_id, run)))
                    elif result := self._begin(sample, run, stored.pop(run.run_id, None)):
                        if self._scorer:
                            self._score_later(sample, result)
                        else:
                            yield self._count(sample.item(result))
        while self.progress.running or await self._take_up_answered():
            async for item in self._make_room(0):
                yield item
        while self._paused:
            run_ids = list(islice(self._paused, ROWS_PER_LOOKUP))
            stored = await self._store.stored(self.tenant, run_ids)
            for run_id in run_ids:
                found, sample = stored.get(run_id), self._paused.pop(run_id)
                # Another Runner may have carried the row on, or may be doing so now.
                result = self._result(found) if found and found.ending else await self._runs.resume(run_id, False)
                self.progress.paused -= result.status != "paused"
                yield self._count(await self._scored(sample, result))

    async def _batches(self) -> AsyncGenerator[list[_Read], None]:
        """Samples are read ahead by at most `concurrency`."""
        batch: list[_Read] = []
        size = 0
        async with aclosing(rows_of(self._rows, self._inputs)) as rows:
            async for row in rows:
                self._rows_read += 1
                for read in self._read(row, self._rows_read):
                    batch.append(read)
                    size += read[0].size
                    if len(batch) == min(ROWS_PER_LOOKUP, self._concurrency) or size >= BYTES_AT_WORK // 4:
                        yield batch
                        batch, size = [], 0
                if self._rows_read == self._limit:
                    break
        yield batch

    def _read(self, row: Any, number: int) -> Iterator[_Read]:
        read = row if isinstance(row, Row) else Row("", dict(fields_of(row)), key=str(number))
        key, given, key_of = read.key, row.fields if row is read else row, self._options.get("key")
        columns = {name: read.fields.get(read.name_of(name) or name) for name in self._options.get("keep", ())}
        input, failure = None, None
        try:
            key = str(key_of(given)) if key_of and not read.problem else key
            if (seen := digest(key, size=12)) in self._keys:
                raise InvalidInput(f"Row {number} repeats the key {key!r}. Give each row its own.")
            self._keys.add(seen)
            input = self._inputs.of(row)
        except Exception as error:
            failure = _refusal(error)
        for index in range(self._samples):
            run_id = sample_run_id(self.id, key, index)
            sample = _Sample(run_id, key, number, index, read.place, columns, given if self._scorer else None)
            run = failure or self._new(sample, input)
            packed = run.created.payload if isinstance(run, NewRun) else None
            yield replace(sample, size=len(packed) if isinstance(packed, bytes) else 0), run

    def _new(self, sample: _Sample, input: Any) -> NewRun | Failure:
        try:
            run, reuse = self._runs.new(sample.run_id, input, sample.index), self._options.get("reuse")
            return replace(reusing(run, sample_run_id(reuse, sample.key, sample.index)) if reuse else run, job=self.id)
        except Exception as error:
            return _refusal(error)

    def _begin(self, sample: _Sample, run: NewRun, stored: StoredRun | None) -> Result[Out] | None:
        """Return the sample's result if it has one already."""
        if stored is None:
            self._follow(sample, self._runs.start(run).task)
            return None
        if (stored.row.job, stored.row.root) != (self.id, run.root):
            raise Conflict(f"The run {run.run_id} belongs to another job or program. Choose a new job id.")
        if json_form(stored.created.read(Created).input) != json_form(run.created.read(Created).input):
            raise Conflict(
                f"Row {sample.number} (key {sample.key!r}) has changed since job {self.id} ran it. "
                "Restore it, give it a new key, or choose a new job id."
            )
        result = self._result(stored) if stored.ending else None
        retrying = result is not None and self._is_retried(result)
        if result is None or retrying or stored.row.wake_at is not None:
            self._follow(sample, self._runs.resume(run.run_id, retrying).task)
        elif result.status == "paused":
            self._park(sample)
        else:
            self.progress.reused += 1
            return result
        return None

    def _is_retried(self, result: Result[Any]) -> bool:
        outage = bool(result.error and result.error.code in _OUTAGES)
        return result.status == "failed" and (self._retry_failed or outage)

    def _follow(self, sample: _Sample, task: asyncio.Task[Any]) -> None:
        self.progress.running += 1
        self._bytes += sample.size
        task.add_done_callback(lambda _: self._ended.put_nowait((sample, task)))
        # A job that stops reports one cause. Without this, asyncio would print every other run's error too.
        task.add_done_callback(error_of)

    async def _make_room(self, at_most: int) -> AsyncGenerator[JobItem[Out], None]:
        """Give what has finished, waiting until no more than `at_most` samples are running and their inputs fit."""
        while self.progress.running > at_most or self._bytes >= BYTES_AT_WORK or not self._ended.empty():
            if self._paused and asyncio.get_running_loop().time() >= self._next_poll:
                await self._take_up_answered()
            try:
                async with asyncio.timeout(ANSWER_POLL_SECONDS if self._paused else None):
                    sample, task = await self._ended.get()
            except TimeoutError:
                continue
            self.progress.running -= 1
            self._bytes -= sample.size
            if isinstance(outcome := task.result(), JobItem):
                yield self._count(outcome)
            elif outcome.status == "paused":
                self._streak.clear()
                self._park(sample)
            elif self._scorer and outcome.status == "completed":
                self._streak.clear()
                self._score_later(sample, outcome)
            else:
                yield self._count(await self._scored(sample, outcome))
                self._halt_if_hopeless(outcome)

    def _score_later(self, sample: _Sample, result: Result[Out]) -> None:
        self._scoring.add(task := asyncio.create_task(self._scored(sample, result)))
        task.add_done_callback(self._scoring.discard)
        self._follow(sample, task)

    async def _scored(self, sample: _Sample, result: Result[Out]) -> JobItem[Out]:
        if not self._scorer:
            return sample.item(result)
        scores, failure = Scores(), None
        if result.status == "completed":
            try:
                scores = (await self._run_scorer(self._scorer, sample, result)).output
            except Exception as error:
                failure = Failure.of(error)
        labels = labels_of(fields_of(sample.row), self._root.redactor)
        await self._store.save_scores(self.tenant, sample.run_id, scores, labels)
        return sample.item(result, scores, failure)

    async def _run_scorer(self, scorer: Scorer, sample: _Sample, result: Result[Out]) -> Result[Scores]:
        runs, job = self._score_runs, scores_job(self.id)
        run_id = f"{job}:{scorer.name_for(sample.run_id, sample.row, result.output)}"
        # Each call gets its own dict, as a scorer that changed a shared one would change the other samples' row.
        scorer.lent[sample.run_id] = dict(sample.row) if type(sample.row) is dict else sample.row, result
        try:
            if (stored := (await self._store.stored(self.tenant, [run_id])).get(run_id)) is None:
                new = replace(runs.new(run_id, sample.run_id, sample.index), job=job)
                if reuse := self._options.get("reuse"):
                    name = scorer.name_for(sample_run_id(reuse, sample.key, sample.index), sample.row, result.output)
                    new = reusing(new, f"{scores_job(reuse)}:{name}")
                return await runs.start(new)
            earlier = self._result(stored, scorer) if stored.ending else None
            retrying = earlier is not None and self._is_retried(earlier)
            if earlier is None or retrying or stored.row.wake_at is not None:
                return await runs.resume(run_id, retrying)
            return earlier
        finally:
            del scorer.lent[sample.run_id]

    def _park(self, sample: _Sample) -> None:
        self._paused[sample.run_id] = sample
        self.progress.paused += 1

    async def _take_up_answered(self) -> bool:
        self._next_poll = asyncio.get_running_loop().time() + ANSWER_POLL_SECONDS
        # The newest rows may be running already, so the query leaves room for those.
        where = RunFilter(self.tenant, WORKING, job=self.id, unowned=True, limit=2 * self._concurrency)
        ready = [row.run_id for row in await self._store.runs(where)] if self._paused else []
        room = max(1, self._concurrency - self.progress.running)
        answered = [run_id for run_id in ready if run_id in self._paused][:room]
        for run_id in answered:
            self.progress.paused -= 1
            self._follow(self._paused.pop(run_id), self._runs.resume(run_id, False).task)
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

    def _count(self, item: JobItem[Out]) -> JobItem[Out]:
        self.progress.completed += item.result.status == "completed"
        self.progress.failed += item.result.status in ("failed", "cancelled")
        self.progress.unscored += item.score_error is not None
        self.progress.tokens += item.result.usage.tokens
        return item

    def _result(self, stored: StoredRun, root: Runnable[Any, Any] | None = None) -> Result[Any]:
        assert stored.ending is not None
        ending = Ending(stored.ending, stored.row.usage, stored.open_interrupts)
        return Result.of(stored.row.run_id, ending, (root or self._root).reply_codec)


def _refusal(error: Exception) -> Failure:
    return Failure(InvalidInput.code, Failure.of(error).message)


def _kind(error: Failure) -> str:
    return error.code if error.code in _OUTAGES else error.message
