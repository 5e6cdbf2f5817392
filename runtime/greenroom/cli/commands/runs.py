import time
from typing import Annotated

from rich.table import Table
from rich.text import Text
from typer import Option

from greenroom.cli import options
from greenroom.cli.parsing import time_from
from greenroom.cli.screen import STATUS_STYLES, Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import dollars, none_in, one_line, span
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.runner.client.listing import Filters

# Wide enough for any row, so that an id is never clipped or split.
_WIDTH = 4096


async def runs(
    status: options.OfStatus = None,
    root: options.OfRoot = None,
    session: options.OfSession = None,
    job: options.OfJob = None,
    since: options.Since = None,
    until: options.Until = None,
    text: Annotated[
        str | None, Option("--text", metavar="TEXT", help="Only with this in the id, session or input.")
    ] = None,
    limit: options.Limit = 50,
    before: Annotated[str | None, Option(metavar="RUN_ID", help="Only runs older than this one.")] = None,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """List runs, newest first."""
    screen = Screen(as_json)
    filters = Filters(
        root=root,
        status=status,
        session=session,
        job=job,
        since=time_from("--since", since),
        until=time_from("--until", until),
    )
    async with existing_store(store) as operations:
        found = await operations.runs(text=text, tenant=tenant, limit=limit + 1, before=before, **filters)
    listed = found[:limit]
    if as_json:
        screen.write_json(listed)
    elif not listed:
        screen.note(none_in(tenant, "No runs"))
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
