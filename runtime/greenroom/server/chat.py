"""The routes that give runs as the turns of a conversation: what was said, what was called, and how it ended."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import APIRouter, Depends, Request, Response

from greenroom.core.codec import MESSAGES
from greenroom.core.journal.records import Created, Ended, Record
from greenroom.runner.client.answers import Decision, decisions_in
from greenroom.runner.client.events import EventReader
from greenroom.runner.client.run import RunSummary
from greenroom.runner.runner import Runner
from greenroom.schema import events
from greenroom.schema.errors import Failure
from greenroom.schema.interrupts import Interrupt
from greenroom.schema.messages import File, Media
from greenroom.server.access import OpenRunner, Tenant
from greenroom.server.encoding import Json, shown
from greenroom.server.intake import PathName
from greenroom.server.markdown import Element, markdown_tree
from greenroom.server.queries import Limit, page_headers, require_known_query, stored_run

router = APIRouter(prefix="/api", tags=["Chat"], dependencies=[Depends(require_known_query)])
MAX_RESULT_LENGTH = 2000


@dataclass
class Attachment:
    """Media in a turn's input, without its content. `size` is in bytes."""

    name: str | None
    media_type: str | None
    size: int


@dataclass
class Reply:
    """What a model said. `markdown` is null if the text is to be shown as it is."""

    address: str
    agent: str
    text: str
    markdown: list[Element | str] | None = None
    type: Literal["reply"] = "reply"


@dataclass
class Call:
    """A call of a tool. A long `result` is cut short."""

    address: str
    name: str
    arguments: dict[str, Any]
    status: events.RunStatus = "running"
    result: str | None = None
    type: Literal["call"] = "call"


@dataclass
class Transcript:
    """One run as a turn. An agent's `input` is its text, and `lines` are in the order in which they began."""

    run: RunSummary
    input: Any
    attachments: list[Attachment]
    lines: list[Reply | Call]
    output: Any
    error: Failure | None
    unstopped: list[str]
    interrupts: list[Interrupt]
    decisions: list[Decision]


@router.get("/sessions/{session}/turns", response_model=list[Transcript])
async def list_turns(
    request: Request,
    session: PathName,
    tenant: Tenant,
    runner: OpenRunner,
    limit: Limit = 100,
    before: str | None = None,
) -> Response:
    """Newest first. A session that has not begun has none."""
    runs = await runner.runs(session=session, tenant=tenant, limit=limit + 1, before=before)
    total = await runner.count(session=session, tenant=tenant)
    headers = page_headers(request, total, before=runs[limit - 1].run_id if len(runs) > limit else None)
    return Json([await _transcript(runner, tenant, run.run_id) for run in runs[:limit]], headers=headers)


@router.get("/runs/{run_id}/turn", response_model=Transcript)
async def read_turn(run_id: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    return Json(await _transcript(runner, tenant, run_id))


async def _transcript(runner: Runner[Any, Any], tenant: str, run_id: str) -> Transcript:
    stored = await stored_run(runner, tenant, run_id)
    # The row is read first, so the lines are never behind the status.
    records = await runner.store.records(stored.row.key)
    ending = stored.ending.read(Ended) if stored.ending else None
    return Transcript(
        RunSummary.of(stored.row),
        *_asked(stored.created.read(Created)),
        lines=_lines(_events(run_id, records)),
        output=ending.value if ending else None,
        error=shown(ending.error if ending else None, tracebacks=False),
        unstopped=(ending and ending.unstopped) or [],
        interrupts=await runner.interrupts(run_id, tenant=tenant),
        decisions=await decisions_in(runner.store, stored.row),
    )


def _asked(created: Created) -> tuple[Any, list[Attachment]]:
    if created.kind != "agent":
        return created.input, []
    messages = MESSAGES.load(created.input)
    media = [block for message in messages for block in message.content if isinstance(block, Media)]
    return "\n\n".join(message.text for message in messages), [
        Attachment(block.name if isinstance(block, File) else None, block.media_type, len(block.data or b""))
        for block in media
    ]


def _events(run_id: str, records: Iterable[Record]) -> Iterator[events.Event]:
    reader = EventReader(run_id, 0)
    for record in records:
        yield from reader.read(record)


def _lines(happened: Iterable[events.Event]) -> list[Reply | Call]:
    lines: dict[str, Reply | Call] = {}
    for event in happened:
        match event, lines.get(event.address):
            case events.TextDelta(address=address, agent=agent, text=text), _:
                # Read from the store, a reply comes in one piece.
                lines[address] = Reply(address, agent, text, markdown_tree(text))
            case events.Retracted(), Reply():
                del lines[event.address]
            case events.ToolCalled(address=address, name=name, arguments=arguments), _:
                lines[address] = Call(address, name, arguments)
            case events.ToolReturned(result=result), Call() as call:
                call.status = "failed" if result.is_error else "completed"
                call.result = result.text[:MAX_RESULT_LENGTH] + "…" * (len(result.text) > MAX_RESULT_LENGTH)
            case events.Ended(status=status), _:
                for line in lines.values():
                    if isinstance(line, Call) and line.status in ("running", "paused"):
                        line.status = status
    return list(lines.values())
