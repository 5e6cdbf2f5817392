"""Building a new run's first records from what a caller gives."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict, get_args

from pydantic import PydanticUserError, ValidationError
from pydantic_core import to_jsonable_python

from greenroom.agents.base import BaseAgent
from greenroom.compose.runnable import Runnable
from greenroom.core import clock
from greenroom.core.addresses import ROOT_SCOPE, digest, segment
from greenroom.core.callbacks.handlers import Callback
from greenroom.core.codec import PLAIN, Coder, IllTyped, explain, given_data, json_form, pack
from greenroom.core.frame import current_traceparent
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.journal.recorder import Recorder
from greenroom.core.journal.records import Created, Record, to_data
from greenroom.core.options import violation
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import Conflict, DefinitionError, InvalidInput, Misfit
from greenroom.schema.usage import Limits
from greenroom.stores.entities import NewRun, RootInfo, RunRow
from greenroom.stores.protocol import Store
from greenroom.stores.queries import created_of
from greenroom.workspace.files import checked_files, opening_records

OnBusy = Literal["reject", "queue", "supersede"]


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
        data = given_data(value)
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
    root: Runnable[Any, Any] | RegisteredRoot, version: str | None, input: Any, options: RunOptions, **fields: Any
) -> NewRun:
    """`fields` are further ones of its Created record."""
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
    about = Created(root.kind, stored_input, secrets.token_urlsafe(12), version=version, **fields)
    about.traceparent, about.limits = current_traceparent(), checked_limits(options.get("limits"))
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
    if row.root != new.root:
        raise Misfit(f"Run {row.run_id} belongs to {row.root!r}, not {new.root!r}. Choose a new run_id.")
    stored, given = await created_of(store, row), new.created.read(Created)
    if json_form([stored.input, stored.values, row.session]) != json_form([given.input, given.values, new.session]):
        raise Conflict(f"Run {new.run_id} exists, with another input. Choose a new run_id.")
    if stored.files_digest != given.files_digest:
        raise Conflict(f"Run {new.run_id} exists, with other files. Choose a new run_id.")


def checked_limits(limits: Limits | None) -> Limits | None:
    if not isinstance(limits, Limits | None):
        raise InvalidInput("Give limits as Limits(model_calls=..., tool_calls=..., tokens=..., cost=...).")
    return limits
