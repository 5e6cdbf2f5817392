"""The stored format: tables, and the version that names them and the records in them."""

from collections.abc import Sequence

from greenroom.schema.errors import StoreError
from greenroom.stores.database import Row

FORMAT = 1

# {key} is an integer that the database assigns and never reuses. Each {bytes} but the hash is sealed msgpack.
# No table is WITHOUT ROWID: SQLite would read a large row whole for every search that passes it.
TABLES = (
    "CREATE TABLE greenroom (format BIGINT NOT NULL)",
    f"INSERT INTO greenroom VALUES ({FORMAT})",
    "CREATE TABLE owners (id TEXT PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL)",
    """CREATE TABLE runs (
        id {key}, tenant TEXT NOT NULL, run_id TEXT NOT NULL, root TEXT NOT NULL, session TEXT, job TEXT,
        status TEXT NOT NULL, owner TEXT, epoch BIGINT NOT NULL, mail BIGINT NOT NULL, cursor BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL, usage {bytes} NOT NULL,
        turn BIGINT, wake_at DOUBLE PRECISION, stuck BIGINT NOT NULL, UNIQUE (tenant, run_id))""",
    """CREATE UNIQUE INDEX session_holder ON runs (tenant, session)
        WHERE session IS NOT NULL AND (status IN ('running', 'paused') OR stuck = 1)""",
    "CREATE INDEX session_turns ON runs (tenant, session, turn) WHERE session IS NOT NULL",
    "CREATE INDEX owned_runs ON runs (owner) WHERE owner IS NOT NULL",
    "CREATE INDEX due_runs ON runs (wake_at) WHERE wake_at IS NOT NULL",
    "CREATE INDEX job_runs ON runs (tenant, job, status, id) WHERE job IS NOT NULL",
    """CREATE TABLE journal (
        run BIGINT NOT NULL, seq BIGINT NOT NULL, scope BIGINT NOT NULL, round BIGINT NOT NULL,
        record {bytes} NOT NULL, PRIMARY KEY (run, seq))""",
    "CREATE INDEX scope_records ON journal (run, scope, round)",
    """CREATE TABLE snapshots (
        run BIGINT NOT NULL, scope BIGINT NOT NULL, round BIGINT NOT NULL, body {bytes} NOT NULL,
        PRIMARY KEY (run, scope))""",
    """CREATE TABLE large_values (
        run BIGINT NOT NULL, hash {bytes} NOT NULL, body {bytes} NOT NULL, PRIMARY KEY (run, hash))""",
    """CREATE TABLE interrupts (
        run BIGINT NOT NULL, id TEXT NOT NULL, seq BIGINT NOT NULL, answer {bytes},
        PRIMARY KEY (run, id))""",
    "CREATE INDEX open_interrupts ON interrupts (run, seq) WHERE answer IS NULL",
    """CREATE TABLE notes (
        run BIGINT NOT NULL, id TEXT NOT NULL, mail BIGINT NOT NULL, body {bytes} NOT NULL,
        PRIMARY KEY (run, id))""",
)
RUN_TABLES = ("journal", "snapshots", "large_values", "interrupts", "notes")


def require_known_format(rows: Sequence[Row], name: str) -> None:
    """`rows` is what the table `greenroom` holds."""
    if len(rows) != 1:
        raise StoreError(f"The store {name} is corrupt: it does not name its format. Restore a backup.")
    if (found := rows[0][0]) != FORMAT:
        raise StoreError(
            f"The store {name} has format {found}, and this Greenroom reads format {FORMAT}. Upgrade Greenroom."
        )
