"""A job: one run for each row, which can be killed and mapped again without repeating finished work."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic

from greenroom.core.codec import Coder
from greenroom.core.futures import cancel_and_wait, error_of, wait_for_event
from greenroom.jobs.scoring import Scorer
from greenroom.runner.client.job_results import ROWS_PER_LOOKUP, JobItem, JobSummary, item_of, summary_of, whole_result
from greenroom.runner.client.job_scoring import Scoring
from greenroom.runner.client.job_submission import DEFAULT_CONCURRENCY, Sample, Submission
from greenroom.runner.client.link import Link
from greenroom.runner.client.run import Out, Result
from greenroom.runner.coordinator.claims import POLL_SECONDS
from greenroom.runner.coordinator.jobs import BYTES_AT_WORK
from greenroom.runner.wire import Ending
from greenroom.schema.errors import Conflict, Failure
from greenroom.stores.entities import UNDER_WAY
from greenroom.stores.protocol import Store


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

    def count(self, item: JobItem[Any]) -> None:
        self.completed += item.result.status == "completed"
        self.failed += item.result.status in ("failed", "cancelled")
        self.unscored += item.score_error is not None
        self.tokens += item.result.usage.tokens


class Job(Generic[Out]):
    """One run for each sample of each row. Iterating it does the work, and gives an item for each, paused ones last.

    Either way the rows go to the store, and claim loops run them. Iterating keeps only a short queue there.
    """

    def __init__(
        self,
        submission: Submission,
        store: Store,
        links: Sequence[Link],
        codec: Coder[Out],
        open_scorer: Callable[[Scorer], AbstractAsyncContextManager[Scoring]],
    ) -> None:
        self.id, self.tenant, self.progress = submission.job.job_id, submission.job.tenant, JobProgress()
        self._submission, self._store, self._links, self._codec = submission, store, links, codec
        self._open_scorer = open_scorer
        self._scoring: Scoring | None = None
        # A sample is in one of these four until its item has been given.
        self._under_way: dict[str, Sample] = {}
        self._paused: dict[str, Sample] = {}
        self._being_scored: set[asyncio.Task[None]] = set()
        self._finished: deque[JobItem[Out]] = deque()
        self._bytes = self._paused_given = 0
        self._moved = asyncio.Event()
        self._error: BaseException | None = None
        self._look_at, self._is_halting = 0.0, False

    async def detach(self) -> JobSummary:
        """Put every row in the store for workers, and return without waiting for them."""
        async with self._submission.opened(self._links[0].claimant.owner, detached=True):
            while not self._submission.is_whole:
                await self._submission.add()
        return await summary_of(self._store, self.tenant, self.id)

    async def __aiter__(self) -> AsyncGenerator[JobItem[Out], None]:
        async with AsyncExitStack() as cleanup:
            await cleanup.enter_async_context(self._submission.opened(self._links[0].claimant.owner, detached=False))
            if scorer := self._submission.scorer:
                self._scoring = await cleanup.enter_async_context(self._open_scorer(scorer))
                cleanup.push_async_callback(lambda: cancel_and_wait(self._being_scored))
            cleanup.callback(self._ask_for_claims, False)
            self._coordinators = [link.stand_by() for link in self._links]
            while await self._advance():
                while self._finished:
                    self.progress.count(self._finished[0])
                    yield self._finished.popleft()

    def _hear(self, tenant: str, job: str, run_id: str, outcome: Ending | Failure) -> None:
        """This Runner's coordinators say how their rows end, which spares a look in the store."""
        sample = self._under_way.get(run_id) or self._paused.get(run_id)
        if sample is None or (tenant, job) != (self.tenant, self.id):
            return
        if isinstance(outcome, Failure):
            self._fail(outcome.exception())
        elif outcome.record.seq > sample.cursor:
            self._settle(sample, Result.of(run_id, outcome, self._codec))

    async def _advance(self) -> bool:
        """Keep the queue full until some samples have finished. False once every item has been given."""
        concurrency, loop = self._submission.job.concurrency or DEFAULT_CONCURRENCY, asyncio.get_running_loop()
        while True:
            self._moved.clear()
            self.progress.running = min(concurrency, len(self._under_way) + len(self._being_scored))
            self.progress.paused = len(self._paused) + self._paused_given
            room = 2 * concurrency - len(self._under_way) - len(self._being_scored)
            if self._finished:
                return True
            if self._error:
                raise self._error
            if loop.time() >= self._look_at:
                await self._look()
            # The queue is refilled in batches, well before it runs dry.
            elif room > concurrency // 2 and self._bytes < 2 * BYTES_AT_WORK and not self._submission.is_whole:
                await self._add(room)
            elif self._under_way or self._being_scored:
                await wait_for_event(self._moved, self._look_at - loop.time())
            elif self._paused:
                await self._give_paused()
            else:
                await self._check_job()
                if not self._error:
                    return False

    async def _add(self, room: int) -> None:
        for sample in await self._submission.add(room):
            if (result := sample.result) is None:
                self._hold(sample)
            elif sample.is_refused:
                # Its id may be that of another row, whose key it repeats.
                self._finished.append(item_of(sample.info, result))
            else:
                self.progress.reused += result.status != "paused"
                self._settle(sample, result)
        self._ask_for_claims(True)

    def _ask_for_claims(self, wanted: bool) -> None:
        for link in self._links:
            link.follow_job(self._submission.id, self._hear if wanted else None)

    async def _look(self) -> None:
        """Find the rows that other processes have finished, and whether the job may go on."""
        for coordinator in self._coordinators:
            if coordinator.done() and (error := error_of(coordinator)):
                raise error
        statuses = await self._store.statuses(self.tenant, self.id, list(self._under_way)) if self._under_way else {}
        ended = [run_id for run_id in self._under_way if statuses.get(run_id) not in UNDER_WAY]
        await self._check_job()
        for start in range(0, len(ended), ROWS_PER_LOOKUP):
            for sample, result in await self._results(ended[start : start + ROWS_PER_LOOKUP], self._under_way):
                if result:
                    self._settle(sample, result)
        # Workers that are taking rows would otherwise empty the queue between two looks.
        pause = POLL_SECONDS * (1 + len(statuses) // 1000) / (5 if self._finished and ended else 1)
        self._look_at = asyncio.get_running_loop().time() + pause

    async def _check_job(self) -> None:
        """A job that has halted lets its rows at work finish first."""
        job = await self._store.job(self.tenant, self.id)
        if (
            job is None
            or job.submission != self._submission.id
            or (job.halt and "running" not in (await self._store.job_activity(self.tenant, self.id)).counts)
        ):
            self._fail(self._submission.why_ended(job))
        self._is_halting = bool(job and job.halt)

    async def _results(self, run_ids: list[str], held: dict[str, Sample]) -> list[tuple[Sample, Result[Out] | None]]:
        """For those that are still `held` once the store has answered."""
        stored = await self._store.stored(self.tenant, [run_id for run_id in run_ids if run_id in held])
        ours = {run_id: found for run_id, found in stored.items() if found.row.job == self.id}
        results = {run_id: await whole_result(self._store, found, self._codec) for run_id, found in ours.items()}
        for run_id in () if self._is_halting else (held.keys() & run_ids) - ours.keys():
            self._fail(Conflict(f"The run {run_id} is no longer in job {self.id}. Run the job again."))
        return [(held[run_id], results[run_id]) for run_id in run_ids if run_id in held and run_id in results]

    async def _give_paused(self) -> None:
        """Rows that have been answered are waited for first."""
        if not self._paused_given:
            statuses = await self._store.statuses(self.tenant, self.id, list(self._paused))
            for run_id in [run_id for run_id in self._paused if statuses.get(run_id) != "paused"]:
                self._hold(self._paused.pop(run_id))
            if self._under_way:
                return
        for sample, result in await self._results(list(islice(self._paused, ROWS_PER_LOOKUP)), self._paused):
            del self._paused[sample.run_id]
            if result and result.status == "paused":
                self._paused_given += 1
                self._finished.append(item_of(sample.info, result))
            else:
                self._hold(sample)

    def _hold(self, sample: Sample) -> None:
        self._under_way[sample.run_id] = sample
        self._bytes += sample.size

    def _settle(self, sample: Sample, result: Result[Out]) -> None:
        if self._under_way.pop(sample.run_id, None):
            self._bytes -= sample.size
        self._paused.pop(sample.run_id, None)
        sample.result = None
        if result.status == "paused":
            self._paused[sample.run_id] = sample
        elif self._scoring and result.status == "completed":
            self._bytes += sample.size
            self._being_scored.add(task := asyncio.create_task(self._score(self._scoring, sample, result)))
            task.add_done_callback(self._end_scoring)
        else:
            self._finished.append(item_of(sample.info, result))
        self._moved.set()

    async def _score(self, scoring: Scoring, sample: Sample, result: Result[Out]) -> None:
        grade = await scoring.grade(self._submission.job, sample.info, sample.row, result)
        await self._store.save_grade(self._submission.job, sample.run_id, grade)
        self._bytes -= sample.size
        self._finished.append(item_of(sample.info, result, grade))

    def _end_scoring(self, task: "asyncio.Task[None]") -> None:
        self._being_scored.discard(task)
        self._fail(None if task.cancelled() else task.exception())

    def _fail(self, error: BaseException | None) -> None:
        """A job that stops reports one cause."""
        self._error = self._error or error
        self._moved.set()
