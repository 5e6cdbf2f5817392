"""What a run's models saw and said, from their recorded requests, and the form that OpenAI's fine-tuning takes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NotRequired, TypedDict

from greenroom.agents.sessions import opening_messages
from greenroom.components.models.openai.chat import chat_json
from greenroom.components.models.requests import RecordedRequest, blobs_of, read_requests
from greenroom.core.addresses import scope_key
from greenroom.core.journal.records import Record, Started
from greenroom.schema.errors import InvalidInput
from greenroom.schema.events import RunStatus
from greenroom.schema.messages import Message
from greenroom.stores.entities import RunRow, ScoredRun
from greenroom.stores.protocol import Store


class Conversation(TypedDict):
    """What one agent's model was sent, and its last reply. `tools` is left out if there were none."""

    agent: str
    messages: list[dict[str, Any]]
    tools: NotRequired[list[dict[str, Any]]]


@dataclass
class Thread:
    """The answered requests of one agent invocation, or of all the turns of a chat, each at one of `addresses`.

    Those that are not from an agent's loop, such as a summary's, are a thread apart.
    """

    agent: str
    is_loop: bool
    addresses: list[str] = field(default_factory=list)
    requests: list[RecordedRequest] = field(default_factory=list)

    def split(self, goes_on: Callable[[RecordedRequest, RecordedRequest], bool]) -> list[list[RecordedRequest]]:
        parts: list[list[RecordedRequest]] = []
        for request in self.requests:
            if not (parts and goes_on(parts[-1][-1], request)):
                parts.append([])
            parts[-1].append(request)
        return parts


@dataclass(frozen=True)
class Transcript:
    """A stored run, with every request that its models were sent."""

    row: RunRow
    records: list[Record]
    requests: list[RecordedRequest]
    children: Sequence["Transcript"] = ()

    @classmethod
    async def read_tree(cls, store: Store, row: RunRow) -> "Transcript":
        """With the runs below it."""
        below = await store.children(row.key) if row.has_children else ()
        return replace(await cls.read(store, row), children=[await cls.read_tree(store, each) for each in below])

    @classmethod
    async def read(cls, store: Store, row: RunRow) -> "Transcript":
        records = await store.records(row.key)
        blobs = await blobs_of(records, partial(store.blobs, row.tenant, row.key))
        return cls(row, records, list(read_requests(records, blobs, await opening_messages(store, row, records[0]))))

    def threads(self) -> list[Thread]:
        """In the order of their first replies."""
        starts = {each.address: each for each in self.records if each.phase == "started"}
        found: dict[tuple[str, str, bool], Thread] = {}
        for request in (each for each in self.requests if each.reply):
            start = starts[request.address]
            address = next(each for each in upwards(request.address) if scope_key(each) == start.scope)
            is_loop = start.read(Started).role == "reply"
            key = (is_loop and starts[address].read(Started).chat) or address, request.agent, is_loop
            thread = found.setdefault(key, Thread(request.agent, is_loop))
            if address not in thread.addresses[-1:]:
                thread.addresses.append(address)
            thread.requests.append(request)
        return list(found.values())

    def conversations(self) -> Iterator[tuple[Conversation, list[RecordedRequest]]]:
        """One for each thread, and another whenever its history was rewritten or its tools changed, with its requests.

        So each of those requests' replies follows exactly what the model had seen when it gave that reply.
        """
        parts = [
            part
            for thread in self.threads()
            for part in thread.split(lambda before, after: before.tools == after.tools and extends(before, after))
        ]
        for requests in sorted(parts, key=lambda part: part[0].cursor):
            messages, tools = chat_json(with_reply(last := requests[-1]), last.tools)
            # A request cannot end with the model's own turn, so one may have been added after it.
            while messages and messages[-1]["role"] != "assistant":
                messages.pop()
            if messages:
                conversation = Conversation(agent=last.agent, messages=messages)
                yield conversation | {"tools": tools} if tools else conversation, requests
        for child in self.children:
            yield from child.conversations()


def upwards(address: str) -> Iterator[str]:
    """The address, and each one above it."""
    while address:
        yield address
        address = address.rpartition("/")[0]


def with_reply(request: RecordedRequest) -> list[Message]:
    """The history as a later request would hold it."""
    assert request.reply is not None
    return [*request.messages, replace(request.reply, usage=None)]


def extends(before: RecordedRequest, after: RecordedRequest) -> bool:
    return after.messages[: len(before.messages) + 1] == with_reply(before)


def token_data(request: RecordedRequest) -> dict[str, Any]:
    """What the server reported. The ids and logprobs of a reply that middleware changed would be of other text."""
    own = not request.edited
    return {
        "prompt_token_ids": request.prompt_token_ids,
        "completion_token_ids": request.token_ids if own else None,
        "logprobs": request.logprobs if own else None,
    }


def chosen_runs(
    runs: Sequence[ScoredRun], status: RunStatus, least: Mapping[str, float], most: Mapping[str, float]
) -> list[ScoredRun]:
    """Those with this status, that have each of the named scores within its bounds."""
    names, bounded = sorted({name for run in runs for name in run.scores}), [*least, *most]
    if unknown := [name for name in bounded if name not in names]:
        known = f"Choose among {', '.join(names)}." if names else "Score the job first."
        raise InvalidInput(f"No run has a score named {unknown[0]!r}. {known}")

    def fits(run: ScoredRun, name: str) -> bool:
        return name in run.scores and least.get(name, -math.inf) <= run.scores[name] <= most.get(name, math.inf)

    return [run for run in runs if run.row.status == status and all(fits(run, name) for name in bounded)]
