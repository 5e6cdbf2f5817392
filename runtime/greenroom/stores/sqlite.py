"""SQLite, through aiosqlite.

Each batch is one statement: an INSERT into a temporary view, whose triggers hold the batch's own statements.
So a write is one trip to aiosqlite's thread, and the write lock is never held while an event loop has its turn.
"""

import asyncio
import atexit
import os
import re
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from pathlib import Path
from threading import Thread, current_thread
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import aiosqlite

from greenroom.schema.errors import StoreError
from greenroom.stores.database import Batch, Reader, Row, Transaction, Unavailable
from greenroom.stores.tables import CREATE_STORE, is_current
from greenroom.stores.upgrade import upgrade

T = TypeVar("T")
_DIALECT = {
    "now": "((julianday('now') - 2440587.5) * 86400)",
    "lock": "",
    "lock_or_skip": "",
    "among": "IN (SELECT * FROM",
    "each": "json_each",
    "lock_blob_uses": "SELECT 1",
    "result": "result",
    "refuse": "RAISE(ABORT, 'refused')",
    "key": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "bytes": "BLOB",
    "position": "instr",
}
# On macOS only fullfsync makes the drive empty its cache.
_DURABLE = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON"
# A commit writes a page of each table and index that it touches, and most records are a few hundred bytes.
# Only a new store takes the size, and its log then holds 4 MB. That of a store with 4 KB pages holds 16 MB.
_SMALL_PAGES = "PRAGMA page_size = 1024; PRAGMA wal_autocheckpoint = 4000"
# SQLite takes 32,766 parameters in a statement, and a row here has fewer than 32.
_ROWS_PER_INSERT = 1024


@lru_cache(maxsize=256)
def _translate(statement: str) -> str:
    return statement.format_map(_DIALECT)


class _Connection:
    """An aiosqlite connection that takes the store's dialect."""

    def __init__(self, path: Path | str, patience: float) -> None:
        """A `path` that is text is a URI."""

        def connect() -> sqlite3.Connection:
            _THREADS[self] = current_thread()
            return sqlite3.connect(path, timeout=min(1, patience), isolation_level=None, uri=isinstance(path, str))

        def make() -> None:
            self.sqlite = aiosqlite.Connection(connect, iter_chunk_size=64)

        # aiosqlite's thread is a daemon only if a daemon makes it. Otherwise an unclosed store would block the exit.
        maker = Thread(target=make, daemon=True)
        maker.start()
        maker.join()

    async def rows(self, statement: str, *parameters: Any) -> Sequence[Row]:
        return list(await self.sqlite.execute_fetchall(_translate(statement), parameters))

    async def each(self, statement: str, parameters: Sequence[Row]) -> None:
        if parameters:
            await self.sqlite.executemany(_translate(statement), parameters)

    async def transact(self, work: Callable[[Transaction], Awaitable[None]]) -> None:
        """Only for opening a store, when nothing else uses this connection."""
        try:
            await self.rows("BEGIN IMMEDIATE")
            await work(self)
            await self.sqlite.commit()
        except BaseException:
            # A statement still runs if its caller is cancelled, and BEGIN is one too.
            await self.sqlite.rollback()
            raise


_THREADS: WeakKeyDictionary[_Connection, Thread] = WeakKeyDictionary()


@atexit.register
def _end_threads() -> None:
    """Statements call back into Python, so one that outlived the interpreter would crash the process."""
    for connection, thread in list(_THREADS.items()):
        if thread.is_alive():
            connection.sqlite.stop()
            thread.join()


class _View:
    """A temporary view that runs a batch's statements.

    A row inserted into it holds a ticket that names the caller, the number of a statement, and its parameters.
    """

    def __init__(self, name: str, statements: Sequence[str]) -> None:
        self.name = name
        bodies = [_trigger_body(statement) for statement in statements]
        width = max(int(number) for body in bodies for number in re.findall(r"new\.p(\d+)", body))
        self.columns = ["ticket", "statement", *(f"p{number + 1}" for number in range(width))]
        self.script = f"""
            CREATE TEMP VIEW {name} AS SELECT {", ".join(f"0 AS {column}" for column in self.columns)};
            CREATE TEMP TABLE {name}_rows ({", ".join(self.columns)});"""
        for number, body in enumerate(bodies, 1):
            self.script += f"""CREATE TEMP TRIGGER {name}_{number} INSTEAD OF INSERT ON {name}
                WHEN new.statement = {number} BEGIN {body}; END;"""

    def values(self, ticket: int, batch: Batch) -> list[Any]:
        values: list[Any] = []
        for number, (_, rows) in enumerate(batch, 1):
            if rows:
                start, padding = (ticket, number), (0,) * (len(self.columns) - 2 - len(rows[0]))
                for row in rows:
                    values += (*start, *row, *padding)
        # Each number of rows is a statement to compile, so rows that do nothing round the larger numbers up.
        if (total := len(values) // len(self.columns)) > 8:
            values += [0] * (-total % (1 << total.bit_length() - 3) * len(self.columns))
        return values


def _trigger_body(statement: str) -> str:
    numbers = count(1)
    body = re.sub(r"\?(\d*)", lambda mark: f"new.p{mark[1] or next(numbers)}", _translate(statement))
    return body.replace("result(", "result(new.ticket, ")


@lru_cache(maxsize=256)
def _insert(table: str, width: int, values: int) -> str:
    return f"INSERT INTO {table} VALUES " + ",".join([f"({','.join('?' * width)})"] * (values // width))


class Sqlite:
    """A Database in a file. One connection writes and another reads, so that neither waits for the other."""

    def __init__(self, path: Path, patience: float) -> None:
        self._path, self._patience = path, patience
        self._connections: list[_Connection] = []
        self._views: dict[tuple[str, ...], _View] = {}
        self._numbers = count(1)
        self._results: dict[int, list[Row]] = {}
        self._staging = asyncio.Lock()
        self._closed = False

    async def set_up(self) -> bool:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # Runs hold conversations, so a new store is private to its user.
            with suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            raise StoreError(f"Cannot create the store {self._path}: {error.strerror}. Choose another path.") from None
        return await self._explained(self._set_up())

    async def _set_up(self) -> bool:
        while len(self._connections) < 2:
            connection = _Connection(self._path, self._patience)
            await connection.sqlite
            self._connections.append(connection)
        writer = self._writer
        exists = await self._exists(writer)
        # The reader too: the last connection to close makes a checkpoint.
        for connection in self._connections:
            await connection.sqlite.executescript(_DURABLE)
        await writer.sqlite.executescript(_SMALL_PAGES)
        # Also for a store that exists: one restored from a dump has lost the setting.
        await writer.rows("PRAGMA journal_mode = WAL")
        if not exists:
            await writer.transact(self._create_tables)
        if current := await self._is_current(writer):
            await writer.rows("PRAGMA temp_store = MEMORY")
            await writer.sqlite.create_function("result", -1, self._add_result)
        return current

    async def inspect(self) -> bool | None:
        found = next(each for each in (self._path, *self._path.parents) if os.path.exists(each))
        folder = found.parent if found == self._path else found
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK) and os.access(found, os.W_OK)):
            raise StoreError(f"The store {self._path} cannot be written. Check the permissions, or choose another.")
        return await self._explained(self._inspect()) if found == self._path else None

    async def _inspect(self) -> bool | None:
        # Even a read-only connection would leave a log beside a store that has none.
        path = self._path.resolve()
        mode = "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1"
        reader = _Connection(f"{path.as_uri()}?{mode}", self._patience)
        await reader.sqlite
        self._connections.append(reader)
        return await self._is_current(reader) if await self._exists(reader) else None

    async def _exists(self, reader: Reader) -> bool:
        tables = [name for (name,) in await reader.rows("SELECT name FROM sqlite_master")]
        if tables and "greenroom" not in tables:
            raise StoreError(f"{self._path} is another program's database. Choose a new path for the store.")
        if tables:
            await self._is_current(reader)
        return bool(tables)

    async def _is_current(self, reader: Reader) -> bool:
        return is_current(await reader.rows("SELECT format FROM greenroom"), str(self._path))

    async def _create_tables(self, transaction: Transaction) -> None:
        for statement in () if await self._exists(transaction) else CREATE_STORE:
            await transaction.rows(statement)

    async def upgrade(self) -> None:
        await self._explained(self._writer.transact(lambda transaction: upgrade(transaction, str(self._path))))

    async def read(self, work: Callable[[Reader], Awaitable[T]]) -> T:
        return await self._explained(work(self._connections[1]))

    async def write(self, batch: Batch, sessions: Sequence[tuple[str, str | None]] = ()) -> list[Row] | None:
        """A SQLite writer has the whole database to itself, so the sessions need no locks."""
        return await self._explained(self._write(batch))

    async def _write(self, batch: Batch) -> list[Row] | None:
        sqlite, statements = self._writer.sqlite, tuple(statement for statement, _ in batch)
        if (view := self._views.get(statements)) is None:
            view = _View(f"batch_{next(self._numbers)}", statements)
            await sqlite.executescript(view.script)
            self._views[statements] = view
        ticket = next(self._numbers)
        values, width = view.values(ticket, batch), len(view.columns)
        results = self._results[ticket] = []
        try:
            if len(values) > _ROWS_PER_INSERT * width:
                await self._write_in_stages(view, values)
            elif values:
                await sqlite.execute_fetchall(_insert(view.name, width, len(values)), values)
        except sqlite3.IntegrityError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_CONSTRAINT_TRIGGER:
                raise
            return None
        finally:
            del self._results[ticket]
        return results

    async def _write_in_stages(self, view: _View, values: Sequence[Any]) -> None:
        """Gather a large batch in a temporary table, which locks nothing, and apply it from there."""
        sqlite, staged, width = self._writer.sqlite, f"{view.name}_rows", len(view.columns)
        async with self._staging:
            # A caller that failed or was cancelled may have left rows.
            await sqlite.execute_fetchall(f"DELETE FROM {staged}")
            for start in range(0, len(values), _ROWS_PER_INSERT * width):
                part = values[start : start + _ROWS_PER_INSERT * width]
                await sqlite.execute_fetchall(_insert(staged, width, len(part)), part)
            await sqlite.execute_fetchall(f"INSERT INTO {view.name} SELECT * FROM {staged} ORDER BY rowid")
            await sqlite.execute_fetchall(f"DELETE FROM {staged}")

    async def notify(self, text: str) -> None:
        """SQLite has no notifications. Other processes find out when they next look."""

    async def listen(self, heard: Callable[[str], None]) -> None:
        await asyncio.Event().wait()

    def _add_result(self, ticket: int, *row: Any) -> None:
        # A cancelled caller's statement runs all the same, with nobody to take its results.
        self._results.get(ticket, []).append(row)

    @property
    def _writer(self) -> _Connection:
        return self._connections[0]

    async def _explained(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except sqlite3.Error as error:
            raise self._explain(error) from None
        except ValueError:
            # This is how aiosqlite says that a connection is closed.
            if self._closed:
                raise self._explain(None) from None
            raise

    def _explain(self, error: sqlite3.Error | None) -> StoreError:
        store = f"The store {self._path}"
        if self._closed:
            return StoreError(f"{store} has been closed.")
        match getattr(error, "sqlite_errorcode", 0) & 0xFF:
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
                return Unavailable(f"{store} is locked by another process. End its transaction, then resume.")
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                return StoreError(f"{store} cannot be written ({error}). Free some disk space, then resume.")
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
                return StoreError(f"{store} is corrupt or not a store ({error}). Check the path, or restore a backup.")
        return StoreError(f"{store} failed: {error}. Check the path and its permissions.")

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await asyncio.shield(self._close())

    async def _close(self) -> None:
        for connection in reversed(self._connections):
            await connection.sqlite.close()
