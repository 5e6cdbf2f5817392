"""Pointing a job's runs at those of an earlier job, whose model replies they may use."""

from dataclasses import replace

from greenroom.core.codec import pack
from greenroom.core.journal.records import Created, to_data
from greenroom.schema.errors import InvalidInput, RunNotFound
from greenroom.stores.entities import NewRun
from greenroom.stores.protocol import Store


async def require_reusable(store: Store, tenant: str, job_id: str, earlier: str) -> None:
    if earlier == job_id:
        raise InvalidInput(f"Job {job_id} cannot reuse itself. Give the new job an id of its own.")
    if await store.job(tenant, earlier) is None:
        raise RunNotFound(f"There is no job {earlier!r} to reuse. Check the id, the store and the tenant.")


def reusing(run: NewRun, earlier_run_id: str) -> NewRun:
    """The run, with what any worker needs to find its earlier replies."""
    created = replace(run.created.read(Created), reuse=earlier_run_id)
    return replace(run, created=replace(run.created, payload=pack(to_data(created))))
