"""The filters that all listings share, and the part of filtering that a store cannot do."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, TypedDict, get_args

from greenroom.core.codec import MESSAGES
from greenroom.core.journal.inbox import InterruptRecord
from greenroom.core.journal.records import Created
from greenroom.core.options import require_known
from greenroom.runner.client.answers import Decision
from greenroom.schema.errors import InvalidInput
from greenroom.schema.events import RunStatus
from greenroom.schema.interrupts import Interrupt, InterruptKind
from greenroom.stores.entities import RunFilter, RunRow, SessionSummary, StoredRun
from greenroom.stores.protocol import Store

_BATCH = 500
_TITLE_LENGTH = 80
_ReadInterrupts = Callable[[RunFilter], Awaitable[list[tuple[str, InterruptRecord]]]]


class Filters(TypedDict, total=False):
    """A choice of runs. An interrupt is listed if its run is chosen, and a session or a job if any of its runs is.

    `since` and `until` bound when a run was created. A timedelta is that long ago.
    """

    root: str | None
    status: RunStatus | None
    session: str | None
    job: str | None
    since: datetime | timedelta | None
    until: datetime | timedelta | None


def run_filter(tenant: str, filters: Filters) -> RunFilter:
    require_known("a listing", filters, Filters.__annotations__, InvalidInput)
    if (status := filters.get("status")) not in (None, *get_args(RunStatus)):
        raise InvalidInput(f"A status is one of {', '.join(get_args(RunStatus))}.")
    return RunFilter(
        tenant,
        [status] if status else (),
        filters.get("session"),
        filters.get("root"),
        filters.get("job"),
        created_since=_unix_time(filters.get("since")),
        created_before=_unix_time(filters.get("until")),
    )


def _unix_time(moment: object) -> float | None:
    match moment:
        case None:
            return None
        case timedelta():
            return time.time() - moment.total_seconds()
        case datetime():
            return moment.timestamp()
    raise InvalidInput("since and until are each a datetime, or a timedelta before now.")


def session_position(cursor: str) -> tuple[float, str]:
    updated_at, _, session = cursor.partition(":")
    try:
        return float(updated_at), session
    except ValueError:
        raise InvalidInput("before is the cursor of the last session on the previous page.") from None


async def runs_with_text(store: Store, tenant: str, where: RunFilter, text: str) -> list[RunRow]:
    """The store finds the text among packed bytes, where it may be only a field's name. So each find is checked."""
    found: list[RunRow] = []
    batch = replace(where, text=text, limit=min(where.limit, _BATCH))
    while len(found) < where.limit:
        rows = await store.runs(batch)
        stored = await store.stored(tenant, [row.run_id for row in rows])
        found += [row for row in rows if row.run_id in stored and _holds(_searched(stored[row.run_id]), text)]
        if len(rows) < batch.limit:
            break
        batch = replace(batch, before=rows[-1].key, limit=_BATCH)
    return found[: where.limit]


def _searched(run: StoredRun) -> list[Any]:
    return [run.row.run_id, run.row.session, _given(run)]


def _given(run: StoredRun) -> Any:
    created = run.created.read(Created)
    return [message.text for message in MESSAGES.load(created.input)] if created.kind == "agent" else created.input


async def titled_sessions(
    store: Store, tenant: str, where: RunFilter, before: tuple[float, str] | None
) -> list[SessionSummary]:
    """Those whose name or first input holds the filter's text, if it has any."""
    found: list[SessionSummary] = []
    batch = replace(where, limit=min(where.limit, _BATCH))
    while len(found) < where.limit:
        sessions = await store.sessions(batch, before)
        stored = await store.stored(tenant, [session.first_run_id for session in sessions])
        for session in sessions:
            given = _given(stored[session.first_run_id]) if session.first_run_id in stored else None
            if where.text is None or _holds([session.session, given], where.text):
                found.append(replace(session, title=_first_words(given)))
        if len(sessions) < batch.limit:
            break
        before = sessions[-1].updated_at, sessions[-1].session
    return found[: where.limit]


def _first_words(given: Any) -> str:
    words = " ".join(" ".join(_strings(given)).split(maxsplit=_TITLE_LENGTH))
    return words if len(words) <= _TITLE_LENGTH else f"{words[: _TITLE_LENGTH - 1]}…"


@dataclass(frozen=True, slots=True)
class InterruptSearch:
    """A choice of interrupts, by what only their records say."""

    kind: InterruptKind | None
    tool: str | None
    text: str | None

    def __post_init__(self) -> None:
        if self.kind not in (None, *get_args(InterruptKind)):
            raise InvalidInput(f"An interrupt's kind is one of {', '.join(get_args(InterruptKind))}.")

    def matches(self, run_id: str, raised: InterruptRecord) -> bool:
        interrupt = raised.interrupt(run_id)
        if self.kind not in (None, interrupt.kind) or self.tool not in (None, _tool(interrupt)):
            return False
        if self.text in (None, run_id):
            return True
        decision = None if raised.is_open else Decision.of(run_id, raised)
        searched = [interrupt.info, decision and [decision.by, decision.reason, decision.arguments, decision.value]]
        wanted = str(self.text).casefold()
        return any(wanted in str(value).casefold() for value in _values(searched) if value is not None)

    async def find(self, read: _ReadInterrupts, where: RunFilter) -> list[tuple[str, InterruptRecord]]:
        found: list[tuple[str, InterruptRecord]] = []
        async with aclosing(self._batches(read, where)) as batches:
            async for batch in batches:
                if len(found := found + batch) >= where.limit:
                    break
        return found[: where.limit]

    async def count(self, read: _ReadInterrupts, where: RunFilter) -> int:
        return sum([len(batch) async for batch in self._batches(read, replace(where, limit=_BATCH))])

    async def _batches(
        self, read: _ReadInterrupts, where: RunFilter
    ) -> AsyncGenerator[list[tuple[str, InterruptRecord]], None]:
        while page := await read(where):
            yield [each for each in page if self.matches(*each)]
            if len(page) < where.limit:
                break
            where = replace(where, after_interrupt=(page[-1][0], page[-1][1].id), limit=max(where.limit, _BATCH))


def _tool(interrupt: Interrupt) -> str | None:
    if interrupt.kind == "approval":
        return str(interrupt.info["tool"])
    if interrupt.kind == "unknown_outcome" and interrupt.info["step"] == "tool":
        return str(interrupt.info["name"])
    return None


def _holds(data: Any, text: str) -> bool:
    return any(text in each for each in _strings(data))


def _strings(data: Any) -> Iterator[str]:
    return (value for value in _values(data) if isinstance(value, str))


def _values(data: Any) -> Iterator[Any]:
    if isinstance(data, Mapping | list | tuple | set | frozenset):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from _values(item)
    else:
        yield data
