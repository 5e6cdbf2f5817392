from collections.abc import Sequence
from typing import Any

from rich.text import Text

from greenroom.cli import options
from greenroom.cli.interrupts import card_with_decision, card_with_flags
from greenroom.cli.log import log_line
from greenroom.cli.screen import STATUS_STYLES, Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import as_data, harmless, moment, one_line, prose, spending
from greenroom.core.codec import MESSAGES
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.journal.records import Created
from greenroom.runner.client.answers import decisions_in
from greenroom.runner.client.events import EventReader
from greenroom.runner.client.run import RECORDS_PER_READ, RunSummary
from greenroom.schema.errors import Failure
from greenroom.schema.events import Event
from greenroom.stores.protocol import RunRow, Store


async def show(
    run_id: options.RunId,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """Print what a run has done so far, and how it stands."""
    screen = Screen(as_json)
    async with existing_store(store) as operations:
        summary = await operations.summary(run_id, tenant=tenant)
        row = await operations.store.find(tenant, run_id)
        given, events = await _story_so_far(operations.store, row) if row else (None, [])
        interrupts = await operations.interrupts(run_id, tenant=tenant)
        decisions = await decisions_in(operations.store, row) if row else []
        completed = summary.status == "completed"
        output = (await operations.attach(run_id, tenant=tenant)).output if completed else None
    errors = [event.error for event in events if event.type == "end" and event.status == summary.status]
    error = errors[-1] if errors else None
    if as_json:
        story = {"input": given, "output": output, "error": error, "events": events}
        screen.write_json(as_data(summary) | story | {"interrupts": interrupts, "decisions": decisions})
        return
    _print_story(screen, summary, given, events)
    for decision in decisions:
        screen.results.print(Text.assemble("\n", card_with_decision(decision)))
    for interrupt in interrupts:
        screen.results.print(Text.assemble("\n", card_with_flags(interrupt)))
    if error:
        screen.results.print(Text.assemble("\n", _failure(error)))
    if completed:
        screen.write("\n" + prose(output, indent=2))


async def _story_so_far(store: Store, row: RunRow) -> tuple[Any, list[Event]]:
    """The input and the events. `attach` would wait for the end, which a run with no owner never reaches."""
    reader, given, events = EventReader(row.run_id, 0), None, list[Event]()
    while records := await store.records(row.key, reader.cursor, RECORDS_PER_READ):
        for record in records:
            if record.phase == "created":
                created = record.read(Created)
                given = created.input
                if created.kind == "agent":
                    given = "\n".join(message.text for message in MESSAGES.load(given))
            events += reader.read(record)
    return given, events


def _print_story(screen: Screen, run: RunSummary, given: Any, events: Sequence[Event]) -> None:
    facts = [one_line(run.root), *([f"session {run.session}"] if run.session else []), moment(run.created_at)]
    screen.results.print(Text.assemble((f"Run {run.run_id} ", "bold"), (run.status, STATUS_STYLES[run.status])))
    screen.results.print(Text(" · ".join([*facts, spending(run.usage)]), "dim"))
    screen.results.print(Text.assemble(("\n> ", "bold cyan"), prose(given), "\n"))
    for event in events:
        if line := log_line(event):
            screen.results.print(Text.assemble((f"{moment(event.at, '%H:%M:%S')} {event.cursor:>3} ", "dim"), line))
        if event.type == "tool_result" and event.error and event.error.traceback:
            screen.results.print(Text(harmless(event.error.traceback.rstrip()), "dim"))


def _failure(error: Failure) -> Text:
    details = "".join(f"\n{part}" for part in (error.address and f"at {error.address}", error.traceback) if part)
    return Text.assemble((harmless(error.message), "red"), (harmless(details.rstrip()), "dim"))
