from typing import Annotated

from rich.text import Text
from typer import Argument

from greenroom.cli import options
from greenroom.cli.interrupts import card_with_commands, card_with_flags
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.waiting import Selection
from greenroom.cli.wording import one_line
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.interrupts import Interrupt


async def inbox(
    target: Annotated[
        str | None, Argument(metavar="[TARGET]", help="Print the commands that answer this program's runs.")
    ] = None,
    job: options.OfJob = None,
    tool: options.OfTool = None,
    kind: options.OfKind = None,
    limit: options.Limit = 50,
    as_json: options.Json = False,
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """List what waits for an answer, oldest first."""
    screen, program = Screen(as_json), Program(target, store, host, address, tenant) if target else None
    async with existing_store(program.runner.location if program else store) as operations:
        found = await Selection(job, tool, kind).oldest(operations, tenant, limit + 1)
        by_run: dict[str, list[Interrupt]] = {}
        for interrupt in found[:limit]:
            by_run.setdefault(interrupt.run_id, []).append(interrupt)
        if as_json:
            screen.write_json(found[:limit])
        else:
            for run_id, interrupts in by_run.items():
                _print_run(screen, program, (await operations.summary(run_id, tenant=tenant)).root, interrupts)
            if not found:
                screen.note("Nothing that matches is waiting." if job or tool or kind else "Nothing is waiting.")
            elif not program:
                screen.note("These are flags of `resume`. For whole commands, name the program: inbox app.py:agent")
    if len(found) > limit:
        screen.note("There are more: raise --limit.")


def _print_run(screen: Screen, program: Program | None, root: str, interrupts: list[Interrupt]) -> None:
    screen.results.print(Text.assemble((f"Run {interrupts[0].run_id}", "bold"), (f"  {one_line(root)}\n", "dim")))
    for each in interrupts:
        if program and root in program.runner.roots:
            screen.results.print(card_with_commands(each, program), end="\n\n")
        else:
            screen.results.print(card_with_flags(each), end="\n\n")
