"""Scoring a job's samples: in the process that follows the job or, for a detached job, in the workers."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from greenroom.core.futures import cancel_and_wait
from greenroom.core.journal.recorder import own_copy
from greenroom.jobs.report import sample_run_id
from greenroom.jobs.reuse import reusing
from greenroom.jobs.scoring import Scorer, Scores, scores_job
from greenroom.runner.client.job_results import is_retried, result_of
from greenroom.runner.client.run import Result, Run
from greenroom.runner.client.submit import RunOptions, new_run
from greenroom.schema.errors import Failure, GreenroomError, StoreError
from greenroom.stores.entities import NewRun, StoredSample
from greenroom.stores.job_records import Grade, SampleInfo, StoredJob
from greenroom.stores.protocol import Store

logger = logging.getLogger("greenroom")
SAMPLES_AT_ONCE = 64
POLL_SECONDS = 0.2


class ScoringRuns(NamedTuple):
    """What is needed of the Runner whose root is a scorer. `resume` takes a tenant and a run's id."""

    start: Callable[[NewRun], Run[Scores]]
    resume: Callable[[str, str], Run[Scores]]


@dataclass
class Scoring:
    """A scorer at work. Each score is a run of its own, so a sample that is scored twice is paid for once."""

    scorer: Scorer
    _store: Store
    _runs: ScoringRuns

    async def grade(self, job: StoredJob, info: SampleInfo, row: Any, result: Result[Any]) -> Grade:
        try:
            return Grade((await self._run(job, info, row, result)).output)
        except StoreError:
            raise
        except Exception as error:
            return Grade(error=self.scorer.redactor.failure(Failure.of(error)))

    async def _run(self, job: StoredJob, info: SampleInfo, row: Any, result: Result[Any]) -> Result[Scores]:
        scorer, tenant, sample_id = self.scorer, job.tenant, result.run_id
        run_id = f"{scores_job(job.job_id)}:{scorer.name_for(sample_id, row, result.output)}"
        # A scorer that changed the output would otherwise change the sample's item too.
        lent = scorer.lent[tenant, run_id] = row, replace(result, _data=own_copy(result._data))
        try:
            if (stored := (await self._store.stored(tenant, [run_id])).get(run_id)) is None:
                new = new_run(scorer, None, sample_id, RunOptions(tenant=tenant, run_id=run_id), sample=info.sample)
                if reuse := job.settings.reuse:
                    name = scorer.name_for(sample_run_id(reuse, info.key, info.sample), row, result.output)
                    new = reusing(new, f"{scores_job(reuse)}:{name}")
                return await self._runs.start(replace(new, job=scores_job(job.job_id)))
            earlier = result_of(stored, scorer.reply_codec)
            if earlier is None or is_retried(earlier, job.settings.retry_failed) or stored.row.wake_at is not None:
                return await self._runs.resume(tenant, run_id)
            return earlier
        finally:
            if scorer.lent.get((tenant, run_id)) is lent:
                del scorer.lent[tenant, run_id]

    async def work(self, owner: str, is_stopping: Callable[[], bool]) -> None:
        """Score the samples of detached jobs as they complete, until cancelled."""
        at_work: dict[asyncio.Task[None], int] = {}
        unscored: set[int] = set()
        try:
            while True:
                for task in [each for each in at_work if each.done()]:
                    key = at_work.pop(task)
                    if error := task.exception():
                        logger.warning("A sample could not be scored, and will be tried again: %s", error)
                        unscored.add(key)
                room, taken = SAMPLES_AT_ONCE - len(at_work), []
                with suppress(StoreError):
                    if unscored:
                        await asyncio.sleep(1)
                        await self._store.release_unscored(owner, unscored)
                        unscored.clear()
                    if room and not is_stopping():
                        taken = await self._store.take_unscored(
                            owner, self.scorer.scored.name, self.scorer.digest, room
                        )
                at_work |= {asyncio.create_task(self._score(sample)): sample.row.key for sample in taken}
                if len(taken) == room:
                    await asyncio.wait(at_work, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            await cancel_and_wait(at_work)
            with suppress(GreenroomError):
                await self._store.release_unscored(owner, [*at_work.values(), *unscored])

    async def _score(self, sample: StoredSample) -> None:
        row = sample.row
        job = await self._store.job(row.tenant, row.job or "")
        stored = (await self._store.stored(row.tenant, [row.run_id])).get(row.run_id)
        if job and stored and (result := result_of(stored, self.scorer.scored.reply_codec)):
            if job.scorer != self.scorer.digest:
                raise GreenroomError(f"Job {job.job_id} has been given another scorer.")
            grade = await self.grade(job, sample.info, sample.info.details.get("row"), result)
            await self._store.save_grade(job, row.run_id, grade, row.epoch)
