"""Checking what a caller gives for a new run, and building its first records."""

import secrets
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, get_args

from pydantic import ValidationError

from greenroom.compose.runnable import Runnable
from greenroom.core.addresses import ROOT_SCOPE, digest, segment
from greenroom.core.codec import PLAIN, IllTyped, explain, json_form, pack
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.journal.recorder import Recorder
from greenroom.core.journal.records import Created, Record, to_data
from greenroom.runner.client.operations import check_names
from greenroom.schema.errors import Conflict, InvalidInput
from greenroom.schema.usage import Limits
from greenroom.stores.protocol import NewRun, RunRow, Store
from greenroom.workspace.files import checked_files, opening_records

OnBusy = Literal["reject", "queue", "supersede"]


def new_run(
    root: Runnable[Any, Any],
    version: str | None,
    input: Any,
    run_id: str | None = None,
    session: str | None = None,
    tenant: str = DEFAULT_TENANT,
    values: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
    on_busy: OnBusy = "reject",
    deadline: datetime | timedelta | None = None,
    files: Mapping[str, str] | None = None,
) -> NewRun:
    check_names(tenant=tenant, run_id=run_id, session=session)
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
    now = time.time()
    about = Created(root.kind, stored_input, secrets.token_urlsafe(12), None, version, checked_limits(limits))
    about.values = redactor.data(PLAIN.dump(dict(values))) if values else None
    about.deadline, about.redacted = _unix_time(deadline, now), bool(redactor.rules)
    if texts := {} if files is None else {path: redactor.text(text) for path, text in checked_files(files).items()}:
        about.files, about.files_digest = len(texts), digest(sorted(texts.items()), size=16)
    created = Record(ROOT_SCOPE, 0, segment(root.name), "run", about.phase, pack(to_data(about)), seq=1, at=now)
    opening = opening_records(created, texts) if texts else []
    queue = on_busy == "queue" and session is not None
    return NewRun(tenant, run_id or secrets.token_hex(8), root.name, created, session, queue=queue, inherited=opening)


def _unix_time(deadline: object, now: float) -> float | None:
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
        raise InvalidInput("Give limits as Limits(model_calls=..., tool_calls=..., tokens=...).")
    return limits
