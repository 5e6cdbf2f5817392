import time
from typing import Annotated

from rich.table import Table
from rich.text import Text
from typer import Option

from greenroom.cli import options
from greenroom.cli.screen import STATUS_STYLES, Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import dollars, one_line, span
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.events import RunStatus

# Wide enough for any row, so that an id is never clipped or split.
_WIDTH = 4096


async def runs(
    status: Annotated[RunStatus | None, Option(metavar="STATUS", help=f"One of {', '.join(STATUS_STYLES)}.")] = None,
    session: Annotated[str | None, Option(metavar="NAME", help="Only this session's runs.")] = None,
    limit: options.Limit = 50,
    before: Annotated[str | None, Option(metavar="RUN_ID", help="Only runs older than this one.")] = None,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """List runs, newest first."""
    screen = Screen(as_json)
    async with existing_store(store) as operations:
        found = await operations.runs(status=status, session=session, tenant=tenant, limit=limit + 1, before=before)
    listed = found[:limit]
    if as_json:
        screen.write_json(listed)
    elif not listed:
        screen.note("No runs.")
    else:
        table = Table("RUN", "STATUS", "ROOT", "SESSION", "UPDATED", box=None, pad_edge=False, header_style="dim")
        table.add_column("TOKENS", justify="right")
        table.add_column("COST", justify="right")
        for each in listed:
            table.add_row(
                Text(each.run_id, "bold"),
                Text(each.status, STATUS_STYLES[each.status]),
                Text(one_line(each.root)),
                Text(each.session or "-"),
                f"{span(time.time() - each.updated_at)} ago",
                f"{each.usage.tokens:,}",
                dollars(each.usage.cost),
            )
        screen.results.width = _WIDTH
        screen.results.print(table)
    if len(found) > limit:
        screen.note(f"There are more: add --before {listed[-1].run_id}")
