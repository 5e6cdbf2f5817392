from datetime import timedelta
from typing import Annotated

from typer import Option

from greenroom.cli import options
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import counted, seconds_in
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import InvalidInput


async def prune(
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 30d, 12h, 15m or 0s.")],
    job: Annotated[str | None, Option(metavar="ID", help="Only this job, even if it was stopped halfway.")] = None,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """Delete finished runs. Paused and running ones stay."""
    if (seconds := seconds_in(older_than)) is None:
        raise InvalidInput("--older-than takes a number and a unit, such as 30d, 12h, 15m or 0s.")
    screen = Screen(as_json)
    async with existing_store(store) as operations:
        deleted = await operations.prune(timedelta(seconds=seconds), job=job, tenant=tenant)
    if as_json:
        screen.write_json({"deleted": deleted})
    else:
        screen.write(f"Deleted {counted(deleted, 'run')}.")
