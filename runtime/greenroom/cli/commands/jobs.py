import asyncio
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.exits import ExitCode
from greenroom.cli.jobs.output import check_output, exit_code, record_of, writing
from greenroom.cli.jobs.progress import showing, standing, tally
from greenroom.cli.jobs.report import show_report
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import as_data, none_in, one_line
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.jobs.writers import Layout
from greenroom.runner.client.job import JobProgress
from greenroom.runner.client.job_results import JobSummary, required_job
from greenroom.runner.client.operations import Operations
from greenroom.schema.errors import Conflict, InvalidInput

WATCH_SECONDS = 0.5
_UNDER_WAY = "queued", "running"


async def jobs(
    job_id: Annotated[str | None, Argument(metavar="[JOB]", help="The job to report on.")] = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Group the report by this input column.")] = None,
    watch: Annotated[bool, Option("--watch", help="First follow the job until its work stops.")] = False,
    cancel: Annotated[bool, Option("--cancel", help="Empty its queue, and cancel its unfinished rows.")] = False,
    out: Annotated[Path | None, Option(metavar="OUTPUT", help="Write its records: .jsonl, .csv or .parquet.")] = None,
    limit: options.Limit = 50,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> ExitCode:
    """List jobs, newest first. Or report on one, watch it, cancel it or write its output."""
    screen, code = Screen(as_json), ExitCode.COMPLETED
    if job_id is None and (by is not None or watch or cancel or out):
        raise InvalidInput("--by, --watch, --cancel and --out are for one job. Name the job.")
    if out:
        check_output(out)
    async with existing_store(store) as operations:
        if job_id is None:
            _list(screen, await operations.jobs(tenant=tenant, limit=limit + 1), limit, tenant)
            return code
        job = await (operations.cancel_job if cancel else operations.job)(job_id, tenant=tenant)
        if watch:
            job = await _watch(screen, operations, tenant, job)
        progress = await _write(screen, operations, tenant, job, out) if out else _update(JobProgress(), job)
        report = await operations.report(job_id, by=by, tenant=tenant)
    if as_json:
        screen.write_json(as_data(report) | as_data(job))
    else:
        screen.write(f"{one_line(job_id)}  {standing(job)}")
        show_report(screen, report, by)
        if job.reason:
            screen.note(job.reason)
    if (watch or out) and not cancel:
        return exit_code(progress) if job.state in ("finished", "paused") else ExitCode.FAILED
    return code


def _list(screen: Screen, found: list[JobSummary], limit: int, tenant: str) -> None:
    if screen.as_json:
        screen.write_json(found[:limit])
    elif not found:
        screen.note(none_in(tenant, "No jobs"))
    else:
        for job in found[:limit]:
            screen.write(f"{one_line(job.job_id)}  {standing(job)}")
    if len(found) > limit:
        screen.note("There are more: raise --limit.")


def _update(progress: JobProgress, job: JobSummary) -> JobProgress:
    count = job.counts.get
    progress.completed, progress.running = count("completed", 0) - job.to_score, count("running", 0)
    progress.failed, progress.paused = count("failed", 0) + count("cancelled", 0), count("paused", 0)
    return progress


async def _watch(screen: Screen, operations: Operations, tenant: str, job: JobSummary) -> JobSummary:
    if job.state == "queued":
        screen.note("No worker has this job's program just now, so it waits for one.")
    with showing(screen, progress := _update(JobProgress(), job), job.total or sum(job.counts.values())):
        while job.state in _UNDER_WAY:
            # Counting a large job takes longer.
            await asyncio.sleep(WATCH_SECONDS * (1 + (job.total or 0) // 50_000))
            _update(progress, job := await operations.job(job.job_id, tenant=tenant))
    return job


async def _write(screen: Screen, operations: Operations, tenant: str, job: JobSummary, out: Path) -> JobProgress:
    if job.state in _UNDER_WAY:
        raise Conflict(f"Job {job.job_id} has rows still to run or score. Add --watch to wait for them.")
    settings, progress = (await required_job(operations.store, tenant, job.job_id)).settings, JobProgress()
    layout = Layout(settings.text_output, settings.samples > 1, settings.scored, settings.kept)
    with writing(out, tenant, job.job_id, layout) as write:
        async for item in operations.job_items(job.job_id, tenant=tenant):
            # A run from an earlier submission may have kept other columns.
            write(dict.fromkeys(layout.kept) | record_of(item))
            progress.count(item)
            progress.paused += item.result.status == "paused"
    screen.note(f"Wrote {out}: {tally(progress)}")
    return progress
