"""The entries of a run's journal, and the body of each. This is what format 2 stores.

A field typed `Any` holds a value as its codec dumped it. A field at its default is not stored.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar, cast, get_args

from pydantic import TypeAdapter

from greenroom.core.addresses import SESSION_SNAPSHOT_SCOPES
from greenroom.core.codec import pack, unpack
from greenroom.schema.errors import Failure
from greenroom.schema.events import RunStatus, StepKind
from greenroom.schema.interrupts import InterruptKind, StandingApproval
from greenroom.schema.messages import ToolSpec
from greenroom.schema.usage import Limits

T = TypeVar("T")
Phase = Literal[
    "created", "started", "done", "failed", "paused", "stopped", "ended", "interrupt", "retracted", "event", "file"
]
OUTCOMES: tuple[Phase, ...] = ("done", "failed", "paused", "stopped")
# What a step adds to its agent's conversation.
Role = Literal["reply", "edit", "steering", "transfer"]
# It ends the agents above, up to one that takes it: a loop takes "break", and an agent that transferred takes "back".
Action = Literal["exit", "back", "break"]
StateOperation = Literal["set", "add", "update", "reduce", "move", "replace"]

SESSION_SNAPSHOT_BYTES = 64 << 10
# A blob of this size is not stored if its run or session already holds it as a long string.
SHARED_STRING_BYTES = 16 << 10
# The label under which a call's input holds what is called.
CALLEE = "(callee)"


@dataclass(slots=True)
class CallId:
    """The identity of a call that user code made. With no `digest`, it matches any input.

    `shown` is the input for a person to read. `work` is a digest of the function and the input, whatever the name.
    """

    name: str
    digest: bytes | None = None
    keyed: bool = False
    shown: dict[str, Any] | None = None
    work: bytes | None = None

    @property
    def input(self) -> dict[str, Any]:
        return {label: each for label, each in (self.shown or {}).items() if label != CALLEE}


@dataclass(slots=True)
class ToolRequest:
    """A tool call that has been through approval, with its final arguments and its place in the reply, from 1."""

    call_id: str
    name: str
    arguments: dict[str, Any]
    position: int
    refusal: str | None = None
    approval: Literal["approved", "edited"] | None = None
    # A toolset's name and listing. It travels to the actor that runs the tool, and is not stored.
    origin: tuple[str, ToolSpec] | None = None
    standing: StandingApproval | None = None


@dataclass(slots=True)
class StoredRequest:
    """One request of a model step, and what came back besides the reply. `models/requests.py` explains `history`."""

    digest: bytes
    history: list[Any]
    # The address of the step whose last request this one builds on.
    base: str | None = None
    # The blob with the model's name, settings and tools, unless they are the base's.
    setup: bytes | None = None
    # The model that the provider named, if it was not the one asked for.
    served_model: str | None = None
    logprobs: list[float] | None = None
    token_ids: list[int] | None = None
    # The prompt's ids are so many of the base's, and then these.
    shared_token_ids: int = 0
    prompt_token_ids: list[int] | None = None
    # The window that the provider named when it refused the request as too long.
    window: int | None = None
    # If the model was not asked: the cursor of the reply, in the run that is being reused.
    reused: int | None = None


@dataclass(slots=True)
class StateEdit:
    """What a step changed in its graph's state, which it saw at `version`."""

    version: int
    changes: dict[str, tuple[StateOperation, Any]]


@dataclass(slots=True)
class Handoff:
    """What an agent's turn leaves for the agents after it. `said` has each speaker's name and text, in order."""

    said: list[list[str]] = field(default_factory=list)
    outputs: dict[str, Any] = field(default_factory=dict)
    action: Action | None = None


@dataclass(slots=True)
class Wait:
    """What ends a pause that no person has to answer: a time, a signal of some name, or a child's end."""

    until: float | None = None
    signal: str | None = None
    children: list[str] | None = None

    @property
    def is_instant(self) -> bool:
        """Whether it only takes a message that is there already."""
        return self.until == 0


@dataclass(slots=True)
class Origin:
    """The step that spawned a child: its address in the parent, and its `place` as seen from the top of the tree."""

    address: str
    place: str
    depth: int
    steerable: bool


@dataclass(slots=True)
class ChildNews:
    """A child has begun or stopped work."""

    tag: str
    name: str
    status: RunStatus


@dataclass(slots=True)
class Created:
    """A run's first record. The next `files` records put in the files that it was given."""

    phase: ClassVar[Phase] = "created"
    kind: StepKind
    input: Any
    salt: str
    values: dict[str, Any] | None = None
    version: str | None = None
    limits: Limits | None = None
    deadline: float | None = None
    # For a job's row: the seconds from when it leaves the queue to its deadline.
    time_limit: float | None = None
    redacted: bool = False
    files: int = 0
    files_digest: bytes | None = None
    forked_from: tuple[str, int] | None = None
    traceparent: str | None = None
    sample: int = 0
    origin: Origin | None = None
    # The id of a run in the same tenant, whose replies answer the same model requests here.
    reuse: str | None = None


@dataclass(slots=True)
class Started:
    """The intent to make an attempt at a step."""

    phase: ClassVar[Phase] = "started"
    call: CallId | None = None
    tool: ToolRequest | None = None
    role: Role | None = None
    # The name under which readers get the step's text.
    speaker: str | None = None
    model: str | None = None
    model_type: str | None = None
    # The approved calls that the model's provider makes during this request.
    hosted_calls: list[dict[str, str]] | None = None
    # A node's input: the nodes whose outputs it was made from.
    sources: list[str] | None = None
    # In a DAG, the version of the state that a subgraph began on.
    state_version: int | None = None
    # Where the failure arose that ended the attempt before this one.
    after: str | None = None
    # For a turn of a Chat: the address of its first turn.
    chat: str | None = None


@dataclass(slots=True)
class Done:
    """A step's result. A tool's failure is its result too, with the cause in `error`."""

    phase: ClassVar[Phase] = "done"
    value: Any = None
    error: Failure | None = None
    speaker: str | None = None
    # The model that answered, if it was not the one in the intent.
    model: str | None = None
    requests: list[StoredRequest] | None = None
    # Whether middleware gave something other than the reply to the last request.
    edited: bool = False
    # For a turn of a Chat: the agent's history, as an edit of what it was given.
    history: list[Any] | None = None
    state: StateEdit | None = None
    chunks: list[Any] | None = None
    handoff: Handoff | None = None
    # Whether `on_error` gave an agent's output.
    fallback: bool = False
    # For a tool's result that is held while a hook pauses: the calls made so far, which a restart will skip.
    calls: list[str] | None = None


@dataclass(slots=True)
class Failed:
    """An attempt that raised. If its function had `returned`, or was `in_call`, a new try could repeat an effect.

    `in_call` says that an agent or graph stopped a function that cannot safely restart.
    """

    phase: ClassVar[Phase] = "failed"
    error: Failure
    returned: bool = False
    in_call: bool = False
    made_calls: bool = False
    requests: list[StoredRequest] | None = None

    @property
    def left_something(self) -> bool:
        return self.returned or self.in_call or self.made_calls


@dataclass(slots=True)
class Suspended:
    """An attempt that paused. It is not entered again until it has an answer numbered above `answers_seen`."""

    phase: ClassVar[Phase] = "paused"
    answers_seen: int = 0
    returned: bool = False
    in_call: bool = False
    requests: list[StoredRequest] | None = None


@dataclass(slots=True)
class Stopped:
    """An attempt that was cut short. `lost` says that its work reported an unknown outcome itself."""

    phase: ClassVar[Phase] = "stopped"
    entered: bool = False
    error: Failure | None = None
    lost: bool = False
    speaker: str | None = None
    partial: str = ""
    requests: list[StoredRequest] | None = None


@dataclass(slots=True)
class Ended:
    """The end of one stretch of work on a run."""

    phase: ClassVar[Phase] = "ended"
    status: Literal["completed", "paused", "waiting", "failed", "cancelled"]
    value: Any = None
    error: Failure | None = None
    fallback: bool = False
    unstopped: list[str] | None = None
    # For a parent: the part of its usage that was its children's, and the ids of those that its end cancelled.
    children_usage: dict[str, list[int]] | None = None
    cancelled_children: list[str] | None = None
    # For a child: whether it stopped only as part of its tree, and so goes on if its parent does.
    with_parent: bool = False


@dataclass(slots=True)
class Asked:
    """An interrupt. Its id follows from its address and `key`, and its answer is stored apart.

    `subject` names the definition whose types an answer must fit.
    """

    phase: ClassVar[Phase] = "interrupt"
    key: str
    kind: InterruptKind
    info: Any = None
    schema: dict[str, Any] = field(default_factory=dict)
    subject: str = ""
    state: Any = None
    expires_at: float | None = None
    from_outside: bool = False
    # For a new call that may repeat a recorded one.
    call: CallId | None = None
    wait: Wait | None = None
    id: str = ""


@dataclass(slots=True)
class Retracted:
    """A model's text so far is void."""

    phase: ClassVar[Phase] = "retracted"
    speaker: str


@dataclass(slots=True)
class Emitted:
    """What `ctx.emit` sent, or news of a child."""

    phase: ClassVar[Phase] = "event"
    value: Any = None
    child: ChildNews | None = None


@dataclass(slots=True)
class FileChange:
    """One change to the workspace, or its refusal. A binary file is named by the hash of its content, in `blob`.

    A "layer" is all that one call changed in a sandbox, with the call's result in `text` and `failed`.
    """

    phase: ClassVar[Phase] = "file"
    op: Literal["write", "edit", "delete", "layer"]
    path: str
    text: str = ""
    old: str = ""
    replace_all: bool = False
    blob: bytes | None = None
    refused: Failure | None = None
    # By path: the mode, the content, and the fingerprint of what the sandbox's folder has there.
    entries: dict[str, list[Any]] | None = None
    failed: bool = False


Body = Created | Started | Done | Failed | Suspended | Stopped | Ended | Asked | Retracted | Emitted | FileChange
BODIES: dict[Phase, type[Body]] = {kind.phase: kind for kind in get_args(Body)}
B = TypeVar("B", bound=Body)


@dataclass(slots=True)
class Spending:
    """What an attempt used, as the counts of a Usage, and the agent that it is charged to."""

    agent: str
    counts: Sequence[int]


@dataclass(slots=True)
class Record:
    """One fact about one step. A step's latest record is all that a replay needs to know about it.

    `scope` and `round` place it: inside which invocation, and in which of that invocation's rounds.
    `losses` counts attempts in a row that a crash or timeout ended, and `failures` those that raised.
    `generation` is how often the invocation around it had failed by then. The coordinator sets `seq` and `at`.
    A body that came from another process stays packed until it is read.
    """

    scope: int
    round: int
    address: str
    kind: StepKind
    phase: Phase
    payload: Body | bytes
    attempt: int = 1
    losses: int = 0
    failures: int = 0
    generation: int = 0
    usage: Spending | None = None
    seq: int = 0
    at: float = 0.0
    # By hash, the blobs that must be stored with it. A record that is read back does not have them.
    blobs: dict[bytes, bytes] | None = None

    @classmethod
    def of(cls, scope: int, address: str, kind: StepKind, body: Body) -> "Record":
        """A record outside any round."""
        return cls(scope, 0, address, kind, body.phase, body)

    def then(self, body: Body, usage: Spending | None = None) -> "Record":
        """The next record of the same attempt."""
        place, failures = (self.scope, self.round, self.address, self.kind), self.failures + isinstance(body, Failed)
        return Record(*place, body.phase, body, self.attempt, 0, failures, self.generation, usage)

    @property
    def body(self) -> Body:
        return from_data(BODIES[self.phase], unpack(self.payload)) if isinstance(self.payload, bytes) else self.payload

    @property
    def packed(self) -> bytes:
        return self.payload if isinstance(self.payload, bytes) else pack(to_data(self.payload), limit=None)

    def read(self, kind: type[B]) -> B:
        """The body, for a caller that knows the phase."""
        body = self.body
        assert isinstance(body, kind)
        return body


@dataclass(slots=True)
class Snapshot:
    """An invocation at the start of `round`. Its records from earlier rounds need not be read."""

    scope: int
    round: int
    body: bytes


def superseded(records: Iterable[Record]) -> Iterator[Record]:
    """The two records of each attempt that only paused, and is neither its step's first nor its last."""
    attempts: dict[str, list[Record]] = {}
    for record in records:
        if record.phase == "started":
            earlier, attempts[record.address] = attempts.get(record.address, []), [record]
            yield from earlier if len(earlier) == 2 and earlier[0].attempt > 1 else ()
        elif record.phase in ("paused", "ended") and record.address in attempts:
            attempts[record.address].append(record)


@dataclass(slots=True)
class Past:
    """One scope of a session: a snapshot of its first runs, if one was made, and the records of each run since."""

    scope: int
    session_snapshot: bytes | None = None
    turns: Sequence[Sequence[Record]] = ()
    # For each of those runs, the steering signals that it was sent, read or not.
    steering: Sequence[Sequence[bytes]] = ()

    @property
    def size(self) -> int:
        return sum(len(record.packed) for turn in self.turns for record in turn)

    def new_session_snapshot(self, outcome: Callable[[], Any]) -> Snapshot | None:
        """What all this comes to, if that is worth storing."""
        body = cache(lambda: pack(outcome(), limit=None))
        is_worth_it = is_worth_a_snapshot(self.size, lambda: len(body()))
        return Snapshot(SESSION_SNAPSHOT_SCOPES[self.scope], 0, body()) if is_worth_it else None


def is_worth_a_snapshot(record_bytes: int, snapshot_bytes: Callable[[], int]) -> bool:
    """Whether a session's snapshot is so much shorter than its records that storing it keeps storage linear."""
    return record_bytes >= SESSION_SNAPSHOT_BYTES and 3 * snapshot_bytes() <= record_bytes


def error_in(body: Body) -> Failure | None:
    return body.error if isinstance(body, Done | Failed | Stopped | Ended) else None


def requests_in(body: Body) -> Sequence[StoredRequest]:
    return (body.requests if isinstance(body, Done | Failed | Suspended | Stopped) else None) or ()


def to_data(entry: Any) -> dict[str, Any]:
    data = {
        name: to_data(value) if hasattr(value, "__dataclass_fields__") else value
        for name, default in _defaults(entry.__class__)
        if (value := getattr(entry, name)) is not default
    }
    if "requests" in data:
        data["requests"] = [to_data(request) for request in data["requests"]]
    return data


def from_data(kind: type[T], data: Any) -> T:
    """Raises ValidationError if the data is of another shape."""
    return cast(T, _adapter(cast(Any, kind)).validator.validate_python(data))


@cache
def _defaults(kind: Any) -> list[tuple[str, object]]:
    return [(each.name, each.default) for each in fields(kind)]


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
