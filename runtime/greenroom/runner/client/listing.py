"""The filters that all listings share, and the part of filtering that a store cannot do."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, TypedDict, get_args

from greenroom.core.codec import MESSAGES
from greenroom.core.journal.records import Created
from greenroom.core.options import require_known
from greenroom.schema.errors import InvalidInput
from greenroom.schema.events import RunStatus
from greenroom.schema.interrupts import Interrupt, InterruptKind
from greenroom.stores.protocol import RunFilter, RunRow, Store, StoredRun

_BATCH = 500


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
    created = run.created.read(Created)
    given = [message.text for message in MESSAGES.load(created.input)] if created.kind == "agent" else created.input
    return [run.row.run_id, run.row.session, given]


async def open_interrupts(
    store: Store, where: RunFilter, kind: InterruptKind | None, tool: str | None, text: str | None
) -> list[Interrupt]:
    if kind not in (None, *get_args(InterruptKind)):
        raise InvalidInput(f"An interrupt's kind is one of {', '.join(get_args(InterruptKind))}.")
    found: list[Interrupt] = []
    batch = where
    while len(found) < where.limit:
        page = await store.open_interrupts(batch)
        found += [each for run, raised in page if matches(each := raised.interrupt(run), kind, tool, text)]
        if len(page) < batch.limit:
            break
        batch = replace(batch, after_interrupt=(page[-1][0], page[-1][1].id), limit=max(where.limit, _BATCH))
    return found[: where.limit]


def matches(interrupt: Interrupt, kind: InterruptKind | None, tool: str | None, text: str | None) -> bool:
    chosen = kind in (None, interrupt.kind) and tool in (None, _tool(interrupt))
    return chosen and (text is None or _holds(interrupt.info, text))


def _tool(interrupt: Interrupt) -> str | None:
    if interrupt.kind == "approval":
        return str(interrupt.info["tool"])
    if interrupt.kind == "unknown_outcome" and interrupt.info["step"] == "tool":
        return str(interrupt.info["name"])
    return None


def _holds(data: Any, text: str) -> bool:
    return any(text in each for each in _strings(data))


def _strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, Mapping | list | tuple | set | frozenset):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from _strings(item)
