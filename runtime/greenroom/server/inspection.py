"""The routes that look inside a run: what one step took and gave, and what the run did to its files."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from difflib import unified_diff
from functools import partial
from itertools import islice
from stat import S_ISDIR
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Response
from fastapi.responses import PlainTextResponse

from greenroom.agents.sessions import opening_messages
from greenroom.components.models.requests import RecordedRequest, blobs_of, read_requests
from greenroom.compose.run.scheduler import START
from greenroom.core.addresses import FILES_SCOPE, name_of
from greenroom.core.journal.records import Created, Done, Ended, FileChange, Record, Started, error_in, requests_in
from greenroom.schema.errors import RunNotFound
from greenroom.server.access import OpenRunner, Tenant, Tracebacks
from greenroom.server.bodies import MAX_CURSOR, ChangedFile, StepDetail, StepInput
from greenroom.server.encoding import Json, shown
from greenroom.server.intake import PathName
from greenroom.server.queries import require_known_query, stored_run
from greenroom.stores.entities import RunRow
from greenroom.stores.protocol import Store
from greenroom.stores.queries import past_of
from greenroom.workspace.files import stored_files, table_after
from greenroom.workspace.table import Entry, is_file_path

router = APIRouter(prefix="/api/runs/{run_id}", tags=["Runs"], dependencies=[Depends(require_known_query)])
RECORDS_PER_READ = 200


@router.get("/steps/{cursor}", response_model=StepDetail)
async def read_step(
    run_id: PathName,
    cursor: Annotated[int, Path(ge=1, le=MAX_CURSOR)],
    tenant: Tenant,
    runner: OpenRunner,
    tracebacks: Tracebacks,
) -> Response:
    """A step as it stood at one of its events. A node's `inputs` are what was sent to it, before any mapping."""
    stored = await stored_run(runner, tenant, run_id)
    journal = _Backwards(runner.store, stored.row.key, cursor)
    record = await anext(aiter(journal), None)
    if record is None or record.seq != cursor:
        raise RunNotFound(f"Run {run_id} has no cursor {cursor}. Take one from its events.")
    body = record.body
    return Json(
        StepDetail(
            record.address,
            await _inputs(journal, record.address, stored.created),
            body.value if isinstance(body, Done | Ended) else None,
            body.state.changes if isinstance(body, Done) and body.state else {},
            shown(error_in(body), tracebacks),
        )
    )


@router.get("/requests", response_model=list[RecordedRequest])
async def list_requests(
    run_id: PathName,
    address: str,
    tenant: Tenant,
    runner: OpenRunner,
    tracebacks: Tracebacks,
    first: Annotated[int, Query(ge=1, le=MAX_CURSOR, description="The cursor of the step's first event.")] = 1,
    last: Annotated[int | None, Query(ge=1, le=MAX_CURSOR, description="The cursor of its last event.")] = None,
) -> Response:
    """What the model step at `address` asked. Its events give the address, and the cursors that save reading."""
    stored, store = await stored_run(runner, tenant, run_id), runner.store
    records = (
        await store.records(stored.row.key)
        if last is None
        else await _with_bases(stored.row, store, address, first, last)
    )
    blobs = await blobs_of(records, partial(store.blobs, tenant, stored.row.key))
    requests = read_requests(records, blobs, await opening_messages(store, stored.row, stored.created))
    # Each request holds a whole conversation, so a subtree's could be far larger than the run.
    return Json([replace(each, error=shown(each.error, tracebacks)) for each in requests if each.address == address])


async def _with_bases(row: RunRow, store: Store, address: str, first: int, last: int) -> list[Record]:
    """A step's records between two cursors, after those of the earlier calls that its requests refer to."""
    found, bases = [], set[str | None]()
    async for record in _Backwards(store, row.key, last):
        if record.seq < first and not bases:
            break
        if (record.address == address and record.seq >= first) or (record.address in bases and record.phase == "done"):
            found.append(record)
            bases.discard(record.address)
            bases.update(request.base for request in requests_in(record.body) if request.base)
    return found[::-1]


class _Backwards:
    """A run's records from a cursor back to its start. What a step needs is near it, so they are read on demand."""

    def __init__(self, store: Store, run: int, cursor: int) -> None:
        self._store, self._run, self._unread = store, run, cursor
        self._pages: list[list[Record]] = []

    async def __aiter__(self) -> AsyncIterator[Record]:
        number = 0
        while number < len(self._pages) or await self._read_page():
            for record in reversed(self._pages[number]):
                yield record
            number += 1

    async def _read_page(self) -> bool:
        if not (count := min(self._unread, RECORDS_PER_READ)):
            return False
        self._unread -= count
        self._pages.append(await self._store.records(self._run, self._unread, count))
        return bool(self._pages[-1])

    async def start_of(self, address: str) -> Record | None:
        return await anext((each async for each in self if each.address == address and each.phase == "started"), None)


async def _inputs(journal: _Backwards, address: str, created: Record) -> list[StepInput]:
    if address == created.address:
        return [StepInput(None, created.read(Created).input)]
    if (start := await journal.start_of(address)) is None:
        return []
    intent = start.read(Started)
    if intent.tool:
        return [StepInput(None, intent.tool.arguments)]
    if intent.call and intent.call.input:
        return [StepInput(None, intent.call.input)]
    inputs = []
    for source in intent.sources or ():
        if source == START:
            inputs += await _inputs(journal, address.rpartition("/")[0], created)
        else:
            inputs += await _sent(journal, source, start)
    return inputs


async def _sent(journal: _Backwards, source: str, node: Record) -> list[StepInput]:
    """What `source` sent to a node since the node's last visit. From inside a loop, that may be several values."""
    stem, _, visit = node.address.rpartition("#")
    last_visit = await journal.start_of(f"{stem}#{int(visit) - 1}") if visit != "1" else None
    graph, name = node.address.rpartition("/")[0], name_of(node.address)
    outputs, picking = [], set()
    async for record in journal:
        if record.phase != "done":
            continue
        above, _, segment = record.address.rpartition("/")
        if record.kind == "decision" and segment.startswith("branch#") and name in record.read(Done).value:
            picking.add(above)
        elif above == graph and name_of(segment) == source:
            if last_visit and record.round < last_visit.round:
                break
            # A DAG has only the one round.
            if record.round < node.round or node.round == 1:
                outputs.append(record)
            if segment.endswith("#1"):
                break
    # If no branch picked the node, an edge took it every output.
    sent = [each for each in outputs if each.address in picking] or outputs
    return [StepInput(each.address, each.read(Done).value) for each in reversed(sent)]


@router.get("/changes", response_model=list[ChangedFile])
async def list_changes(run_id: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    """The files that differ from the workspace as the run found it, in order of path."""
    versions = await _changed(runner.store, (await stored_run(runner, tenant, run_id)).row)
    return Json(
        [
            ChangedFile(path, "deleted" if not new.mode else "changed" if old.mode or new.original else "added")
            for path, (old, new) in versions.items()
        ]
    )


@router.get("/changes/{path:path}", response_class=PlainTextResponse)
async def read_change(run_id: PathName, path: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    """The hunks of a unified diff. The store lacks a sandbox's folder, so a first change to a file there is all new."""
    versions = await _changed(runner.store, (await stored_run(runner, tenant, run_id)).row)
    if path not in versions:
        raise RunNotFound(f"Run {run_id} has not changed {path[:300]!r}. Take a path from its list of changes.")
    diff = await asyncio.to_thread(_diff, *versions[path])
    return PlainTextResponse(diff, headers={"X-Content-Type-Options": "nosniff"})


async def _changed(store: Store, row: RunRow) -> dict[str, tuple[Entry, Entry]]:
    """By path, each file before and after the run. One that is not there has the mode 0."""
    past, (_, own) = await past_of(store, row, FILES_SCOPE), await store.scope(row.key, FILES_SCOPE)
    # The files that a run was given belong to no step.
    given, made = [each for each in own if not each.address], [each.read(FileChange) for each in own if each.address]
    before = table_after(replace(past, turns=[*past.turns, given]))
    after = await stored_files(store, row)
    paths = sorted({path for change in made for path in change.entries or [change.path] if is_file_path(path)})
    versions = {path: (before.entry(path) or Entry(0), after.entry(path) or Entry(0)) for path in paths}
    return {path: pair for path, pair in versions.items() if pair[0] != pair[1] and not S_ISDIR(pair[1].mode)}


def _diff(old: Entry, new: Entry) -> str:
    if any(each.mode and each.text is None for each in (old, new)):
        return "This is not a text file.\n"
    before, after = ((each.text or "").splitlines(keepends=True) for each in (old, new))
    hunks = islice(unified_diff(before, after), 2, None)
    note = "\\ The earlier version is in the sandbox's folder.\n" if new.original and not old.mode else ""
    return note + "".join(line if line.endswith("\n") else f"{line}\n\\ No newline\n" for line in hunks)
