"""Upgrading a store from format 1. No other module knows that format."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice, repeat, takewhile
from typing import Any

from greenroom.core.addresses import is_within, name_of, scope_key, segment
from greenroom.core.codec import pack, unpack
from greenroom.core.journal.inbox import STEERING, Answer, Answered, LateOutcome, pack_entry, unpack_answer, unpack_note
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import (
    OUTCOMES,
    Asked,
    Body,
    CallId,
    Created,
    Done,
    Emitted,
    Ended,
    Failed,
    FileChange,
    Record,
    Retracted,
    Role,
    Spending,
    Started,
    Stopped,
    Suspended,
    ToolRequest,
    from_data,
    to_data,
)
from greenroom.schema.errors import Failure, StoreError, UnstorableValue
from greenroom.stores.database import Transaction
from greenroom.stores.rows import Damaged, RowWriter, add_checksum, check_checksum, damaged, expand, read_checked
from greenroom.stores.tables import FORMAT, INDEXES, TABLES, is_current

_OLD_TABLES = ("greenroom", "owners", "runs", "journal", "snapshots", "large_values", "interrupts", "notes")
_NEW_TABLES = [table for table in TABLES if table not in _OLD_TABLES]
# A format 1 process may still have the store open. Whenever it starts, claims, commits to, answers or prunes a run,
# or renews its lease, it names one of the renamed columns, and so fails.
_ALTERATIONS = (
    "runs RENAME COLUMN mail TO inbox_count",
    "runs RENAME COLUMN job TO job_id",
    "notes RENAME COLUMN mail TO inbox_count",
    "owners RENAME COLUMN id TO owner",
    "runs ADD COLUMN version TEXT",
    "runs ADD COLUMN parent BIGINT",
    "runs ADD COLUMN priority BIGINT NOT NULL DEFAULT 0",
    "runs ADD COLUMN job_row TEXT",
    "runs ADD COLUMN job_position BIGINT",
    "runs ADD COLUMN sample BIGINT NOT NULL DEFAULT 0",
    "runs ADD COLUMN input_bytes BIGINT NOT NULL DEFAULT 0",
    "runs ADD COLUMN scored_by TEXT",
    "runs ADD COLUMN keeper TEXT",
    "runs ADD COLUMN retry_at DOUBLE PRECISION",
    "runs ADD COLUMN readers BIGINT NOT NULL DEFAULT 0",
    "interrupts ADD COLUMN notified BIGINT NOT NULL DEFAULT 0",
    "interrupts ADD COLUMN number BIGINT NOT NULL DEFAULT 0",
)
# Format 1 did not say whether a job had reached the end of its rows. To assume so could make it repeat them.
_ADD_JOBS = """INSERT INTO jobs (tenant, job_id, state, updated_at)
    SELECT tenant, job_id, 'open', MAX(updated_at) FROM runs WHERE job_id IS NOT NULL GROUP BY tenant, job_id"""
_RUNS_PER_READ = 500
_LOOP_NODES = ("model", "tools", "transfer")
# No input has this digest, so a person is asked about the call that may repeat such a record.
_UNKNOWN_INPUT = b"?"


@dataclass(slots=True)
class RecordData:
    """A row of the journal, with its body decoded and its long strings in place."""

    seq: int
    scope: int
    round: int
    address: str
    kind: Any
    phase: Any
    attempt: int
    losses: int
    failures: int
    generation: int
    usage: list[Any] | None
    at: float
    body: Any


@dataclass(slots=True)
class RunData:
    """All that one run has stored, decoded.

    `snapshots` has a round and a body for each scope. `answers` is by interrupt id, and `notes` by note id.
    `new_ids` is by old id, for the interrupts that have moved. `signals` is by the id of the note that each was,
    with the seq of the record that received it.
    """

    version: str | None
    usage: dict[str, list[Any]]
    records: list[RecordData]
    snapshots: dict[int, tuple[int, Any]]
    answers: dict[str, Any]
    notes: dict[str, Any]
    new_ids: dict[str, str] = field(default_factory=dict)
    signals: dict[str, tuple[bytes, int | None]] = field(default_factory=dict)


def convert(run: RunData) -> RunData:
    """A format 1 run as format 2 stores it. Cursors and interrupts refer to records by seq, so each keeps its own."""
    version = run.records[0].body["version"]
    run.version = None if version is None else str(version)
    _mark_results([[each.body for each in run.records], list(run.snapshots.values()), run.answers])
    for call in _calls_in_review(run.records):
        _move_review(run, call)
    shape = _Shape(run.records)
    _make_signals(run, shape)
    for record, body in [(record, shape.body_of(record)) for record in run.records]:
        record.round = shape.round_of(record)
        record.phase, record.body = body.phase, to_data(body)
        # Otherwise a body of the wrong shape would be found only by a reader, when there is no way back.
        from_data(type(body), record.body)
    run.answers = {name: unpack(pack_entry(_answer(each))) for name, each in run.answers.items()}
    run.notes = {name: unpack(pack_entry(unpack_note(pack(each)))) for name, each in run.notes.items()}
    return run


def _make_signals(run: RunData, shape: "_Shape") -> None:
    """Steering was kept as notes. One that came after the run's end was stored too, though its sender was refused."""
    notes = {name: run.notes.pop(name) for name, each in list(run.notes.items()) if each["kind"] == "steer"}
    sent, read_by = [note["message"] for note in notes.values()], list[int]()
    for record in run.records:
        if record.phase == "done" and shape.role_of(record) == "steering":
            read_by += [record.seq] * _count_read(record.body["value"], sent[len(read_by) :])
    last = run.records[-1].body if run.records[-1].kind == "run" else {}
    has_ended = last.get("status", "paused") != "paused"
    taken = max(len(read_by), len(last.get("steering") or ())) if has_ended else len(notes)
    for (name, note), seq in zip(islice(notes.items(), taken), chain(read_by, repeat(None)), strict=False):
        run.signals[name] = pack_entry(Answered(note["message"])), seq


def _count_read(edit: list[Any], unread: list[Any]) -> int:
    """How many of these an edit added at its end. A new rule of redaction may have rewritten any of its messages."""
    added = [*takewhile(lambda item: isinstance(item, dict) and item["role"] == "user", reversed(edit))]
    return next((n for n in range(len(added), 0, -1) if edit[-n:] == unread[:n]), len(added))


def _calls_in_review(records: list[RecordData]) -> list[str]:
    """The lost tool calls whose hooks have begun on a person's ruling, and may yet go on. The innermost come first."""
    if records[-1].body.get("status") in ("completed", "cancelled"):
        return []
    latest = {each.address: each for each in records if each.phase in ("started", *OUTCOMES)}
    decisions = {address for address, each in latest.items() if each.kind == "decision"}
    calls = (address for address, each in latest.items() if each.kind == "tool" and each.phase != "done")
    return sorted((call for call in calls if f"{call}/review" in decisions), key=len, reverse=True)


def _move_review(run: RunData, call: str) -> None:
    """Those hooks ran in a step of their own. Now they look for their steps and answers among the call's records."""
    review, identity = f"{call}/review", RunIdentity("", run.records[0].body["salt"])
    taken = {each.body["id"] for each in run.records if each.phase == "interrupt"}
    scopes: dict[int, int] = {}
    for record in run.records:
        if not is_within(record.address, review) or (record.address == review and record.phase != "interrupt"):
            continue
        inside = record.address.removeprefix(review)
        if record.phase == "interrupt":
            old, new = record.body["id"], identity.interrupt_id(call + inside, record.body["key"])
            # The lost attempt asked the same, and its answer holds.
            if new in taken:
                continue
            record.body["id"] = run.new_ids[old] = new
        paths = accumulate(inside.split("/"), lambda path, name: f"{path}/{name}")
        scopes |= {scope_key(review + path): scope_key(call + path) for path in paths}
        record.address, record.scope = call + inside, scopes.get(record.scope, record.scope)
    run.snapshots = {scopes.get(scope, scope): snapshot for scope, snapshot in run.snapshots.items()}


class _Shape:
    """What a format 1 run says only through its addresses, and through which records it has."""

    def __init__(self, records: list[RecordData]) -> None:
        steps = (each.address for each in records if each.phase in ("created", "started"))
        self._scopes = {scope_key(address): address for address in steps}
        self._calls = _call_ids(records)
        self._gated: set[str] = set()
        # Scopes: of an Agent's loop, of a function that expects to restart, and by how a call from it last ended.
        self._loops: set[int] = set()
        self._restartable: set[int] = set()
        self._calls_ended: set[tuple[int, str]] = set()
        for record in records:
            asks = record.body["kind"] if record.phase == "interrupt" else None
            if asks == "approval":
                self._gated.add(record.address)
            if record.kind == "step" or asks == "question" or "position" in record.body:
                self._restartable.add(record.scope)
            if record.kind in ("agent", "graph"):
                self._calls_ended.add((record.scope, record.phase))
            # A graph's model node speaks under the node's own name.
            if record.phase == "started" and self.role_of(record) and record.body.get("agent") != "model":
                self._loops.add(record.scope)

    def round_of(self, record: RecordData) -> int:
        """An agent's closing hooks took the number of its last round."""
        return 0 if record.scope in self._loops and self._node_of(record) not in _LOOP_NODES else record.round

    def _node_of(self, record: RecordData) -> str | None:
        inside = record.address.removeprefix(f"{self._scopes.get(record.scope)}/")
        return name_of(inside.partition("/")[0]) if record.round else None

    def role_of(self, record: RecordData) -> Role | None:
        node = self._node_of(record)
        if record.kind == "decision" and node in _LOOP_NODES and name_of(record.address) == "history":
            return "steering" if node == "model" and record.address.endswith("#1") else "edit"
        if record.kind == "agent" and node == "transfer" and "#" not in record.address.rpartition("/")[2]:
            return "transfer"
        return "reply" if record.kind == node == name_of(record.address) == "model" else None

    def body_of(self, record: RecordData) -> Body:
        old, scope = record.body, scope_key(record.address)
        error = Failure(*old["error"]) if old.get("error") else None
        in_call = (scope, record.phase) in self._calls_ended and scope not in self._restartable
        match record.phase:
            case "created":
                files, files_digest = old.get("files", (0, None))
                changed = {"files": files, "files_digest": files_digest, "redacted": old.get("screened", False)}
                return from_data(Created, old | changed | {"values": old["values"] or None})
            case "started":
                return self._intent(record)
            case _ if "status" in old and record.kind == "run":
                return from_data(Ended, old | {"error": error})
            case "done":
                return _done(old, record.address)
            case "failed" if error:
                return Failed(error, old.get("entered", False), in_call)
            case "paused":
                return Suspended(old["answers_seen"], old.get("returned", False), in_call)
            case "stopped":
                return Stopped(old["entered"], error, "lost" in old, old.get("agent"), old.get("partial") or "")
            case "interrupt":
                subject = old["info"]["tool"] if old["kind"] == "approval" else ""
                # Attempt 0 is that of a step which was put to a person, and not begun.
                call = CallId(name_of(record.address)) if old["key"] == "unknown_outcome#0" else None
                from_outside = old["key"].startswith("hold#")
                return from_data(Asked, old | {"subject": subject, "from_outside": from_outside, "call": call})
            case "retracted":
                return Retracted(old["agent"])
            case "event":
                return Emitted(old["value"])
            case "file":
                refused = Failure(*old["refused"]) if "refused" in old else None
                texts = old.get("text", old.get("new", "")), old.get("old", "")
                return FileChange(old.get("op", "write"), old["path"], *texts, old.get("all", False), refused=refused)
        raise ValueError(record.phase)

    def _intent(self, record: RecordData) -> Started:
        old = record.body
        if record.kind == "tool":
            approved = record.address in self._gated and "refusal" not in old
            approval = "edited" if "edited" in old else "approved" if approved else None
            position = int(record.address.rpartition("#")[2])
            return Started(tool=from_data(ToolRequest, old | {"position": position, "approval": approval}))
        return Started(
            self._calls.get(record.address),
            role=self.role_of(record),
            speaker=old.get("agent"),
            model=old.get("model"),
            model_type=old.get("type"),
            hosted_calls=old.get("calls"),
            state_version=old.get("version"),
        )


def _call_ids(records: list[RecordData]) -> dict[str, CallId]:
    """By address, the identity of each call that user code may have made.

    Format 1 numbered the calls of one name as they were made. Having no digest, they are now matched in the order in
    which they began. So one that began out of turn must match nothing, or another call would get its result.
    """
    calls: dict[str, CallId] = {}
    in_turn: Counter[tuple[int, str]] = Counter()
    for record in records:
        name, number = name_of(record.address), int(record.address.rpartition("/")[2].partition("#")[2] or 1)
        if record.phase != "started" or record.address in calls:
            continue
        if record.kind == "model" and name.startswith("generate:"):
            calls[record.address] = CallId(name)
        elif record.kind in ("step", "agent", "graph"):
            in_turn[record.scope, name] += number == in_turn[record.scope, name] + 1
            calls[record.address] = CallId(name, None if number <= in_turn[record.scope, name] else _UNKNOWN_INPUT)
    return calls


def _done(old: dict[str, Any], address: str = "") -> Done:
    changed = {
        "error": Failure(*old["error"]) if old.get("error") else None,
        "speaker": old.get("agent"),
        "state": old.get("state") and dict(zip(("version", "changes"), old["state"], strict=True)),
        "handoff": old.get("flow"),
    }
    if "position" in old:
        parent, counts = address.rpartition("/")[0], old["position"][0] | old["position"][1]
        changed["calls"] = [f"{parent}/{segment(name, n + 1)}" for name, count in counts.items() for n in range(count)]
    return from_data(Done, old | changed)


def _answer(old: dict[str, Any]) -> Answer:
    if old["kind"] == "late":
        return LateOutcome(_done(old["body"]))
    return unpack_answer(pack(old | {"by": None if old.get("by") is None else str(old["by"])}))


def _mark_results(data: Any) -> None:
    """Format 1 told how a call was approved only in the words of its result."""
    if isinstance(data, dict) and data.get("type") == "tool_result" and isinstance(data.get("content"), list):
        texts = [str(each.get("text")) for each in data["content"] if isinstance(each, dict)]
        if texts and texts[-1].startswith("\n\nA person changed the arguments to "):
            data["approval"] = "edited"
        elif texts and texts[0].startswith("A person approved this call. The model's provider makes it"):
            data["approval"] = "approved"
    for part in data.values() if isinstance(data, dict) else data if isinstance(data, list | tuple) else ():
        _mark_results(part)


async def upgrade(
    transaction: Transaction, name: str, protect: Callable[[str], Iterable[str]] = lambda table: ()
) -> None:
    """Upgrade the whole store, if it still needs that. `protect` gives the statements that secure a new table."""
    if is_current(await transaction.rows("SELECT format FROM greenroom {lock}"), name):
        return
    for statement in (
        *(f"ALTER TABLE {alteration}" for alteration in _ALTERATIONS),
        *(f"CREATE TABLE {table} ({TABLES[table]})" for table in _NEW_TABLES),
        *(statement for table in _NEW_TABLES for statement in protect(table)),
        # It now covers waiting runs too.
        "DROP INDEX session_holder",
        *INDEXES,
        _ADD_JOBS,
        f"UPDATE greenroom SET format = {FORMAT}",
    ):
        await transaction.rows(statement)
    page = f"SELECT id, tenant, run_id, job_id, usage FROM runs WHERE id > ? ORDER BY id LIMIT {_RUNS_PER_READ}"
    key = 0
    while runs := await transaction.rows(page, key):
        for key, tenant, run_id, job_id, usage in runs:
            try:
                with _expecting_format_1():
                    run = convert(await _read(transaction, key, usage))
                    await _write(transaction, key, job_id and run_id.removeprefix(f"{job_id}:"), run)
            except Damaged as error:
                raise StoreError(
                    f"The store {name} was not upgraded, because of run {run_id!r} of tenant {tenant!r}. {error}"
                ) from None


@contextmanager
def _expecting_format_1() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, UnstorableValue) as error:
        raise damaged(f"it is not what format 1 stores there: {type(error).__name__}") from None


async def _read(transaction: Transaction, key: int, usage: bytes) -> RunData:
    async def select(columns: str, table: str, rest: str = "") -> list[Any]:
        return list(await transaction.rows(f"SELECT {columns} FROM {table} WHERE run = ? {rest}", key))

    async def decode(body: bytes) -> Any:
        return unpack((await expand(transaction, [(key, body)]))[0])

    run = RunData(None, read_checked(usage), [], {}, {}, {})
    for *place, record in await select("seq, scope, round, record", "journal", "ORDER BY seq"):
        *fields, _, body = read_checked(record)
        run.records.append(RecordData(*place, *fields, await decode(body)))  # type: ignore[call-arg]
    if not run.records or run.records[0].seq != 1:
        raise damaged("a record is missing")
    for scope, round_number, body in await select("scope, round, body", "snapshots"):
        run.snapshots[scope] = round_number, await decode(check_checksum(body))
    for interrupt, answer in await select("id, answer", "interrupts", "AND answer IS NOT NULL ORDER BY seq"):
        run.answers[interrupt] = read_checked(answer)
    for note, body in await select("id, body", "notes", "ORDER BY inbox_count"):
        run.notes[note] = read_checked(body)
    return run


async def _write(transaction: Transaction, key: int, job_row: str | None, run: RunData) -> None:
    writer = RowWriter()
    for old in run.records:
        place = old.scope, old.round, old.address, old.kind, old.phase
        counters = old.attempt, old.losses, old.failures, old.generation
        usage = Spending(old.usage[0], old.usage[1:]) if old.usage else None
        writer.add(key, Record(*place, pack(old.body, limit=None), *counters, usage, old.seq, old.at))
    snapshots = [
        (key, scope, round_number, add_checksum(writer.shrink(key, pack(body, limit=None))[0]))
        for scope, (round_number, body) in run.snapshots.items()
    ]
    for table in "journal", "snapshots", "large_values":
        await transaction.rows(f"DELETE FROM {table} WHERE run = ?", key)
    await transaction.each("INSERT INTO journal VALUES (?, ?, ?, ?, ?)", writer.journal)
    await transaction.each("INSERT INTO snapshots VALUES (?, ?, ?, ?)", snapshots)
    await transaction.each("INSERT INTO large_values VALUES (?, ?, ?)", writer.large_values())
    for table, column, values in ("interrupts", "answer", run.answers), ("notes", "body", run.notes):
        await transaction.each(
            f"UPDATE {table} SET {column} = ? WHERE run = ? AND id = ?",
            [(add_checksum(pack(value, limit=None)), key, name) for name, value in values.items()],
        )
    await transaction.each(
        """INSERT INTO signals (run, id, name, inbox_count, body, consumed_by)
        SELECT run, id, ?, inbox_count, ?, CAST(? AS BIGINT) FROM notes WHERE run = ? AND id = ?""",
        [(STEERING, add_checksum(answer), seq, key, name) for name, (answer, seq) in run.signals.items()],
    )
    notes = await transaction.rows("SELECT run, id FROM notes WHERE run = ?", key)
    await transaction.each("DELETE FROM notes WHERE run = ? AND id = ?", [n for n in notes if n[1] not in run.notes])
    await transaction.each(
        "UPDATE interrupts SET id = ? WHERE run = ? AND id = ?", [(new, key, old) for old, new in run.new_ids.items()]
    )
    await transaction.rows(
        "UPDATE runs SET version = ?, job_row = ?, usage = ? WHERE id = ?",
        *(run.version, job_row, add_checksum(pack(run.usage)), key),
    )
