import json
from collections.abc import Sequence
from typing import Annotated, Any

from rich.text import Text
from typer import Option

from greenroom.cli import options
from greenroom.cli.interrupts import card_with_decision, card_with_flags
from greenroom.cli.log import log_line
from greenroom.cli.screen import STATUS_STYLES, Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import as_data, awaited, counted, harmless, moment, one_line, path_of, prose, spending
from greenroom.components.models.requests import RecordedRequest
from greenroom.core.codec import MESSAGES
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.journal.records import Created
from greenroom.runner.client.answers import decisions_in
from greenroom.runner.client.events import EventReader
from greenroom.runner.client.run import RECORDS_PER_READ, RunSummary
from greenroom.runner.client.trees import Awaited, waits_of
from greenroom.schema.errors import Failure, InvalidInput
from greenroom.schema.events import Event
from greenroom.schema.messages import Block, ProviderBlock, Reasoning, ToolCall, ToolResult
from greenroom.schema.messages import Text as TextBlock
from greenroom.stores.entities import RunRow
from greenroom.stores.protocol import Store


async def show(
    run_id: options.RunId,
    request: Annotated[
        int | None, Option(min=1, metavar="N", help="Print the run's Nth request to a model instead.")
    ] = None,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """Print what a run has done so far, and how it stands."""
    screen = Screen(as_json)
    async with existing_store(store) as operations:
        if request is not None:
            _print_request(screen, await operations.requests(run_id, tenant=tenant), request, as_json)
            return
        summary = await operations.summary(run_id, tenant=tenant)
        row = await operations.store.find(tenant, run_id)
        given, events = await _story_so_far(operations.store, row) if row else (None, [])
        interrupts = await operations.interrupts(run_id, tenant=tenant)
        decisions = await decisions_in(operations.store, row) if row else []
        waits = await waits_of(operations.store, row) if row else []
        children = await operations.children(run_id, tenant=tenant)
        completed = summary.status == "completed"
        output = (await operations.attach(run_id, tenant=tenant)).output if completed else None
    errors = [event.error for event in events if event.type == "end" and event.status == summary.status]
    error = errors[-1] if errors else None
    if as_json:
        story = {
            "input": given,
            "output": output,
            "error": error,
            "events": events,
            "waits": waits,
            "children": children,
        }
        screen.write_json(as_data(summary) | story | {"interrupts": interrupts, "decisions": decisions})
        return
    _print_story(screen, summary, given, events)
    _print_relations(screen, children, waits)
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
    facts += [f"child of {one_line(run.parent)}"] if run.parent else []
    screen.results.print(Text.assemble((f"Run {run.run_id} ", "bold"), (run.status, STATUS_STYLES[run.status])))
    screen.results.print(Text(" · ".join([*facts, spending(run.usage)]), "dim"))
    screen.results.print(Text.assemble(("\n> ", "bold cyan"), prose(given), "\n"))
    for event in events:
        if line := log_line(event):
            screen.results.print(Text.assemble((f"{moment(event.at, '%H:%M:%S')} {event.cursor:>3} ", "dim"), line))
        if event.type == "tool_result" and event.error and event.error.traceback:
            screen.results.print(Text(harmless(event.error.traceback.rstrip()), "dim"))


def _print_relations(screen: Screen, children: Sequence[RunSummary], waits: Sequence[Awaited]) -> None:
    if children or waits:
        screen.results.print()
    for child in children:
        status, facts = (child.status, STATUS_STYLES[child.status]), f" {child.root} · {spending(child.usage)}"
        screen.results.print(
            Text.assemble((f"Child {one_line(child.run_id)} ", "bold"), status, (" " + one_line(facts), "dim"))
        )
    for wait in waits:
        what = one_line(awaited(wait.name, wait.until, wait.children))
        screen.results.print(Text.assemble((path_of(wait.address), "bold"), (" still waits ", "cyan"), what))


def _print_request(screen: Screen, requests: Sequence[RecordedRequest], number: int, as_json: bool) -> None:
    if number > len(requests):
        raise InvalidInput(f"The run has {counted(len(requests), 'model request')} on record, so no number {number}.")
    request = requests[number - 1]
    if as_json:
        screen.write_json(request)
        return
    lines = [f"Request {number} of {len(requests)} · {request.address} · {request.served_model}"]
    lines += [f"{name}: {_json(value)}" for name, value in request.settings.items()]
    for tool in request.tools:
        lines += ["", f"[tool {tool.name}]", tool.description, _json(tool.parameters)]
    for message in request.messages:
        lines += ["", f"[{message.role}]", *map(_block, message.content)]
    if request.reply:
        lines += ["", "[reply]", *map(_block, request.reply.content)]
    if request.error:
        lines += ["", "[error]", request.error.message]
    screen.write(harmless("\n".join(lines)))


def _block(block: Block) -> str:
    match block:
        case TextBlock():
            return block.text
        case Reasoning():
            return f"(reasoning) {block.text}"
        case ToolCall():
            return f"(call {block.id}) {block.name} {block.arguments}"
        case ToolResult():
            outcome = "error" if block.is_error else "result"
            return f"({outcome} of {block.call_id}) " + "\n".join(map(_block, block.content))
        case ProviderBlock():
            return f"({block.kind}) {_json(block.provider)}"
    inline = f"{block.media_type}, {counted(len(block.data or b''), 'byte')}"
    return f"({block.type}) {block.url or inline}"


def _json(value: Any) -> str:
    return json.dumps(as_data(value), ensure_ascii=False)


def _failure(error: Failure) -> Text:
    details = "".join(f"\n{part}" for part in (error.address and f"at {error.address}", error.traceback) if part)
    return Text.assemble((harmless(error.message), "red"), (harmless(details.rstrip()), "dim"))
