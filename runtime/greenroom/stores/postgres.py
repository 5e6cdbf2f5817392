"""PostgreSQL, through asyncpg.

A transaction whose connection is lost is made again, even if it may have committed: all are safe to repeat.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from typing import Any, Self, TypeVar
from zlib import crc32

import asyncpg

from greenroom.schema.errors import GreenroomError, StoreError
from greenroom.stores.database import PATIENCE_SECONDS, Row, Transaction, Unavailable, marks, with_retries
from greenroom.stores.row_security import ROW_SECURITY, require_access
from greenroom.stores.tables import TABLES, require_known_format
from greenroom.stores.urls import without_password

T = TypeVar("T")
_DIALECT = {
    "now": "date_part('epoch', clock_timestamp())",
    "lock": "FOR UPDATE",
    "key": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "bytes": "BYTEA",
}
MAX_CONNECTIONS = 4
# A frozen client may wait for a lock and then hold it. Both together must be shorter than a lease.
LOCK_WAIT_SECONDS = 2.0
FROZEN_SECONDS = 5.0
# A mistyped host should not take as long to report as a restart may take to ride out.
_OPENING_SECONDS = 10.0
_STATEMENT_SECONDS = 60.0
_LOCK_FAMILY = crc32(b"greenroom") >> 1
# Sessions share a few advisory locks, because the server has room for only some thousands.
_SESSION_LOCKS = 64
_SETUP_LOCK = -1
_REQUIRE_DURABLE = """SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'"""
# The server's own timeout does not run for a client that froze between the messages of one statement.
_EVICT_FROZEN = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name = 'greenroom'
    AND wait_event_type = 'Client' AND xact_start IS NOT NULL AND state_change < now() - make_interval(secs => $1)"""
_FAILURES = OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError


@lru_cache(maxsize=256)
def _translate(statement: str) -> str:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement.format_map(_DIALECT))


class _Connection:
    def __init__(self, connection: Any) -> None:
        self.connection = connection

    async def rows(self, statement: str, *parameters: Any) -> Sequence[Row]:
        return [tuple(row) for row in await self.connection.fetch(_translate(statement), *parameters)]

    async def each(self, statement: str, parameters: Sequence[Row]) -> None:
        # The rows are pipelined, so any number of them takes one round trip.
        if parameters:
            await self.connection.executemany(_translate(statement), parameters)

    async def insert(self, table: str, rows: Sequence[Row], on_conflict: str = "DO NOTHING") -> None:
        if rows:
            await self.each(f"INSERT INTO {table} VALUES {marks(len(rows[0]))} ON CONFLICT {on_conflict}", rows)

    async def lock_sessions(self, sessions: Iterable[tuple[str, str | None]]) -> None:
        locks = {crc32(ascii(each).encode()) % _SESSION_LOCKS for each in sessions if each[1] is not None}
        await self.each(f"SELECT pg_advisory_xact_lock({_LOCK_FAMILY}, ?)", [(each,) for each in sorted(locks)])

    async def transact(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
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
    """A small pool of connections, which see only the schema `greenroom`."""

    def __init__(self, pool: Any, name: str, patience: float) -> None:
        self._pool, self._name, self._patience = pool, name, patience

    @classmethod
    async def open(cls, url: str, patience: float = PATIENCE_SECONDS) -> Self:
        name = without_password(url)
        pool = await asyncpg.create_pool(
            url,
            min_size=0,
            max_size=MAX_CONNECTIONS,
            init=lambda connection: connection.execute(_REQUIRE_DURABLE),
            reset=_leave_as_it_is,
            timeout=_OPENING_SECONDS,
            command_timeout=_STATEMENT_SECONDS,
            server_settings={
                "application_name": "greenroom",
                "search_path": "greenroom",
                "jit": "off",
                "lock_timeout": f"{min(LOCK_WAIT_SECONDS, max(patience, 0.01)) * 1000:.0f}",
                "idle_in_transaction_session_timeout": f"{FROZEN_SECONDS * 1000:.0f}",
            },
        )
        database = cls(pool, name, patience)
        try:
            set_up = partial(database._attempt, lambda connection: connection.transact(database._set_up))
            await with_retries(set_up, min(patience, _OPENING_SECONDS))
        except BaseException:
            await database.close()
            raise
        return database

    async def _set_up(self, transaction: Transaction) -> None:
        await transaction.rows(f"SELECT pg_advisory_xact_lock({_LOCK_FAMILY}, {_SETUP_LOCK})")
        found = await transaction.rows(
            """SELECT c.relname FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid
            WHERE n.nspname = 'greenroom'"""
        )
        tables = {name for (name,) in found if name}
        if "greenroom" in tables:
            require_known_format(await transaction.rows("SELECT format FROM greenroom.greenroom"), self._name)
        elif tables:
            raise StoreError(f"The schema greenroom in {self._name} is another program's. Choose another database.")
        else:
            # An administrator may have made the schema, for a role that is not allowed to.
            if not found:
                await transaction.rows("CREATE SCHEMA greenroom")
            for statement in (*TABLES, *ROW_SECURITY):
                await transaction.rows(statement)
        await require_access(transaction, self._name)

    async def read(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        return await with_retries(partial(self._attempt, work), self._patience)

    async def write(self, work: Callable[[Transaction], Awaitable[T]], *, alone: bool = False) -> T:
        return await with_retries(partial(self._attempt, lambda connection: connection.transact(work)), self._patience)

    async def _attempt(self, work: Callable[[_Connection], Awaitable[T]]) -> T:
        if self._pool.is_closing():
            raise StoreError(f"The store {self._name} has been closed.")
        try:
            try:
                connection = await self._pool.acquire()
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
                await self._pool.release(connection)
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
