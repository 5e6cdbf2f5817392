from typing import Annotated

from rich.text import Text
from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.interrupts import card_with_commands, card_with_flags
from greenroom.cli.parsing import time_from
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import none_in, one_line
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.runner.client.listing import Filters
from greenroom.schema.interrupts import Interrupt


async def inbox(
    target: Annotated[
        str | None, Argument(metavar="[TARGET]", help="Print the commands that answer this program's runs.")
    ] = None,
    root: options.OfRoot = None,
    status: options.OfStatus = None,
    session: options.OfSession = None,
    job: options.OfJob = None,
    since: options.Since = None,
    until: options.Until = None,
    tool: options.OfTool = None,
    kind: options.OfKind = None,
    text: Annotated[
        str | None, Option("--text", metavar="TEXT", help="Only with this in the call or question.")
    ] = None,
    limit: options.Limit = 50,
    after: Annotated[str | None, Option(metavar="RUN_ID:ID", help="Only what comes after this interrupt.")] = None,
    as_json: options.Json = False,
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """List what waits for an answer, oldest first."""
    screen, program = Screen(as_json), Program(target, store, host, address, tenant) if target else None
    filters = Filters(
        root=root,
        status=status,
        session=session,
        job=job,
        since=time_from("--since", since),
        until=time_from("--until", until),
    )
    async with existing_store(program.runner.location if program else store) as operations:
        found = await operations.interrupts(
            kind=kind, tool=tool, text=text, tenant=tenant, limit=limit + 1, after=after, **filters
        )
        by_run: dict[str, list[Interrupt]] = {}
        for interrupt in found[:limit]:
            by_run.setdefault(interrupt.run_id, []).append(interrupt)
        if as_json:
            screen.write_json(found[:limit])
        else:
            for run_id, interrupts in by_run.items():
                _print_run(screen, program, (await operations.summary(run_id, tenant=tenant)).root, interrupts)
            if not found:
                narrowed = any([tool, kind, text, after, *filters.values()])
                screen.note(none_in(tenant, "Nothing that matches is waiting" if narrowed else "Nothing is waiting"))
            elif not program:
                screen.note("These are flags of `resume`. For whole commands, name the program: inbox app.py:agent")
    if len(found) > limit:
        screen.note(f"There are more: add --after {found[limit - 1].run_id}:{found[limit - 1].id}")


def _print_run(screen: Screen, program: Program | None, root: str, interrupts: list[Interrupt]) -> None:
    screen.results.print(Text.assemble((f"Run {interrupts[0].run_id}", "bold"), (f"  {one_line(root)}\n", "dim")))
    for each in interrupts:
        if program and root in program.runner.roots:
            screen.results.print(card_with_commands(each, program), end="\n\n")
        else:
            screen.results.print(card_with_flags(each), end="\n\n")
