"""Model requests as the journal holds them, in space that is linear in what was said.

A request's `history` is a list of items:

    [start, stop]  those messages of an earlier step's request, followed by that step's reply; in a first call, those of
                   the session's history
    a map          one message, in which ("blob", hash) stands for a very long string
    a hash         a blob, which holds a further list of items

An agent's calls after its first need only the first two. The rest of a first call is cut into blobs at places that
depend on the content alone, so that the runs of a session, and of a job, share whatever they have in common.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import takewhile
from operator import eq
from typing import Any, Protocol

from greenroom.components.models.metering import Metered
from greenroom.components.models.transport.endpoint import Endpoint, secrets_in_url
from greenroom.core.codec import MESSAGE, pack, unpack
from greenroom.core.frame import Frame, LastRequest
from greenroom.core.journal.records import SHARED_STRING_BYTES, Done, Record, StoredRequest, error_in, requests_in
from greenroom.redaction.secret_names import SECRET_NAME
from greenroom.schema.errors import Failure
from greenroom.schema.messages import IdentityCache, Message, ReplyDetails, ToolSpec

_HASH_BYTES = 16
# A message of this size gets a blob to itself. Smaller items share one, about four at a time.
_LARGE_BYTES, _PAGE_ITEMS, _LONGEST_PAGE = 512, 4, 16
_BLOB = "blob"
_HIDDEN = "***"

ReadBlobs = Callable[[Sequence[bytes]], Awaitable[Mapping[bytes, bytes]]]


class Recorded(Metered, Protocol):
    """A model, as the record of its requests sees it."""

    output_tool: str | None

    def request_settings(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True, slots=True)
class RecordedRequest:
    """One request to a model, as middleware and redaction left it, and how it ended.

    `messages` begin with the instruction, if there is one. Equal requests have the same `digest`, in any run.
    `address`, `cursor` and `agent` are those of the model step. A step makes several requests if middleware asks again,
    and only its last has the step's `reply` or `error`. That reply is `edited` if middleware changed it, and `reused`
    if it came from an earlier job.
    """

    address: str
    cursor: int
    agent: str
    digest: str
    model: str
    settings: dict[str, Any]
    tools: list[ToolSpec]
    output_tool: str | None
    messages: list[Message]
    reply: Message | None
    error: Failure | None
    served_model: str
    logprobs: list[float] | None
    token_ids: list[int] | None
    prompt_token_ids: list[int] | None
    edited: bool
    reused: bool


class RequestWriter:
    """The writer of one model step's requests, which commit with its outcome."""

    def __init__(self, outside: Frame, inside: Frame) -> None:
        self._scope, self._address, self._draft = outside.scope, inside.address, inside.scope.outcome
        self._tenant, self._session = inside.env.run.tenant.encode(), inside.env.journal.earlier_messages
        # Only a step that is done is sure to be in the journal, and in every fork that has this one.
        last = outside.scope.last_request
        self._base = last if last and last.outcome.value is not None else None
        self._written: LastRequest | None = None

    def write(self, model: Recorded, messages: Sequence[Message]) -> StoredRequest:
        base, given = (
            self._base,
            (model.name, model.request_settings(), model.tools, model.output_tool, model.endpoints),
        )
        if base and base.given == given:
            setup, setup_digest, stored_setup = base.setup, base.setup_digest, None
        else:
            body = pack(_setup(model), limit=None)
            setup, setup_digest = self._blob(body), _hash(body)
            stored_setup = None if base and base.setup == setup else setup
        if base:
            history, digests = _edit(base, messages)
            if len(pack(history, limit=None)) >= SHARED_STRING_BYTES:
                history = [self._shrunk(item) if isinstance(item, dict) else item for item in history]
        else:
            history, digests = self._whole(messages)
        request = StoredRequest(_digest(setup_digest, digests), history, base.address if base else None, stored_setup)
        self._draft.requests = [*(self._draft.requests or ()), request]
        self._scope.last_request = self._written = LastRequest(
            self._address, self._draft.done, given, setup, setup_digest, tuple(messages), digests
        )
        return request

    def note(self, request: StoredRequest, model: Recorded, details: ReplyDetails) -> None:
        request.served_model = None if details.served_model == model.name else details.served_model
        request.logprobs, request.token_ids = details.logprobs, details.token_ids
        if ids := details.prompt_token_ids:
            old = self._base.prompt_token_ids if self._base else []
            request.shared_token_ids = shared = sum(takewhile(bool, map(eq, ids, old)))
            request.prompt_token_ids = ids[shared:]
            # Middleware may ask several models at once, and only the last request can be a base.
            if self._written and request is (self._draft.requests or [])[-1]:
                self._written.prompt_token_ids = ids

    def _whole(self, messages: Sequence[Message]) -> tuple[list[Any], list[bytes]]:
        old = [digest for digest, _ in _measured.map(self._session)]
        known = dict(zip(map(id, self._session), old, strict=True))
        # Of equal messages the first is taken, as that stays the same from turn to turn.
        positions = dict(zip(reversed(old), reversed(range(len(old))), strict=True))
        items: list[Any] = []
        digests: list[bytes] = []
        # For each item, that of its first message.
        first_digests: list[bytes] = []
        for position, message in enumerate(messages, 1):
            if (digest := known.get(id(message))) is None:
                digest = _hash(packed := pack([data := _data(message)], limit=None))
            digests.append(digest)
            if not _add_range(items, digest, old, positions):
                if len(packed) >= SHARED_STRING_BYTES:
                    packed = pack([data := self._shrunk(data)], limit=None)
                # The last message is new, and this run has stored its long strings already.
                items.append(self._blob(packed) if len(packed) >= _LARGE_BYTES and position < len(messages) else data)
            if len(first_digests) < len(items):
                first_digests.append(digest)
        return self._paged(items[:-1], first_digests[:-1]) + items[-1:], digests

    def _paged(self, items: list[Any], digests: list[bytes]) -> list[Any]:
        """A few items that stand for all of these. What follows the last full page stays as it is."""
        pages, start = [], 0
        for stop, digest in enumerate(digests, 1):
            if stop - start == _LONGEST_PAGE or (stop - start > 1 and digest[0] % _PAGE_ITEMS == 0):
                pages.append(self._blob(pack(items[start:stop], limit=None)))
                start = stop
        return (self._paged(pages, pages) if pages else []) + items[start:]

    def _shrunk(self, data: Any) -> Any:
        """A very long string goes by the hash that the store gives it, so the session's own copy can serve."""
        if isinstance(data, dict):
            return {name: self._shrunk(each) for name, each in data.items()}
        if isinstance(data, list):
            return [self._shrunk(each) for each in data]
        if not isinstance(data, str | bytes) or len(data) < SHARED_STRING_BYTES:
            return data
        self._draft.blobs = self._draft.blobs or {}
        body = pack(data, limit=None)
        self._draft.blobs[key := _hash(body)] = body
        return _BLOB, key

    def _blob(self, body: bytes) -> bytes:
        """Each tenant has hashes of its own, so that another's runs never keep its blobs from being pruned."""
        key = _hash(self._tenant + b"\0" + body)
        self._draft.blobs = self._draft.blobs or {}
        self._draft.blobs[key] = body
        return key


def _edit(base: LastRequest, messages: Sequence[Message]) -> tuple[list[Any], list[bytes]]:
    """The items that make these messages from the base's, and the digest of each message."""
    count = len(base.messages)
    reply = _hash(pack([_without_usage(base.outcome.value)], limit=None))
    history: list[Any] = []
    if tuple(messages[:count]) == base.messages:
        history, digests, known, positions = [[0, count]], base.digests.copy(), {}, {reply: count}
    else:
        digests, known = [], dict(zip(map(id, base.messages), base.digests, strict=True))
        positions = {digest: position for position, digest in enumerate([*base.digests, reply])}
    old = [*base.digests, reply]
    for message in messages[len(digests) :]:
        data = None if id(message) in known else _data(message)
        digests.append(digest := known.get(id(message)) or _hash(pack([data], limit=None)))
        if not _add_range(history, digest, old, positions):
            history.append(data)
    return history, digests


def request_digest(model: Recorded, messages: Sequence[Message]) -> bytes:
    """The digest that this request would be stored with."""
    return _digest(
        _hash(pack(_setup(model), limit=None)), [_hash(pack([_data(each)], limit=None)) for each in messages]
    )


def _digest(setup: bytes, messages: Sequence[bytes]) -> bytes:
    return _hash(setup + b"".join(messages))


def _add_range(items: list[Any], digest: bytes, old: list[bytes], positions: Mapping[bytes, int]) -> bool:
    """Refer to the old message with this digest, if there is one. Of several, one that continues a range is taken."""
    if items and isinstance(last := items[-1], list) and old[last[1] : last[1] + 1] == [digest]:
        last[1] += 1
    elif (position := positions.get(digest)) is not None:
        items.append([position, position + 1])
    else:
        return False
    return True


def _hash(data: bytes) -> bytes:
    return blake2b(data, digest_size=_HASH_BYTES).digest()


@IdentityCache
def _measured(message: Message) -> tuple[bytes, int]:
    """A message's digest and size."""
    return _hash(packed := pack([_data(message)], limit=None)), len(packed)


def packed_size(message: Message) -> int:
    return _measured(message)[1]


def _data(message: Message) -> dict[str, Any]:
    return _without_usage(MESSAGE.dump(message))


def _without_usage(data: dict[str, Any]) -> dict[str, Any]:
    """A model is not sent what earlier replies used."""
    return {name: value for name, value in data.items() if name != "usage"} if "usage" in data else data


def recorded_settings(model: Recorded) -> dict[str, Any]:
    settings = {name: value for name, value in model.request_settings().items() if value is not None}
    return dict(_without_secrets(settings, model.endpoints))


def _setup(model: Recorded) -> list[Any]:
    tools = [[tool.name, tool.description, tool.parameters] for tool in model.tools]
    return [model.name, recorded_settings(model), tools, model.output_tool]


def _without_secrets(value: Any, endpoints: Sequence[Endpoint], is_secret: bool = False) -> Any:
    """Some servers take credentials in the body. Text goes if a name above it suggests one, or if it quotes one."""
    if isinstance(value, Mapping):
        return {
            name: _without_secrets(each, endpoints, is_secret or bool(SECRET_NAME.search(str(name))))
            for name, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_without_secrets(each, endpoints, is_secret) for each in value]
    if not isinstance(value, str):
        return value
    if is_secret:
        return _HIDDEN
    if "://" in value and secrets_in_url(value):
        value = str(Endpoint(value))
    for endpoint in endpoints:
        value = endpoint.settled().redact(value)
    return value


async def blobs_of(records: Sequence[Record], read: ReadBlobs) -> dict[bytes, bytes]:
    """Every blob that these records' requests need."""
    requests = [request for record in records if record.kind == "model" for request in requests_in(record.body)]
    blobs = dict(await read(list({request.setup for request in requests if request.setup})))
    lists = [request.history for request in requests]
    strings = {key for items in lists for key in _strings_in(items)}
    while wanted := {item for items in lists for item in items if isinstance(item, bytes) and item not in blobs}:
        blobs |= (found := await read(list(wanted)))
        lists = [unpack(body) for body in found.values()]
        strings.update(_strings_in(lists))
    return blobs | dict(await read(list(strings)))


def _is_reference(data: Any) -> bool:
    return isinstance(data, tuple) and data[:1] == (_BLOB,) and isinstance(data[-1], bytes)


def _strings_in(data: Any) -> Iterator[bytes]:
    if _is_reference(data):
        yield data[1]
    elif isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _strings_in(each)


def _expanded(data: Any, blobs: Mapping[bytes, bytes]) -> Any:
    if isinstance(data, dict):
        return {name: _expanded(each, blobs) for name, each in data.items()}
    if isinstance(data, list):
        return [_expanded(each, blobs) for each in data]
    return unpack(blobs[data[1]]) if _is_reference(data) else data


def answered_requests(records: Sequence[Record]) -> Iterator[tuple[Record, StoredRequest, Done]]:
    """Each finished model step's last request, the record that holds it, and the step's result.

    If a hook paused after the reply came, the request is in an earlier record than the result.
    """
    latest: dict[str, tuple[Record, StoredRequest]] = {}
    for record in (record for record in records if record.kind == "model"):
        if requests := requests_in(body := record.body):
            latest[record.address] = record, requests[-1]
        if isinstance(body, Done) and record.address in latest:
            yield *latest[record.address], body


def read_requests(
    records: Sequence[Record], blobs: Mapping[bytes, bytes], opening: Sequence[Message]
) -> Iterator[RecordedRequest]:
    """The requests in a run's records, in the order in which their steps ended. The run began with `opening`."""
    bases: dict[str | None, RecordedRequest] = {}
    olds: dict[str | None, list[Message]] = {None: [replace(message, usage=None) for message in opening]}
    results = {record.seq: done for record, _, done in answered_requests(records)}

    def messages_in(items: Sequence[Any], old: Sequence[Message]) -> Iterator[Message]:
        for item in items:
            if isinstance(item, list):
                yield from old[item[0] : item[1]]
            elif isinstance(item, bytes):
                yield from messages_in(unpack(blobs[item]), old)
            else:
                yield MESSAGE.load(_expanded(item, blobs))

    for record in (record for record in records if record.kind == "model"):
        for stored in (requests := requests_in(body := record.body)):
            if stored.setup:
                model, settings, specs, output_tool = unpack(blobs[stored.setup])
                tools = [ToolSpec(*spec) for spec in specs]
            else:
                base = bases[stored.base]
                model, settings, tools, output_tool = base.model, base.settings, base.tools, base.output_tool
            prompt_ids = stored.prompt_token_ids
            if stored.shared_token_ids:
                prompt_ids = (bases[stored.base].prompt_token_ids or [])[: stored.shared_token_ids] + (prompt_ids or [])
            done = results.get(record.seq) if (is_last := stored is requests[-1]) else None
            request = RecordedRequest(
                address=record.address,
                cursor=record.seq,
                agent=record.usage.agent if record.usage else "",
                digest=stored.digest.hex(),
                model=model,
                settings=settings,
                tools=tools,
                output_tool=output_tool,
                messages=list(messages_in(stored.history, olds[stored.base])),
                reply=MESSAGE.load(done.value) if done else None,
                error=error_in(body) if is_last else None,
                served_model=stored.served_model or model,
                logprobs=stored.logprobs,
                token_ids=stored.token_ids,
                prompt_token_ids=prompt_ids,
                edited=bool(done and done.edited),
                reused=stored.reused is not None,
            )
            if is_last and isinstance(body, Done):
                bases[record.address] = request
                olds[record.address] = [*request.messages, MESSAGE.load(_without_usage(body.value))]
            yield request
