"""Building a new run's first records, from what a caller gives or from the beginning of another run."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal, TypedDict, get_args

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import to_jsonable_python

from greenroom.agents.base import BaseAgent
from greenroom.agents.history import history_of
from greenroom.components.models.requests import blobs_of
from greenroom.compose.runnable import Runnable
from greenroom.core import clock
from greenroom.core.addresses import FILES_SCOPE, ROOT_SCOPE, digest, scope_key, segment
from greenroom.core.callbacks.handlers import Callback
from greenroom.core.codec import MESSAGES, PLAIN, Codec, Coder, IllTyped, explain, json_form, pack, plain_data
from greenroom.core.journal.protocol import DEFAULT_TENANT, RunIdentity
from greenroom.core.journal.recorder import Recorder
from greenroom.core.journal.records import Asked, Created, Ended, Record, Spending, Started, Stopped, to_data
from greenroom.core.options import violation
from greenroom.core.tracing import current_traceparent
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import Conflict, DefinitionError, InvalidInput
from greenroom.schema.usage import Limits, Usage
from greenroom.stores.protocol import NewRun, RootInfo, RunRow, Store
from greenroom.stores.queries import past_of
from greenroom.workspace.files import checked_files, files_after, opening_records

OnBusy = Literal["reject", "queue", "supersede"]
_OUTCOMES = ("done", "failed")


class RunOptions(TypedDict, total=False):
    """The options of `Runner.run`."""

    run_id: str | None
    session: str | None
    tenant: str
    values: Mapping[str, Any] | None
    files: Mapping[str, str] | None
    limits: Limits | None
    on_busy: OnBusy
    deadline: datetime | timedelta | None
    callbacks: Sequence[Callback] | None


class RegisteredRoot:
    """A root whose code is elsewhere, which checks input against what its workers registered."""

    def __init__(self, info: RootInfo) -> None:
        if info.redacts:
            raise InvalidInput(
                f"{info.name!r} redacts its input, which needs its code. Submit through a Runner or a server of it."
            )
        self.name, self.kind, self.redactor, self._schema = info.name, info.kind, Redactor(), info.schema
        self.version = info.version
        self.request_codec: Coder[Any] = BaseAgent.request_codec if info.kind == "agent" else self

    def dump(self, value: Any) -> Any:
        # A model's own type knows which of its aliases can be read back.
        data = Codec[Any](type(value)).dump(value) if isinstance(value, BaseModel) else plain_data(value)
        if problem := violation(self._schema, to_jsonable_python(json_form(data))):
            raise IllTyped(problem)
        return data

    def load(self, data: Any) -> Any:
        return data


def root_info(root: Runnable[Any, Any], version: str | None) -> RootInfo:
    try:
        schema = {} if root.kind == "agent" else root.request_codec.schema
    except (PydanticUserError, DefinitionError):
        # JSON cannot describe this type, so only the run itself checks its input.
        schema = {}
    return RootInfo(root.name, root.kind, schema, bool(root.redactor.rules), version)


def new_run(
    root: Runnable[Any, Any] | RegisteredRoot, version: str | None, input: Any, options: RunOptions, sample: int = 0
) -> NewRun:
    tenant, run_id, session = options.get("tenant", DEFAULT_TENANT), options.get("run_id"), options.get("session")
    on_busy, values, files = options.get("on_busy", "reject"), options.get("values"), options.get("files")
    if on_busy not in get_args(OnBusy):
        raise InvalidInput(f"on_busy is one of {', '.join(get_args(OnBusy))}.")
    if not isinstance(values, Mapping | None):
        raise InvalidInput('values maps names to data: values={"plan": "pro"}.')
    redactor = root.redactor
    try:
        stored_input = Recorder(redactor).dump(root.request_codec, input)
    except IllTyped as error:
        raise InvalidInput(f"{root.name!r} cannot take this input. {error}") from None
    except ValidationError as error:
        raise InvalidInput(f"Once redacted, the input no longer fits its type: {explain(error)}") from None
    now = clock.now()
    about = Created(
        root.kind, stored_input, secrets.token_urlsafe(12), None, version, checked_limits(options.get("limits"))
    )
    about.traceparent, about.sample = current_traceparent(), sample
    about.values = redactor.data(PLAIN.dump(dict(values))) if values else None
    about.deadline, about.redacted = deadline_at(options.get("deadline"), now), bool(redactor.rules)
    if texts := {} if files is None else {path: redactor.text(text) for path, text in checked_files(files).items()}:
        about.files, about.files_digest = len(texts), digest(sorted(texts.items()), size=16)
    created = Record(ROOT_SCOPE, 0, segment(root.name), "run", about.phase, pack(to_data(about)), seq=1, at=now)
    opening = opening_records(created, texts) if texts else []
    queue = on_busy == "queue" and session is not None
    run = NewRun(tenant, run_id or secrets.token_hex(8), root.name, created, session, queue=queue, inherited=opening)
    run.version, run.deadline = version, about.deadline
    return run


def deadline_at(deadline: object, now: float) -> float | None:
    match deadline:
        case None:
            return None
        case timedelta():
            return now + deadline.total_seconds()
        case datetime():
            return deadline.timestamp()
    raise InvalidInput("deadline is a datetime, or a timedelta from now.")


async def require_same(store: Store, new: NewRun, row: RunRow) -> None:
    (created,) = await store.records(row.key, limit=1)
    stored, given = created.read(Created), new.created.read(Created)
    if json_form([stored.input, stored.values, row.session]) != json_form([given.input, given.values, new.session]):
        raise Conflict(f"Run {new.run_id} exists, with another input. Choose a new run_id.")
    if stored.files_digest != given.files_digest:
        raise Conflict(f"Run {new.run_id} exists, with other files. Choose a new run_id.")


def checked_limits(limits: Limits | None) -> Limits | None:
    if not isinstance(limits, Limits | None):
        raise InvalidInput("Give limits as Limits(model_calls=..., tool_calls=..., tokens=..., cost=...).")
    return limits


async def record_fork(store: Store, original: RunRow, at: int, run_id: str, owner: str | None = None) -> RunRow:
    """Store the fork, set aside for `owner` or left for a worker. Making the same fork again gives the same run.

    It holds copies, so the original can be pruned.
    """
    stored = await store.records(original.key, limit=min(at, 1 << 62))
    if len(stored) < at:
        raise InvalidInput(f"Run {original.run_id} has no cursor {at}. Take one from its events.")
    # The files that the run was given are part of its start.
    if missing := max(1 + stored[0].read(Created).files - at, 0):
        stored += await store.records(original.key, after=at, limit=missing)
    created, *records = stored
    origin = original.run_id, at
    about = replace(created.read(Created), salt=secrets.token_urlsafe(12), deadline=None, forked_from=origin)
    about.traceparent = current_traceparent()
    if about.kind == "agent":
        about.input = MESSAGES.dump(history_of(await past_of(store, original, ROOT_SCOPE))) + about.input
    if found := files_after(await past_of(store, original, FILES_SCOPE)):
        about.files, about.files_digest = about.files + len(found), None
    new = NewRun(original.tenant, run_id, original.root, replace(created, payload=about, at=time.time()))
    new.inherited += opening_records(new.created, found)
    new.version, new.submitted = original.version, owner is None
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
    (made,) = await store.create(owner, [new])
    row = made if isinstance(made, RunRow) else await store.find(original.tenant, run_id)
    if row is None or (await store.records(row.key, limit=1))[0].read(Created).forked_from != origin:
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
            if record.phase == "interrupt" and record.read(Asked).kind == "approval":
                gated.add(record.address)
            if record.phase == "started" and (call := record.read(Started).tool) and call.standing:
                gated.add(record.address)
            if record.phase == "started" and (call := record.read(Started).tool) and call.standing:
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
        return not finished and next(restarts, last_work) < last_work


def _ancestors(address: str) -> Iterator[str]:
    while address := address.rpartition("/")[0]:
        yield address
