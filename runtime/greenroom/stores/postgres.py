"""PostgreSQL, through asyncpg.

A transaction whose connection is lost is made again, even if it may have committed: all are safe to repeat.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any, TypeVar
from zlib import crc32

import asyncpg

from greenroom.schema.errors import GreenroomError, StoreError
from greenroom.stores.database import Batch, Reader, Row, Transaction, Unavailable
from greenroom.stores.tables import CREATE_STORE, TABLES, TENANT_ROLES, is_current, row_security
from greenroom.stores.upgrade import upgrade
from greenroom.stores.urls import connection_arguments, without_password

T = TypeVar("T")
_DIALECT = {
    "now": "date_part('epoch', clock_timestamp())",
    "lock": "FOR UPDATE",
    "lock_or_skip": "FOR UPDATE SKIP LOCKED",
    "among": "= ANY(ARRAY",
    "each": "json_array_elements_text",
    "lock_blob_uses": "LOCK TABLE blob_uses IN SHARE ROW EXCLUSIVE MODE",
    "result": "ROW",
    "refuse": "1",
    "key": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "bytes": "BYTEA",
    "position": "pg_catalog.position",
}
MAX_CONNECTIONS = 4
# A frozen client may wait for a lock and then hold it. Both together must be shorter than a lease.
LOCK_WAIT_SECONDS = 2.0
FROZEN_SECONDS = 5.0
_STATEMENT_SECONDS = 60.0
_LOCK_FAMILY = crc32(b"greenroom") >> 1
# Sessions share a few advisory locks, because the server has room for only some thousands.
_SESSION_LOCKS = 64
_SETUP_LOCK = -1
# Statements are written for their indexes. Statistics would lead the planner off them, as a queue's are always stale
# and a plan outlasts the size that it was made for. Unlike a bitmap scan, a plain one marks dead entries for skipping.
_TURNED_OFF = ("jit", "enable_seqscan", "enable_bitmapscan")
# These are set after connecting, because a pooler refuses or drops settings that come with the login.
_SETTINGS = f"""SET search_path = greenroom; {" ".join(f"SET {each} = off;" for each in _TURNED_OFF)}
    SET lock_timeout = {{lock:.0f}}; SET idle_in_transaction_session_timeout = {{frozen:.0f}};
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
# An upgrade takes as long as it takes, under a name that _EVICT_FROZEN spares. Its tables go to the store's owner.
_UPGRADE_SETTINGS = """SET LOCAL application_name = 'greenroom upgrade';
    SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('lock_timeout', 'statement_timeout', 'idle_in_transaction_session_timeout', 'transaction_timeout');
    SELECT set_config('role', tableowner, true) FROM pg_tables WHERE schemaname = 'greenroom' AND tablename = 'runs'"""
# The server's own timeout does not run for a client that froze between the messages of one statement.
_EVICT_FROZEN = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name ~ '^greenroom(:|$)'
    AND wait_event_type = 'Client' AND xact_start IS NOT NULL AND state_change < now() - make_interval(secs => $1)"""
_FAILURES = OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError


@lru_cache(maxsize=256)
def _translate(statement: str) -> str:
    numbers = count(1)
    return re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(numbers)}", statement.format_map(_DIALECT))


class _Refused(GreenroomError):
    """What undoes a batch that has selected {refuse}."""


class _Connection:
    """An asyncpg connection that takes the store's dialect."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    async def rows(self, statement: str, *parameters: Any) -> Sequence[Row]:
        return [tuple(row) for row in await self.connection.fetch(_translate(statement), *parameters)]

    async def each(self, statement: str, parameters: Sequence[Row]) -> None:
        # The rows are pipelined, so any number of them takes one round trip.
        if parameters:
            await self.connection.executemany(_translate(statement), parameters)

    async def apply(self, batch: Batch, sessions: Sequence[tuple[str, str | None]]) -> list[Row]:
        locks = {crc32(ascii(each).encode()) % _SESSION_LOCKS for each in sessions if each[1] is not None}
        await self.each(f"SELECT pg_advisory_xact_lock({_LOCK_FAMILY}, ?)", [(lock,) for lock in sorted(locks)])
        results: list[Row] = []
        for statement, parameters in batch:
            selected = await self.connection.fetchmany(_translate(statement), parameters) if parameters else ()
            if selected and "{refuse}" in statement:
                raise _Refused
            if "{result}" in statement:
                results += [row[0] for row in selected]
        return results

    async def transact(self, work: Callable[["_Connection"], Awaitable[T]]) -> T:
        await self.connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        try:
            result = await work(self)
        except (GreenroomError, asyncpg.LockNotAvailableError) as error:
            await self.connection.execute("ROLLBACK")
            if isinstance(error, asyncpg.LockNotAvailableError):
                await self.connection.execute(_EVICT_FROZEN, FROZEN_SECONDS)
            raise
        await self.connection.execute("COMMIT")
        return result


class Postgres:
    """A Database on a server: a small pool of connections, which see only the schema `greenroom`."""

    def __init__(self, url: str, patience: float, connecting_seconds: float) -> None:
        self._name, self._arguments = without_password(url), connection_arguments(url, connecting_seconds)
        lock_wait = min(LOCK_WAIT_SECONDS, max(patience, 0.01))
        self._settings = _SETTINGS.format(lock=lock_wait * 1000, frozen=FROZEN_SECONDS * 1000)
        self._pool = self._new_pool(_STATEMENT_SECONDS)

    def _new_pool(self, statement_seconds: float | None) -> Any:
        """It is usable once it has been awaited, which connects to nothing yet."""
        return asyncpg.create_pool(
            **self._arguments,
            min_size=0,
            max_size=MAX_CONNECTIONS,
            init=lambda connection: connection.execute(self._settings),
            reset=_leave_as_it_is,
            command_timeout=statement_seconds,
        )

    async def set_up(self) -> bool:
        return await self._attempt(await self._pool, lambda connection: connection.transact(self._set_up))

    async def _set_up(self, transaction: Transaction) -> bool:
        await transaction.rows(f"SELECT pg_advisory_xact_lock({_LOCK_FAMILY}, {_SETUP_LOCK})")
        tables = await self._tables(transaction)
        # An administrator may have made the schema, for a role that is not allowed to.
        if tables is None:
            await transaction.rows("CREATE SCHEMA greenroom")
        if not tables:
            protection = (statement for table in (*TABLES, "tenant_roles") for statement in row_security(table))
            for statement in (*CREATE_STORE, *TENANT_ROLES, *protection):
                await transaction.rows(statement)
        return await self._is_current(transaction)

    async def inspect(self) -> bool | None:
        return await self._attempt(await self._pool, self._inspect)

    async def _inspect(self, reader: Reader) -> bool | None:
        if await reader.rows("SELECT 1 WHERE current_setting('transaction_read_only') = 'on'"):
            raise StoreError(f"The store {self._name} is read-only. Use the primary server.")
        if tables := await self._tables(reader):
            return await self._is_current(reader)
        place = "database_privilege(current_database()" if tables is None else "schema_privilege('greenroom'"
        if not await reader.rows(f"SELECT 1 WHERE has_{place}, 'CREATE')"):
            raise StoreError(
                f"This role may not create the store {self._name}. "
                "Grant it CREATE on the database, or make it the owner of an empty schema greenroom."
            )
        return None

    async def _tables(self, reader: Reader) -> set[str] | None:
        """None if there is no schema."""
        found = await reader.rows(
            """SELECT c.relname FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid
            WHERE n.nspname = 'greenroom'"""
        )
        tables = {name for (name,) in found if name}
        if tables and "greenroom" not in tables:
            raise StoreError(f"The schema greenroom in {self._name} is another program's. Choose another database.")
        return tables if found else None

    async def _is_current(self, reader: Reader) -> bool:
        current = is_current(await reader.rows("SELECT format FROM greenroom.greenroom"), self._name)
        # Under the policies a Runner could hold no lease, and a full store would pass for an empty one.
        if await reader.rows("SELECT 1 WHERE row_security_active('runs')"):
            raise StoreError(
                f"Row-level security hides runs in the store {self._name} from this role. "
                "Use the role that owns its tables, or a member of that role."
            )
        return current

    async def upgrade(self) -> None:
        async def work(connection: _Connection) -> None:
            await connection.connection.execute(_UPGRADE_SETTINGS)
            await upgrade(connection, self._name, row_security)

        pool = await self._new_pool(statement_seconds=None)
        try:
            await self._attempt(pool, lambda connection: connection.transact(work))
        finally:
            pool.terminate()

    async def read(self, work: Callable[[Reader], Awaitable[T]]) -> T:
        return await self._attempt(self._pool, work)

    async def write(self, batch: Batch, sessions: Sequence[tuple[str, str | None]] = ()) -> list[Row] | None:
        async def work(connection: _Connection) -> list[Row]:
            return await connection.apply(batch, sessions)

        try:
            return await self._attempt(self._pool, lambda connection: connection.transact(work))
        except _Refused:
            return None

    async def notify(self, text: str) -> None:
        await self.read(lambda reader: reader.rows("SELECT pg_notify('greenroom', ?)", text))

    async def listen(self, heard: Callable[[str], None]) -> None:
        """Any role can listen, so a notification holds nothing but the keys of runs."""
        try:
            connection, lost = await asyncpg.connect(**self._arguments), asyncio.Event()
            try:
                connection.add_termination_listener(lambda _: lost.set())
                await connection.add_listener("greenroom", lambda *notification: heard(notification[-1]))
                await lost.wait()
            finally:
                connection.terminate()
        except _FAILURES as error:
            raise self._explain(error) from None

    async def _attempt(self, pool: Any, work: Callable[[_Connection], Awaitable[T]]) -> T:
        if pool.is_closing():
            raise StoreError(f"The store {self._name} has been closed.")
        try:
            try:
                connection = await pool.acquire()
            except (ValueError, LookupError, OverflowError):
                # The driver's own words may quote any part of the URL.
                raise StoreError(f"The URL of the store {self._name} has a bad host, port or option.") from None
            try:
                return await work(_Connection(connection))
            except BaseException as error:
                if not isinstance(error, GreenroomError):
                    _discard(connection)
                raise
            finally:
                await pool.release(connection)
        except _FAILURES as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> StoreError:
        store, state = f"The store {self._name}", getattr(error, "sqlstate", None) or ""
        # A server error's detail can quote stored values, so only its first line is shown.
        reason = str(error).partition("\n")[0] or type(error).__name__
        if state in ("55P03", "40001", "40P01"):
            return Unavailable(f"{store} is locked by another process. End its transaction, then resume.")
        if state in ("53100", "53200"):
            return StoreError(f"{store} cannot be written ({reason}). Free some space, then resume.")
        if state == "25006":
            return Unavailable(f"{store} is read-only ({reason}). Use the primary server, then resume.")
        if state in ("XX001", "XX002", "42P01", "42703"):
            return StoreError(f"{store} is corrupt ({reason}). Restore a backup.")
        if state.startswith(("08", "57", "53300", "25P03")) or not (state or isinstance(error, ValueError)):
            return Unavailable(f"{store} cannot be reached ({reason}). Check the URL and the server, then resume.")
        if state.startswith("28"):
            return StoreError(f"{store} refused the login ({reason}). Give the password in the URL or PGPASSWORD.")
        return StoreError(f"{store} failed: {reason}. Check the database's name and the role's privileges.")

    async def close(self) -> None:
        # Nothing is buffered here, and a polite close would wait for a server that may be gone.
        self._pool.terminate()


async def _leave_as_it_is(connection: Any) -> None:
    """The pool's own reset would add a round trip to every request."""


def _discard(connection: Any) -> None:
    """Dropping a connection rolls back whatever it was doing, without waiting for the server."""
    with suppress(asyncpg.InterfaceError):
        connection.terminate()
