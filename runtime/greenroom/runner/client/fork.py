"""Building a new run, with its children, from the beginning of another."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from greenroom.agents.history import history_of
from greenroom.components.models.requests import blobs_of
from greenroom.core.addresses import FILES_SCOPE, ROOT_SCOPE, ancestors, child_id, scope_key, tag_of
from greenroom.core.codec import MESSAGES
from greenroom.core.frame import current_traceparent
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import Asked, Created, Done, Ended, Record, Spending, Started, Stopped
from greenroom.schema.errors import Conflict, InvalidInput
from greenroom.schema.usage import Usage
from greenroom.stores.entities import NewRun, RunRow
from greenroom.stores.protocol import Store
from greenroom.stores.queries import created_of, past_of
from greenroom.workspace.files import files_after, opening_records

_OUTCOMES = ("done", "failed")


async def record_fork(store: Store, original: RunRow, at: int, run_id: str, owner: str | None) -> RunRow:
    """Store the fork, set aside for `owner` or left for a worker. Making the same fork again gives the same run.

    It holds copies, so the original can be pruned.
    """
    if original.parent is not None:
        raise InvalidInput(f"Run {original.run_id} is a child, and a tree is forked whole. Fork the run at its top.")
    stored = await store.records(original.key, limit=min(at, 1 << 62))
    if len(stored) < at:
        raise InvalidInput(f"Run {original.run_id} has no cursor {at}. Take one from its events.")
    # The files that the run was given are part of its start.
    if missing := max(1 + stored[0].read(Created).files - at, 0):
        stored += await store.records(original.key, after=at, limit=missing)
    new = await _copy(store, original, stored, run_id, at)
    new.submitted = owner is None
    made, *_ = await store.create(owner, [new, *await _children(store, original, new, stored[-1].at)])
    row = made if isinstance(made, RunRow) else await store.find(original.tenant, run_id)
    if row is None or (await created_of(store, row)).forked_from != (original.run_id, at):
        raise Conflict(f"Run {run_id} exists, and is not this fork. Choose a new fork_id.")
    return row


async def _copy(store: Store, original: RunRow, stored: Sequence[Record], run_id: str, at: int) -> NewRun:
    created, *records = stored
    origin = original.run_id, at
    about = replace(created.read(Created), salt=secrets.token_urlsafe(12), deadline=None, time_limit=None)
    about.forked_from, about.traceparent, about.reuse = origin, current_traceparent(), None
    if about.kind == "agent":
        about.input = MESSAGES.dump(history_of(await past_of(store, original, ROOT_SCOPE))) + about.input
    if found := files_after(await past_of(store, original, FILES_SCOPE)):
        about.files, about.files_digest = about.files + len(found), None
    new = NewRun(original.tenant, run_id, original.root, replace(created, payload=about, at=time.time()))
    new.inherited += opening_records(new.created, found)
    new.version = original.version
    given = {each.id: each.packed_answer for each in (await store.inbox(original.key)).interrupts}
    for record in _Prefix(records).inherited():
        if record.phase == "interrupt":
            asked = record.read(Asked)
            if (answer := given.get(asked.id)) is None:
                continue
            asked.id = RunIdentity(run_id, about.salt).interrupt_id(record.address, asked.key)
            new.answers[asked.id], record = answer, replace(record, payload=asked)
        # What the original spent stays on its own bill.
        usage = record.usage and Spending(record.usage.agent, Usage().counts())
        new.inherited.append(replace(record, seq=len(new.inherited) + 2, usage=usage, losses=0))
    new.created.blobs = await blobs_of(new.inherited, partial(store.blobs, original.tenant, original.key))
    return new


async def _children(store: Store, original: RunRow, fork: NewRun, until: float) -> list[NewRun]:
    """Copies of the runs below, parents first: those whose spawn the fork keeps, as far as each had got by then."""
    spawns = {each.address: each for each in fork.inherited if each.phase == "done"} if original.has_children else {}
    copies = []
    for row in await store.children(original.key) if spawns else ():
        created, *records = await store.records(row.key)
        origin, tag = created.read(Created).origin, tag_of(row.run_id)
        if not (origin and origin.address in spawns and spawns[origin.address].read(Done).value == tag):
            continue
        kept = [created, *(each for each in records if each.at <= until)]
        new = await _copy(store, row, kept, child_id(fork.run_id, tag), len(kept))
        new.parent, last = fork.run_id, kept[-1]
        if last.phase == "ended" and (end := last.read(Ended)).status not in ("paused", "waiting"):
            end = replace(end, children_usage=None, cancelled_children=None)
            new.inherited.append(replace(last, payload=end, usage=None, seq=len(new.inherited) + 2))
        copies += [new, *await _children(store, row, new, until)]
    return copies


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
            if record.phase == "interrupt" and record.read(Asked).kind == "approval":
                gated.add(record.address)
            if record.phase == "started" and (call := record.read(Started).tool) and call.standing:
                gated.add(record.address)
            if record.phase in ("interrupt", "event", "retracted", "file"):
                continue
            self._latest[record.address] = record
            if record.phase == "started":
                self._last_start[record.address] = record
            elif record.phase in _OUTCOMES and record.kind != "decision":
                self._last_work |= dict.fromkeys(ancestors(record.address), record.seq)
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
            if record.phase != "file" and not self._forgotten.isdisjoint([record.address, *ancestors(record.address)]):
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
            if self._forgotten.isdisjoint([address, *ancestors(address)]):
                yield replace(last.then(Stopped()), at=last.at)

    def _was_acted_on(self, interrupt: Record) -> bool:
        """Whether inherited work rests on its answer, so that another answer could contradict that work."""
        asker = self._scopes.get(interrupt.scope)
        if asker is None or interrupt.read(Asked).kind not in ("question", "breakpoint"):
            return False
        restarts = (
            each.seq for each in self._records[interrupt.seq - 1 :] if each.address == asker and each.phase == "started"
        )
        last_work = self._last_work.get(asker, 0)
        last = self._latest[asker].body
        finished = last.status == "completed" if isinstance(last, Ended) else last.phase == "done"
        # A wait can end with its function still in memory, and so with no restart to mark the moment.
        heard_at = interrupt.seq if interrupt.read(Asked).wait else next(restarts, last_work)
        return not finished and heard_at < last_work
