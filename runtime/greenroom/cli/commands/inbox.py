from rich.text import Text

from greenroom.cli import options
from greenroom.cli.interrupts import card_with_flags
from greenroom.cli.program import command_line, where_flags
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.waiting import Selection
from greenroom.cli.wording import harmless
from greenroom.runner.operations import DEFAULT_TENANT


async def inbox(
    job: options.OfJob = None,
    tool: options.OfTool = None,
    kind: options.OfKind = None,
    limit: options.Limit = 50,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """List what waits for an answer, oldest first."""
    screen = Screen(as_json)
    async with existing_store(store) as operations:
        found = await Selection(job, tool, kind).oldest(operations, tenant, limit + 1)
    listed = found[:limit]
    if as_json:
        screen.write_json(listed)
    elif not listed:
        screen.note("Nothing that matches is waiting." if job or tool or kind else "Nothing is waiting.")
    else:
        for run_id in dict.fromkeys(each.run_id for each in listed):
            command = command_line("resume", ["TARGET", run_id], where_flags(tenant, store=store))
            screen.results.print(Text.assemble((f"Run {run_id}  ", "bold"), (harmless(command), "cyan"), "\n"))
            for interrupt in (each for each in listed if each.run_id == run_id):
                screen.results.print(Text.assemble(card_with_flags(interrupt), "\n"))
    if len(found) > limit:
        screen.note("There are more: raise --limit.")
