"""Answering a model request with the reply that an earlier run got to the same request."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from greenroom.components.models.requests import answered_requests
from greenroom.core.codec import MESSAGE, pack, unpack
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Done, StoredRequest, requests_in
from greenroom.schema.messages import Chunk, Message, ReplyDetails
from greenroom.stores.entities import RunRow
from greenroom.stores.protocol import Store


@dataclass(frozen=True, slots=True)
class EarlierReply:
    """A reply from the run that is being reused, where its record has this `cursor`."""

    cursor: int
    message: Message
    details: ReplyDetails

    @classmethod
    async def find(cls, frame: Frame, digest: bytes, number: int) -> "EarlierReply | None":
        packed = await frame.env.journal.request(
            ReplyService.find, digest, frame.address, frame.scope.generation, number
        )
        if packed is None:
            return None
        cursor, message, *details = unpack(packed)
        return cls(cursor, MESSAGE.load(message), ReplyDetails(*details))

    async def stream(self, messages: Sequence[Message]) -> AsyncGenerator[Chunk, None]:
        """It keeps its usage, from which middleware judges the history's size as it did the first time."""
        reply = self.message
        yield Chunk(tuple(enumerate(reply.content)), reply.finish_reason, reply.usage, reply.provider)
        yield Chunk(details=self.details)


class ReplyService:
    """The lender of one earlier run's replies. It looks for that run only in the tenant of the one that asks.

    Each reply is given once, so a run that asks the same thing several times gets several answers, as before.
    """

    def __init__(self) -> None:
        self._unused: dict[bytes, dict[str, tuple[int, Done]]] = defaultdict(dict)
        self._requests: dict[str, StoredRequest] = {}
        # A worker that dies before it records a reply asks for that one again.
        self._given: dict[tuple[bytes, str, int, int], tuple[str, int, Done]] = {}

    async def find(self, digest: bytes, step: str, generation: int, number: int) -> bytes | None:
        """An earlier reply, packed, for the `number`th request of this try at a step."""
        if (asker := (digest, step, generation, number)) not in self._given:
            if not (unused := self._unused.get(digest)):
                return None
            # Parallel branches each get their own reply, whichever asks first.
            address = step if step in unused else next(iter(unused))
            self._given[asker] = address, *unused.pop(address)
        address, cursor, done = self._given[asker]
        stored = self._requests[address]
        details = stored.served_model, stored.logprobs, stored.token_ids, self._prompt_token_ids(stored)
        return pack([cursor, done.value, *details], limit=None)

    async def load(self, store: Store, row: RunRow, run_id: str) -> Self:
        if earlier := await store.find(row.tenant, run_id):
            own = await store.records(row.key)
            ended = (each for each in own if each.kind == "model" and each.phase != "stopped")
            used = {request.reused for record in ended for request in requests_in(record.body)}
            for record, request, done in answered_requests(await store.records(earlier.key)):
                self._requests[record.address] = replace(request, history=[])
                if not done.edited and record.seq not in used:
                    self._unused[request.digest][record.address] = record.seq, Done(done.value)
        return self

    def _prompt_token_ids(self, request: StoredRequest) -> list[int] | None:
        """Each request stores only the ids that follow those it shares with its base."""
        parts, wanted = [request.prompt_token_ids or []], request.shared_token_ids
        while wanted and request.base:
            request = self._requests[request.base]
            parts.append((request.prompt_token_ids or [])[: max(wanted - request.shared_token_ids, 0)])
            wanted = min(wanted, request.shared_token_ids)
        return [token for part in reversed(parts) for token in part] or None
