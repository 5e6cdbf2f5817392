"""The stored format: its tables, who may see their rows, and the version that names them and the records in them."""

from collections.abc import Sequence

from greenroom.schema.errors import StoreError
from greenroom.stores.database import Row

FORMAT = 2

# Each {bytes} but a hash is msgpack with a checksum. A column named `run` or `parent` holds a `runs.id`.
# No table is WITHOUT ROWID: SQLite would read a large row whole for every search that passes it.
TABLES = {
    "greenroom": "format BIGINT NOT NULL",
    # An owner's lease on all its runs.
    "owners": "owner TEXT PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL",
    # The roots that an owner has the code of. The shards of one Runner share a `name`. `definition` is a digest.
    "workers": """owner TEXT NOT NULL, root TEXT NOT NULL, version TEXT, name TEXT NOT NULL, max_runs BIGINT NOT NULL,
        state TEXT NOT NULL, definition TEXT, PRIMARY KEY (owner, root)""",
    # What a process without the code needs to submit a run.
    "roots": """root TEXT PRIMARY KEY, version TEXT, kind TEXT NOT NULL, input_schema {bytes} NOT NULL,
        redacts BIGINT NOT NULL, updated_at DOUBLE PRECISION NOT NULL""",
    # `wake_at` is the earliest of a run's deadline, expiries and waits. `job_row` is the key of its row in a job.
    # No worker takes it before `retry_at`. `readers` counts those who have read it from another process.
    # A sample that workers are to score has a `scored_by`: the owner that is doing so, or '' until one does.
    "runs": """id {key}, tenant TEXT NOT NULL, run_id TEXT NOT NULL, root TEXT NOT NULL, session TEXT, job_id TEXT,
        status TEXT NOT NULL, owner TEXT, epoch BIGINT NOT NULL, inbox_count BIGINT NOT NULL, cursor BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL, usage {bytes} NOT NULL,
        turn BIGINT, wake_at DOUBLE PRECISION, stuck BIGINT NOT NULL,
        version TEXT, parent BIGINT, priority BIGINT NOT NULL DEFAULT 0,
        job_row TEXT, job_position BIGINT, sample BIGINT NOT NULL DEFAULT 0,
        input_bytes BIGINT NOT NULL DEFAULT 0, scored_by TEXT,
        keeper TEXT, retry_at DOUBLE PRECISION, readers BIGINT NOT NULL DEFAULT 0, UNIQUE (tenant, run_id)""",
    # A record that no replay needs has -1 - its round in `round`, which takes it out of reads of its scope.
    "journal": """run BIGINT NOT NULL, seq BIGINT NOT NULL, scope BIGINT NOT NULL, round BIGINT NOT NULL,
        record {bytes} NOT NULL, PRIMARY KEY (run, seq)""",
    "snapshots": """run BIGINT NOT NULL, scope BIGINT NOT NULL, round BIGINT NOT NULL, body {bytes} NOT NULL,
        PRIMARY KEY (run, scope)""",
    "large_values": "run BIGINT NOT NULL, hash {bytes} NOT NULL, body {bytes} NOT NULL, PRIMARY KEY (run, hash)",
    # `notified` is -1 once `on_interrupt` has been told. Until then it is the end of the last claim to tell it, or 0.
    # A wait is kept here too. Nobody is told of it or shown it, and its `notified` is -2.
    # `number` is the answer's, once the run's owner has taken it. It is -1 once no replay can reach the interrupt.
    "interrupts": """run BIGINT NOT NULL, id TEXT NOT NULL, seq BIGINT NOT NULL, answer {bytes},
        notified BIGINT NOT NULL DEFAULT 0, number BIGINT NOT NULL DEFAULT 0, PRIMARY KEY (run, id)""",
    "notes": """run BIGINT NOT NULL, id TEXT NOT NULL, inbox_count BIGINT NOT NULL, body {bytes} NOT NULL,
        PRIMARY KEY (run, id)""",
    # Replies on their way to readers in other processes. They are deleted when the run leaves its owner.
    "live_text": "id {key}, run BIGINT NOT NULL, body {bytes} NOT NULL",
    # In the order of `inbox_count`. `consumed_by` is the seq of the record that received the signal.
    "signals": """run BIGINT NOT NULL, id TEXT NOT NULL, name TEXT NOT NULL, inbox_count BIGINT NOT NULL,
        body {bytes} NOT NULL, consumed_by BIGINT, PRIMARY KEY (run, id)""",
    # The columns are the fields of StoredJob, with `state` for `reached`.
    "jobs": """tenant TEXT NOT NULL, job_id TEXT NOT NULL, state TEXT NOT NULL, total BIGINT, submission TEXT,
        keeper TEXT, root TEXT, definition TEXT, scorer TEXT, concurrency BIGINT, payer TEXT, settings {bytes},
        halt {bytes}, updated_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (tenant, job_id)""",
    # What a sample's record and its scorer need of its row, if anything.
    "job_rows": "run BIGINT PRIMARY KEY, body {bytes} NOT NULL",
    "refused_rows": """tenant TEXT NOT NULL, job_id TEXT NOT NULL, job_position BIGINT NOT NULL, sample BIGINT NOT NULL,
        body {bytes} NOT NULL, PRIMARY KEY (tenant, job_id, job_position, sample)""",
    # What each coordinator has spent or reserved of a job's budget. It has a call in progress until `busy_until`.
    "job_spending": """tenant TEXT NOT NULL, job_id TEXT NOT NULL, holder TEXT NOT NULL, model_calls BIGINT NOT NULL,
        tool_calls BIGINT NOT NULL, tokens BIGINT NOT NULL, picodollars BIGINT NOT NULL,
        busy_until DOUBLE PRECISION NOT NULL, PRIMARY KEY (tenant, job_id, holder)""",
    "scores": "run BIGINT NOT NULL, name TEXT NOT NULL, value DOUBLE PRECISION NOT NULL, PRIMARY KEY (run, name)",
    # The short columns of a scored run's row, which a report groups by, and why the scorer failed if it did.
    "labels": "run BIGINT PRIMARY KEY, body {bytes} NOT NULL, error {bytes}",
    # `next_at` is moved on once that tick's run is on record. `input` is reserved.
    "schedules": """tenant TEXT NOT NULL, root TEXT NOT NULL, id TEXT NOT NULL, cron TEXT NOT NULL, zone TEXT NOT NULL,
        input {bytes} NOT NULL, next_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (tenant, root, id)""",
    # What was charged to a limit in one second. The tenant is '' for a limit that all tenants share.
    "rate_limits": """tenant TEXT NOT NULL, name TEXT NOT NULL, second BIGINT NOT NULL, requests BIGINT NOT NULL,
        tokens BIGINT NOT NULL, blocked_until DOUBLE PRECISION NOT NULL, PRIMARY KEY (tenant, name, second)""",
    # A holder's share of a limit on concurrent requests.
    "permits": """tenant TEXT NOT NULL, name TEXT NOT NULL, owner TEXT NOT NULL, held BIGINT NOT NULL,
        wanted BIGINT NOT NULL, expires_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (tenant, name, owner)""",
    # The row whose path is '' holds the revision of its whole scope.
    "memory_files": """tenant TEXT NOT NULL, scope TEXT NOT NULL, path TEXT NOT NULL, body {bytes} NOT NULL,
        revision BIGINT NOT NULL, updated_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (tenant, scope, path)""",
    # Binary files and the parts that model requests share, once for each tenant, and the runs that refer to them.
    "blobs": "tenant TEXT NOT NULL, hash {bytes} NOT NULL, body {bytes} NOT NULL, PRIMARY KEY (tenant, hash)",
    "blob_uses": "run BIGINT NOT NULL, hash {bytes} NOT NULL, PRIMARY KEY (run, hash)",
    # Runs that are gone from `runs`, and whose other rows are still to be deleted.
    "pruned": "run BIGINT PRIMARY KEY",
}
RUN_TABLES = (
    *("journal", "snapshots", "large_values", "interrupts", "notes", "live_text"),
    *("signals", "scores", "labels", "job_rows", "blob_uses"),
)
JOB_TABLES = ("refused_rows", "job_spending", "jobs")
_TENANT_TABLES = (*JOB_TABLES, "schedules", "rate_limits", "permits", "memory_files", "blobs")

# A query for one of these indexes repeats its condition. The last term is always true, and keeps other queries off it:
# a planner that believes a partial index to be empty would walk the whole of it.
IN_READY_RUNS = "owner IS NULL AND status IN ('queued', 'running') AND priority >= 0"
IN_UNFINISHED_RUNS = "status IN ('queued', 'running', 'paused', 'waiting') AND stuck >= 0"
IN_TENANT_TIMERS = "wake_at IS NOT NULL AND stuck >= 0"
INDEXES = (
    """CREATE UNIQUE INDEX IF NOT EXISTS session_holder ON runs (tenant, session)
        WHERE session IS NOT NULL AND (status IN ('running', 'paused', 'waiting') OR stuck = 1)""",
    *(
        f"CREATE INDEX IF NOT EXISTS {index}"
        for index in (
            "session_turns ON runs (tenant, session, turn) WHERE session IS NOT NULL",
            # For queries that ask for it, by `id > 0`. SQLite would otherwise take it for any that sorts by id.
            "tenant_runs ON runs (tenant, id) WHERE id > 0",
            "owned_runs ON runs (owner) WHERE owner IS NOT NULL",
            f"ready_runs ON runs (root, priority, tenant, id) WHERE {IN_READY_RUNS}",
            "kept_runs ON runs (keeper) WHERE owner IS NULL AND status IN ('queued', 'running') AND keeper IS NOT NULL",
            "queued_turns ON runs (tenant, session, id) WHERE session IS NOT NULL AND status = 'queued'",
            "due_runs ON runs (wake_at) WHERE wake_at IS NOT NULL",
            f"tenant_timers ON runs (tenant, wake_at) WHERE {IN_TENANT_TIMERS}",
            "job_runs ON runs (tenant, job_id, status, id) WHERE job_id IS NOT NULL",
            "unscored_runs ON runs (tenant, job_id, status, id) WHERE scored_by IS NOT NULL",
            "kept_jobs ON jobs (root) WHERE keeper IS NOT NULL",
            "child_runs ON runs (parent) WHERE parent IS NOT NULL",
            "run_text ON live_text (run, id)",
            "scope_records ON journal (run, scope, round)",
            "open_interrupts ON interrupts (run, seq) WHERE answer IS NULL",
            "live_interrupts ON interrupts (run, number)",
            "due_notices ON interrupts (run) WHERE answer IS NULL AND notified >= 0",
            f"unfinished_runs ON runs (status) WHERE {IN_UNFINISHED_RUNS}",
            "unread_signals ON signals (run, name, inbox_count) WHERE consumed_by IS NULL",
            "blob_users ON blob_uses (hash)",
        )
    ),
)
CREATE_STORE = (
    *(f"CREATE TABLE {table} ({columns})" for table, columns in TABLES.items()),
    *INDEXES,
    f"INSERT INTO greenroom VALUES ({FORMAT})",
)

# On PostgreSQL, a role other than the tables' owner reaches only the tenant that `tenant_roles` binds it to.
# Only the owner can write a binding. A session setting would not do, since any connection can set one.
# The policies are not forced on the owner, because a Runner's commits span tenants.
_IS_CALLER = "role = quote_ident(current_user)::regrole"
_OWN_TENANT = f"tenant = (SELECT b.tenant FROM tenant_roles b WHERE {_IS_CALLER})"
_POLICIES = {
    "greenroom": ["read_only ON greenroom FOR SELECT USING (true)"],
    "tenant_roles": [f"own_binding ON tenant_roles FOR SELECT USING ({_IS_CALLER})"],
    # No INSERT: a role that could choose a run's id could leave records for a later run of another tenant to inherit.
    "runs": [f"tenant_{verb} ON runs FOR {verb} USING ({_OWN_TENANT})" for verb in ("select", "update", "delete")],
    **{
        table: [f"own_runs ON {table} USING (EXISTS (SELECT 1 FROM runs WHERE runs.id = {table}.run))"]
        for table in RUN_TABLES
    },
    **{table: [f"own_tenant ON {table} USING ({_OWN_TENANT})"] for table in _TENANT_TABLES},
}
TENANT_ROLES = (
    "CREATE TABLE tenant_roles (role REGROLE PRIMARY KEY, tenant TEXT NOT NULL)",
    "GRANT SELECT ON tenant_roles TO PUBLIC",
)


def row_security(table: str) -> list[str]:
    """The statements that protect a table. One with no policy is for its owner alone."""
    policies = (f"CREATE POLICY {policy}" for policy in _POLICIES.get(table, ()))
    return [f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY", *policies]


def is_current(rows: Sequence[Row], name: str) -> bool:
    """Whether a store needs no upgrade, given what its table `greenroom` holds."""
    if len(rows) != 1:
        raise StoreError(f"The store {name} is corrupt: it does not name its format. Restore a backup.")
    if (found := rows[0][0]) not in range(1, FORMAT + 1):
        raise StoreError(
            f"The store {name} has format {found}, and this Greenroom reads format {FORMAT}. Upgrade Greenroom."
        )
    return bool(found == FORMAT)
