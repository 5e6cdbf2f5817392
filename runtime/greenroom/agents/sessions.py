"""The history that a session's turn begins with, which a worker keeps so that the next turn reads only what is new.

The turns before a run never change once that run has begun, which stored session snapshots rely on too. So a copy is
right for as long as its run is in the session, and the store's own record of that run is checked before each use.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

from cachetools import LRUCache

from greenroom.agents.history import history_of
from greenroom.components.models.requests import packed_size
from greenroom.core.addresses import ROOT_SCOPE, SESSION_SNAPSHOT_SCOPES
from greenroom.core.codec import MESSAGES, pack
from greenroom.core.frame import Environment
from greenroom.core.journal.records import Created, Past, Record, Snapshot, is_worth_a_snapshot
from greenroom.schema.messages import Message
from greenroom.stores.entities import RunRow
from greenroom.stores.protocol import Store
from greenroom.stores.queries import past_of

# For each worker, counted as the messages are stored. As objects, with their encodings, they take a few times as much.
MAX_KEPT_BYTES = 32 << 20
_BYTES_AN_OBJECT = 256


@dataclass(frozen=True, slots=True)
class _Kept:
    """A session's history before the run `run_id`. `salt` tells that run from a later one that reuses its id."""

    run_id: str
    salt: str
    messages: Sequence[Message]
    size: int
    # The size of the records that a reader with no copy would read, after the latest snapshot.
    record_bytes: int

    @property
    def weight(self) -> int:
        return self.size + _BYTES_AN_OBJECT * (len(self.messages) + 1)

    def leads_to(self, past: Past) -> bool:
        return bool(past.turns) and past.turns[0][0].read(Created).salt == self.salt


class _Sessions(LRUCache[tuple[str, str | None], _Kept]):
    """One worker's copies, by tenant and session. As a Resource, it is dropped once the worker has no use for it."""

    usable = True

    def __init__(self) -> None:
        super().__init__(MAX_KEPT_BYTES, attrgetter("weight"))

    async def close(self) -> None:
        self.clear()


async def earlier_messages(env: Environment) -> Sequence[Message]:
    """All that was said in the session before this run."""
    name = env.run.tenant, env.run.session
    with env.resources.borrow(_Sessions, _Sessions) as sessions:
        if (kept := sessions.pop(name, None)) is None or kept.salt != env.run.salt:
            kept = await _read_on(env, kept)
        # One that is larger than the whole cache is refused.
        with suppress(ValueError):
            sessions[name] = kept
    env.journal.earlier_messages = kept.messages
    return kept.messages


async def opening_messages(store: Store, row: RunRow, created: Record) -> list[Message]:
    """The history that a stored run began with, and its input. A fork has no session, and its input holds both."""
    if (about := created.read(Created)).kind != "agent":
        return []
    return history_of(await past_of(store, row, ROOT_SCOPE)) + MESSAGES.load(about.input)


async def _read_on(env: Environment, kept: _Kept | None) -> _Kept:
    past = await env.journal.earlier_turns(kept.run_id if kept else None)
    if kept and past.session_snapshot:
        kept = None
    elif kept and not kept.leads_to(past):
        return await _read_on(env, None)
    messages = history_of(past, kept.messages if kept else ())
    size, record_bytes = sum(map(packed_size, messages)), past.size + (kept.record_bytes if kept else 0)
    if is_worth_a_snapshot(record_bytes, lambda: size):
        env.journal.save(Snapshot(SESSION_SNAPSHOT_SCOPES[ROOT_SCOPE], 0, pack(MESSAGES.dump(messages), limit=None)))
        record_bytes = 0
    return _Kept(env.run.run_id, env.run.salt, messages, size, record_bytes)
