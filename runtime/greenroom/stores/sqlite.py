"""SQLite, with a thread for each connection."""

import asyncio
import os
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from greenroom.schema.errors import StoreError
from greenroom.stores.database import PATIENCE_SECONDS, Row, Transaction, Unavailable, marks, with_retries
from greenroom.stores.tables import TABLES, require_known_format

T = TypeVar("T")
_DIALECT = {
    "now": "((julianday('now') - 2440587.5) * 86400)",
    "lock": "",
    "key": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "bytes": "BLOB",
}
_ROWS_PER_INSERT = 1000
_QUICK_SECONDS = 0.001


@lru_cache(maxsize=256)
def _translate(statement: str) -> str:
    return statement.format_map(_DIALECT)


class _Connection:
    """Its statements block, so `run` does a whole piece of work on its thread.

    That is one trip to the thread rather than one a statement, and a busy event loop never holds the write lock.
    """

    def __init__(self, path: Path, patience: float) -> None:
        self._path = path
        self._sqlite = sqlite3.connect(path, timeout=min(1, patience), isolation_level=None, check_same_thread=False)
        self._thread: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "greenroom-sqlite")
        self._in_use = threading.Lock()
        self._last_took = 0.0

    async def run(self, work: Callable[["_Connection"], Awaitable[T]], *, may_block: bool = False) -> T:
        if self._thread is None:
            raise StoreError(f"The store {self._path} has been closed.")
        # On a fast disk, waking the thread and being woken by it take about as long as a small commit does.
        if may_block and self._last_took < _QUICK_SECONDS and not self._in_use.locked():
            return self._to_the_end(work)
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._to_the_end, work)

    def _to_the_end(self, work: Callable[["_Connection"], Awaitable[T]]) -> T:
        with self._in_use:
            began = time.perf_counter()
            try:
                work(self).__await__().send(None)
            except StopIteration as end:
                return cast(T, end.value)
            finally:
                self._last_took = time.perf_counter() - began
        raise RuntimeError("Work on the store may await nothing but its own statements.")

    async def rows(self, statement: str, *parameters: Any) -> Sequence[Row]:
        return self._sqlite.execute(_translate(statement), parameters).fetchall()

    async def each(self, statement: str, parameters: Sequence[Row]) -> None:
        if parameters:
            self._sqlite.executemany(_translate(statement), parameters)

    async def insert(self, table: str, rows: Sequence[Row], on_conflict: str = "DO NOTHING") -> None:
        # One statement for many rows: each statement costs a wait for the GIL.
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            batch = rows[start : start + _ROWS_PER_INSERT]
            values = ", ".join([marks(len(batch[0]))] * len(batch))
            statement = f"INSERT INTO {table} VALUES {values} ON CONFLICT {on_conflict}"
            self._sqlite.execute(statement, list(chain.from_iterable(batch)))

    async def lock_sessions(self, sessions: Iterable[tuple[str, str | None]]) -> None:
        """A SQLite writer has the whole database to itself."""

    async def transact(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        with self._sqlite:
            self._sqlite.execute("BEGIN IMMEDIATE")
            return await work(self)

    async def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            closing = thread.submit(self._sqlite.close)
            thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closing))


class Sqlite:
    """One connection writes and another reads, so that neither waits for the other."""

    def __init__(self, path: Path, patience: float) -> None:
        self._path, self._patience = path, patience
        self._connections: list[_Connection] = []

    @classmethod
    async def open(cls, path: Path, patience: float = PATIENCE_SECONDS) -> Self:
        database = cls(path, patience)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Runs hold conversations, so a new store is private to its user.
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            raise StoreError(f"Cannot create the store {path}: {error.strerror}. Choose another path.") from None
        try:
            await database._guarded(database._connect)
        except BaseException:
            await database.close()
            raise
        return database

    async def _connect(self) -> None:
        while len(self._connections) < 2:
            self._connections.append(_Connection(self._path, self._patience))
        await self._connections[0].run(self._set_up)

    async def _set_up(self, writer: _Connection) -> None:
        ready = await self._is_ready(writer)
        # Also for a store that exists: one restored from a dump has lost the setting.
        await writer.rows("PRAGMA journal_mode = WAL")
        await writer.rows("PRAGMA synchronous = FULL")
        if not ready:
            await writer.transact(self._create_tables)

    async def _is_ready(self, transaction: Transaction) -> bool:
        tables = [name for (name,) in await transaction.rows("SELECT name FROM sqlite_master")]
        if tables and "greenroom" not in tables:
            raise StoreError(f"{self._path} is another program's database. Choose a new path for the store.")
        if tables:
            require_known_format(await transaction.rows("SELECT format FROM greenroom"), str(self._path))
        return bool(tables)

    async def _create_tables(self, transaction: Transaction) -> None:
        for statement in () if await self._is_ready(transaction) else TABLES:
            await transaction.rows(statement)

    async def read(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        return await self._guarded(partial(self._connections[1].run, work))

    async def write(self, work: Callable[[Transaction], Awaitable[T]], *, alone: bool = False) -> T:
        run = self._connections[0].run
        return await self._guarded(lambda: run(lambda writer: writer.transact(work), may_block=alone))

    async def _guarded(self, work: Callable[[], Awaitable[T]]) -> T:
        async def attempt() -> T:
            try:
                return await work()
            except sqlite3.Error as error:
                raise self._explain(error) from None

        return await with_retries(attempt, self._patience)

    def _explain(self, error: sqlite3.Error) -> StoreError:
        store = f"The store {self._path}"
        match getattr(error, "sqlite_errorcode", 0) & 0xFF:
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
                return Unavailable(f"{store} is locked by another process. End its transaction, then resume.")
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                return StoreError(f"{store} cannot be written ({error}). Free some disk space, then resume.")
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
                return StoreError(f"{store} is corrupt or not a store ({error}). Check the path, or restore a backup.")
        return StoreError(f"{store} failed: {error}. Check the path and its permissions.")

    async def close(self) -> None:
        for each in reversed(self._connections):
            await each.close()
