"""One pass over a job's rows, which puts them in the store's queue."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, TypedDict
from uuid import uuid4

from greenroom.compose.runnable import Runnable
from greenroom.core.addresses import digest
from greenroom.core.codec import PLAIN, SHOWN, json_form
from greenroom.core.journal.inbox import LimitsNote
from greenroom.core.journal.recorder import own_copy
from greenroom.core.journal.records import Created
from greenroom.core.options import check_names, require_whole
from greenroom.jobs.definition import definition_digest
from greenroom.jobs.inputs import Inputs, fields_of
from greenroom.jobs.readers import Row
from greenroom.jobs.report import sample_run_id
from greenroom.jobs.reuse import require_reusable, reusing
from greenroom.jobs.scoring import Scorer, labels_of, scores_job
from greenroom.jobs.sources import count_of, require_rows, rows_of
from greenroom.limits.job_budget import charge_earlier_work
from greenroom.runner.client.job_results import ROWS_PER_LOOKUP, has_results, is_retried, result_of
from greenroom.runner.client.run import Result
from greenroom.runner.client.submit import RunOptions, checked_limits, deadline_at, new_run
from greenroom.runner.coordinator.jobs import BYTES_AT_WORK
from greenroom.schema.errors import Conflict, Failure, GreenroomError, InvalidInput, JobHalted, StoreError
from greenroom.schema.usage import Limits, add_counts
from greenroom.stores.entities import NewRun, NewSamples, StoredRun
from greenroom.stores.job_records import WORKERS, JobSettings, Reached, SampleInfo, StoredJob
from greenroom.stores.protocol import Store

DEFAULT_CONCURRENCY = 64


class MapOptions(TypedDict, total=False):
    """The options of `Runner.map`."""

    key: Callable[[Any], str | int] | None
    to_input: Callable[[Any], Any] | None
    concurrency: int | None
    limits: Limits | None
    budget: Limits | None
    deadline: datetime | timedelta | None
    values: Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None
    files: Mapping[str, str] | Callable[[Any], Mapping[str, str]] | None
    retry_failed: bool
    tenant: str
    template: str | None
    limit: int | None
    keep: Sequence[str]
    samples: int
    score: Callable[..., Any] | None
    continue_changed: bool
    reuse: str | None


@dataclass(slots=True)
class Sample:
    """What is held of a sample once it is in the store. `row` is there only for a scorer.

    `result` is None while it has work to do, and its next ending comes after `cursor`.
    Unless it `has_key`, its row repeats a key or could not give one, so `run_id` may be another row's.
    """

    run_id: str
    info: SampleInfo
    row: Any = None
    size: int = 0
    cursor: int = 0
    result: Result[Any] | None = None
    has_key: bool = False
    is_refused: bool = False


# A sample that has been read, with what the store keeps of its row, and its run or why it cannot have one.
_Read = tuple[Sample, SampleInfo, NewRun | Failure]


class Submission:
    """The rows of a job on their way to the store. Only a job's latest submission can add to it."""

    def __init__(
        self,
        store: Store,
        job: StoredJob,
        root: Runnable[Any, Any],
        version: str | None,
        rows: Any,
        options: MapOptions,
    ) -> None:
        self._store, self._root, self._version, self._rows, self._options = store, root, version, rows, options
        self._samples, self._limit = options.get("samples", 1), options.get("limit")
        require_whole("samples", self._samples, 1, InvalidInput)
        for name, number in ("concurrency", options.get("concurrency")), ("limit", self._limit):
            if number is not None:
                require_whole(name, number, 1, InvalidInput)
        if isinstance(options.get("keep"), str):
            raise InvalidInput('keep is a list of column names: keep=["topic"].')
        for name in "values", "files":
            if not (isinstance(given := options.get(name), Mapping | None) or callable(given)):
                raise InvalidInput(f"{name} is a dict for every row, or a function that makes one from a row.")
        checked_limits(options.get("limits"))
        checked_limits(options.get("budget"))
        deadline_at(options.get("deadline"), 0)
        require_rows(rows)
        self._inputs = Inputs(root, options.get("template"), options.get("to_input"))
        self.scorer = None if (score := options.get("score")) is None else Scorer(score, root)
        self.id, self.job = uuid4().hex, job
        self.is_whole = self._is_used = self._detached = False
        self._jobs: list[StoredJob] = []
        self._keys: set[bytes] = set()
        self._rows_read = 0
        self._reads = self._read_all()

    @asynccontextmanager
    async def opened(self, keeper: str, *, detached: bool) -> AsyncIterator[None]:
        """Afterwards, unless the job has been left to the workers, rows that have not begun leave its queue."""
        if self._is_used:
            raise InvalidInput("A job is iterated or detached once. Call runner.map again to continue it.")
        self._is_used, self._detached = True, detached
        try:
            async with aclosing(self._reads):
                await self._open(keeper)
                yield
            self._jobs = [] if detached else self._jobs
        finally:
            # A Runner that has closed has given up its lease, which stops the job as well.
            with suppress(StoreError):
                for job in self._jobs:
                    await self._store.stop_job(job)

    async def _open(self, keeper: str) -> None:
        options, store, tenant, job_id = self._options, self._store, self.job.tenant, self.job.job_id
        if (reuse := options.get("reuse")) is not None:
            await require_reusable(store, tenant, job_id, reuse)
        earlier = await store.job(tenant, job_id) or self.job
        scoring = await store.job(tenant, scores_job(job_id)) if self.scorer else None
        if earlier.holds_scores or (scoring and not scoring.holds_scores):
            raise Conflict(
                f"{job_id if earlier.holds_scores else scores_job(job_id)} would name both a job and the scoring runs "
                "of another. Choose a new job id."
            )
        definition, budget = await self._checked_definition(earlier), options.get("budget")
        samples = max(self._samples, earlier.settings.samples)
        settings = JobSettings(samples, list(options.get("keep", ())), self._root.reply_codec.annotation is str)
        rows = count_of(self._rows)
        self.job = StoredJob(
            *(tenant, job_id, self.id, keeper, self._root.name, definition),
            scorer=self.scorer.digest if self.scorer else earlier.scorer,
            concurrency=options.get("concurrency") or (None if self._detached else DEFAULT_CONCURRENCY),
            payer=job_id if budget else None,
            total=None if rows is None else min(rows, self._limit or rows) * self._samples,
            settings=replace(
                settings,
                scored=bool(self.scorer),
                retry_failed=options.get("retry_failed", False),
                budget=budget,
                reuse=reuse,
            ),
        )
        if budget:
            await self._charge_earlier(earlier)
        scores = StoredJob(tenant, scores_job(job_id), self.id, keeper, payer=self.job.payer)
        self._jobs = [scores, self.job] if self.scorer else [self.job]
        for job in self._jobs:
            await store.open_job(job, time.time(), self._limit)

    async def _charge_earlier(self, earlier: StoredJob) -> None:
        """A run learns of a budget when it is claimed, so one that is at work without any would pass this one."""
        store, tenant, job_id = self._store, earlier.tenant, earlier.job_id
        names = job_id, scores_job(job_id)
        if not earlier.payer and any(["running" in (await store.job_activity(tenant, each)).counts for each in names]):
            raise Conflict(
                f"Job {job_id} has rows at work without a budget, and a new one would not hold them. "
                "Stop its workers or its command, and then run it again with the budget."
            )
        spent = [await store.job_usage(tenant, each) for each in names]
        await charge_earlier_work(store, tenant, job_id, add_counts(*spent))

    async def _checked_definition(self, earlier: StoredJob) -> str:
        definition = definition_digest(self._root, self._version)
        changed = earlier.definition not in (None, definition) and not self._options.get("continue_changed")
        if changed and await has_results(self._store, earlier):
            raise Conflict(
                f"The instructions, models, tools or version of {self._root.name!r} have changed since job "
                f"{earlier.job_id} ran, so its results would mix two programs. To keep the finished rows even so, pass "
                "--continue-changed (continue_changed=True). Otherwise choose a new job id, and pass "
                f"--reuse {earlier.job_id} (reuse={earlier.job_id!r}) to pay only for the model requests "
                "that have changed."
            )
        return definition

    async def add(self, most: int = ROWS_PER_LOOKUP) -> list[Sample]:
        """Read up to `most` further samples, and fewer if they are large, and put them in the store in one write."""
        batch: list[_Read] = []
        size = 0
        while len(batch) < min(most, ROWS_PER_LOOKUP) and size < BYTES_AT_WORK // 4:
            if (read := await anext(self._reads, None)) is None:
                self.is_whole = True
                break
            batch.append(read)
            size += read[0].size
        limits, job = self._options.get("limits"), self.job
        samples = NewSamples(note=LimitsNote(limits) if limits else None, to_score=self._detached and bool(self.scorer))
        stored = await self._store.stored(job.tenant, [sample.run_id for sample, _, _ in batch if sample.has_key])
        for sample, info, run in batch:
            if isinstance(run, Failure):
                sample.result, sample.is_refused = Result.refused(sample.run_id, run), True
                # The store has one record for a sample, so only a follower can be told of this one.
                if not (sample.has_key and (found := stored.get(sample.run_id)) and found.row.job == job.job_id):
                    samples.refused.append((info, self._root.redactor.failure(run)))
                elif self._detached:
                    raise Conflict(
                        f"Row {info.number} (key {info.key!r}) has a run in job {job.job_id}, but cannot be read now. "
                        f"Restore it, or remove it. {run.message}"
                    )
            elif (found := stored.pop(run.run_id, None)) is None:
                samples.new.append((info, run))
            else:
                self._require_same(info, run, found)
                samples.known.append((info, found.row))
                sample.cursor, sample.result = found.row.cursor, result_of(found, self._root.reply_codec)
                if sample.result and is_retried(sample.result, job.settings.retry_failed):
                    samples.retried.append(found.row)
                    sample.result = None
        if not await self._store.add_samples(job, samples):
            raise self.why_ended(await self._store.job(job.tenant, job.job_id))
        if self.is_whole:
            # A job that stopped at its limit has not reached its end, and knows nothing of the rows beyond.
            reached: Reached = "limit" if self._rows_read == self._limit else "ended"
            for each in self._jobs:
                kept = replace(each, keeper=WORKERS) if self._detached else each
                total = self._rows_read * self._samples if each is job else None
                await self._store.finish_submission(kept, time.time(), total, reached)
        return [sample for sample, _, _ in batch]

    def why_ended(self, stored: StoredJob | None) -> GreenroomError:
        if stored is None or stored.submission != self.id or stored.halt is None:
            return Conflict(f"Job {self.job.job_id} has been started again elsewhere, and goes on there.")
        return JobHalted(f"Job {self.job.job_id} has stopped. {stored.halt}")

    def _require_same(self, info: SampleInfo, run: NewRun, stored: StoredRun) -> None:
        if (stored.row.job, stored.row.root) != (self.job.job_id, run.root):
            raise Conflict(f"The run {run.run_id} belongs to another job or program. Choose a new job id.")
        old, new = stored.created.read(Created), run.created.read(Created)
        if (
            json_form([old.input, old.values]) != json_form([new.input, new.values])
            or old.files_digest != new.files_digest
        ):
            raise Conflict(
                f"Row {info.number} (key {info.key!r}) has changed since job {self.job.job_id} ran it. "
                "Restore it, give it a new key, or choose a new job id."
            )

    async def _read_all(self) -> AsyncGenerator[_Read, None]:
        async with aclosing(rows_of(self._rows, self._inputs)) as rows:
            async for row in rows:
                self._rows_read += 1
                for read in self._read(row, self._rows_read):
                    yield read
                if self._rows_read == self._limit:
                    break

    def _read(self, row: Any, number: int) -> Iterator[_Read]:
        read = row if isinstance(row, Row) else Row("", dict(fields_of(row)), key=str(number))
        key, given, key_of = read.key, row.fields if row is read else row, self._options.get("key")
        details: dict[str, Any] = {"place": read.place} if read.place else {}
        if kept := self.job.settings.kept:
            details["columns"] = {name: own_copy(read.fields.get(read.name_of(name) or name)) for name in kept}
        input, options, failure, stored = None, RunOptions(), None, details | {"columns": {}} if kept else details
        labels, has_key = None, False
        try:
            labels = labels_of(read.fields, self._root.redactor) if self.scorer else None
            if kept:
                stored = details | {"columns": self._root.redactor.data(_as_data(details["columns"]))}
            key = str(key_of(given)) if key_of and not read.problem else key
            if (seen := digest(key, size=12)) in self._keys:
                raise InvalidInput(f"Row {number} repeats the key {key!r}. Give each row its own.")
            self._keys.add(seen)
            has_key = True
            input, options = self._inputs.of(row), self._options_for(given)
            if self.scorer and self._detached:
                stored = stored | {"row": self._root.redactor.data(PLAIN.dump(given))}
        except Exception as error:
            failure = _refusal(error)
        for index in range(self._samples):
            sample = Sample(sample_run_id(self.job.job_id, key, index), SampleInfo(key, number, index, details))
            run = failure or self._new(sample, input, options)
            sample.row, sample.has_key = own_copy(given) if self.scorer else None, has_key
            if isinstance(run, NewRun):
                sample.size = sum(len(record.packed) for record in (run.created, *run.inherited))
            yield sample, SampleInfo(key, number, index, stored, labels), run

    def _options_for(self, row: Any) -> RunOptions:
        values, files, deadline = self._options.get("values"), self._options.get("files"), self._options.get("deadline")
        return RunOptions(
            tenant=self.job.tenant,
            limits=self._options.get("limits"),
            values=values(row) if callable(values) else values,
            files=files(row) if callable(files) else files,
            deadline=deadline if isinstance(deadline, datetime) else None,
        )

    def _new(self, sample: Sample, input: Any, options: RunOptions) -> NewRun | Failure:
        deadline = self._options.get("deadline")
        seconds = deadline.total_seconds() if isinstance(deadline, timedelta) else None
        try:
            check_names(tenant=self.job.tenant, run_id=sample.run_id)
            named = options | {"run_id": sample.run_id}
            run = new_run(self._root, self._version, input, named, sample=sample.info.sample, time_limit=seconds)
            reuse = self.job.settings.reuse
            return reusing(run, sample_run_id(reuse, sample.info.key, sample.info.sample)) if reuse else run
        except Exception as error:
            return _refusal(error)


def _as_data(columns: Mapping[str, Any]) -> dict[str, Any]:
    """A kept column may hold any object. The store gets the text of one that is not data."""
    data = {}
    for name, value in columns.items():
        try:
            data[name] = SHOWN.dump(value)
        except GreenroomError:
            data[name] = str(value)
    return data


def _refusal(error: Exception) -> Failure:
    return Failure(InvalidInput.code, Failure.of(error).message)
