from typing import Annotated

from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.jobs.report import show_comparison
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.core.journal.protocol import DEFAULT_TENANT


async def compare(
    a: Annotated[str, Argument(metavar="JOB_A", help="The job to measure from.")],
    b: Annotated[str, Argument(metavar="JOB_B", help="The job to set against it.")],
    limit: Annotated[int, Option(min=0, metavar="N", help="List at most this many changed rows of each score.")] = 10,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """Compare two scored jobs row by row: each score's difference, its interval, and the rows that changed most."""
    screen = Screen(as_json)
    async with existing_store(store) as operations:
        comparison = await operations.compare(a, b, tenant=tenant)
    return screen.write_json(comparison) if as_json else show_comparison(screen, comparison, limit)
