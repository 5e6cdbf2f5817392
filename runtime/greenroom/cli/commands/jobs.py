from typing import Annotated

from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.jobs.report import show_report
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import one_line
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import InvalidInput


async def jobs(
    job_id: Annotated[str | None, Argument(metavar="[JOB]", help="The job to report on.")] = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Group the report by this input column.")] = None,
    limit: options.Limit = 50,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """List jobs, newest first, or report one job's counts and scores."""
    screen = Screen(as_json)
    if by is not None and job_id is None:
        raise InvalidInput("--by groups one job's report. Name the job.")
    async with existing_store(store) as operations:
        if job_id is not None:
            report = await operations.report(job_id, by=by, tenant=tenant)
            return screen.write_json(report) if as_json else show_report(screen, report, by)
        found = await operations.jobs(tenant=tenant, limit=limit + 1)
    if as_json:
        screen.write_json(found[:limit])
    elif not found:
        screen.note("No jobs.")
    else:
        for job in found[:limit]:
            counts = " · ".join(f"{count:,} {status}" for status, count in job.counts.items())
            screen.write(f"{one_line(job.job_id)}  {counts}")
    if len(found) > limit:
        screen.note("There are more: raise --limit.")
    return None
