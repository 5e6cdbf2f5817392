"""A new run made from the beginning of another. It holds copies, so the original can be pruned."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from greenroom.agents.history import history_of
from greenroom.core.addresses import FILES_SCOPE, ROOT_SCOPE, scope_key
from greenroom.core.codec import MESSAGES, pack
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import Record
from greenroom.core.steps.interrupts import ID_BYTES
from greenroom.schema.errors import Conflict, InvalidInput
from greenroom.stores.protocol import NewRun, RunRow, Store
from greenroom.stores.queries import past_of
from greenroom.workspace.records import files_after, opening_records

_OUTCOMES = ("done", "failed")


async def record_fork(store: Store, original: RunRow, at: int, run_id: str) -> RunRow:
    """Store the fork, with no owner yet. Making the same fork again gives the same run."""
    stored = await store.records(original.key, limit=min(at, 1 << 62))
    if len(stored) < at:
        raise InvalidInput(f"Run {original.run_id} has no cursor {at}. Take one from its events.")
    # The files that the run was given are part of its start.
    if missing := max(1 + stored[0].read().get("files", [0])[0] - at, 0):
        stored += await store.records(original.key, after=at, limit=missing)
    created, *records = stored
    salt, origin = secrets.token_urlsafe(12), [original.run_id, at]
    about: dict[str, Any] = created.read() | {"salt": salt, "deadline": None, "forked_from": origin}
    if about["kind"] == "agent":
        earlier = history_of(await past_of(store, original, ROOT_SCOPE))
        about["input"] = MESSAGES.dump(earlier) + about["input"]
    found = files_after(await past_of(store, original, FILES_SCOPE))
    if found:
        about["files"] = [len(found) + about.get("files", [0])[0], None]
    new = NewRun(original.tenant, run_id, original.root, replace(created, body=pack(about, limit=None), at=time.time()))

    new.inherited += opening_records(new.created, found)
    given = {each.id: each.answer for each in (await store.inbox(original.key)).interrupts}
    for record in _Prefix(records).inherited():
        if record.phase == "interrupt":
            body = record.read()
            if (answer := given.get(body["id"])) is None:
                continue
            body["id"] = RunIdentity(run_id, salt).key(record.address, body["key"], ID_BYTES)
            new.answers[body["id"]], record = answer, replace(record, body=pack(body, limit=None))
        # What the original spent stays on its own bill.
        usage = record.usage and [record.usage[0], *(0 for _ in record.usage[1:])]
        new.inherited.append(replace(record, seq=len(new.inherited) + 2, usage=usage, losses=0))

    (made,) = await store.create(None, [new])
    row = made if isinstance(made, RunRow) else await store.find(original.tenant, run_id)
    if row is None or (await store.records(row.key, limit=1))[0].read().get("forked_from") != origin:
        raise Conflict(f"Run {run_id} exists, and is not this fork. Choose a new fork_id.")
    return row


class _Prefix:
    """A run's records up to a cursor, and which of them a fork starts with."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._latest: dict[str, Record] = {}
        self._last_start: dict[str, Record] = {}
        # By address, the number of the last outcome below it. A decision is not yet work.
        self._last_work: dict[str, int] = {}
        gated: set[str] = set()
        for record in records:
            if record.phase == "interrupt" and record.read()["kind"] == "approval":
                gated.add(record.address)
            if record.phase in ("interrupt", "event", "retracted", "file"):
                continue
            self._latest[record.address] = record
            if record.phase == "started":
                self._last_start[record.address] = record
            elif record.phase in _OUTCOMES and record.kind != "decision":
                self._last_work |= dict.fromkeys(_ancestors(record.address), record.seq)
        self._unfinished = {
            address: last
            for address, last in self._latest.items()
            if last.kind != "run" and last.phase not in _OUTCOMES
        }
        # These begin again from nothing. The original's approval does not cover the rest of a call made twice.
        self._forgotten = self._unfinished.keys() - (self._last_work.keys() - gated)
        self._scopes = {scope_key(address): address for address in self._latest}

    def inherited(self) -> Iterator[Record]:
        for record in self._records:
            if record.phase != "file" and not self._forgotten.isdisjoint([record.address, *_ancestors(record.address)]):
                continue
            if record.kind == "run":
                # The root's count of failures decides whether a failure inside it is tried again.
                if record is self._last_start.get(record.address):
                    yield replace(record, failures=self._latest[record.address].failures)
            elif record.phase == "interrupt":
                if self._was_acted_on(record):
                    yield record
            elif record.phase not in ("paused", "stopped"):
                yield record
        # An attempt that was never entered is made again, rather than reported as an unknown outcome.
        for address, last in reversed(self._unfinished.items()):
            if self._forgotten.isdisjoint([address, *_ancestors(address)]):
                yield replace(last.then("stopped", {"entered": False}), at=last.at)

    def _was_acted_on(self, interrupt: Record) -> bool:
        """Whether inherited work rests on its answer, so that another answer could contradict that work."""
        asker = self._scopes.get(interrupt.scope)
        if asker is None or interrupt.read()["kind"] not in ("question", "breakpoint"):
            return False
        restarts = (
            each.seq for each in self._records[interrupt.seq - 1 :] if each.address == asker and each.phase == "started"
        )
        last_work = self._last_work.get(asker, 0)
        return self._latest[asker].phase != "done" and next(restarts, last_work) < last_work


def _ancestors(address: str) -> Iterator[str]:
    while address := address.rpartition("/")[0]:
        yield address
