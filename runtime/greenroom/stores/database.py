"""What the SQL store needs from a database.

A statement takes parameters as ? or as ?1, ?2, and may use these words, which each database spells in its own way:

    {now}          the database's Unix time
    {lock}         at the end of a SELECT, keeps other writers from its rows
    {lock_or_skip} the same, but leaves out rows that another writer has locked
    {among}        see `among`
    {each}(...)    a table of a JSON array's items, in the column `value`
    {lock_blob_uses}  as a statement, waits for the other writers of that table and keeps them from it
    {result}(...)  selected in a batch, hands those values to the caller
    {refuse}       selected in a batch, undoes the whole batch
    {bytes}        the type of a binary column
    {key}          the type of an integer key that the database assigns and never reuses
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

from greenroom.schema.errors import StoreError

T = TypeVar("T")
Row = Sequence[Any]
# Statements in order, each run once for each of its rows of parameters. Their text is fixed, so it is compiled once.
Batch = Sequence[tuple[str, Sequence[Row]]]


class Unavailable(StoreError):
    """A failure after which the same request may well succeed in a moment."""


class Reader(Protocol):
    """A connection that runs one statement at a time."""

    async def rows(self, statement: str, *parameters: Any) -> Sequence[Row]: ...


class Transaction(Reader, Protocol):
    """A connection inside a transaction. Only creating and upgrading a store need one."""

    async def each(self, statement: str, parameters: Sequence[Row]) -> None:
        """Run a statement once for each row of parameters."""


class Database(Protocol):
    """SQLite or PostgreSQL. A method tries once, and raises Unavailable or another StoreError."""

    async def set_up(self) -> bool:
        """Connect, and create the tables if there are none. False if they are of an older format."""

    async def inspect(self) -> bool | None:
        """What `set_up` would return, or None if it would create the store. Nothing is written."""

    async def upgrade(self) -> None:
        """Bring the store to the current format, unless another process does so first."""

    async def read(self, work: Callable[[Reader], Awaitable[T]]) -> T: ...

    async def write(self, batch: Batch, sessions: Sequence[tuple[str, str | None]] = ()) -> list[Row] | None:
        """Apply a batch atomically, and return its results, or None if it refused.

        No other batch that names one of these (tenant, session) pairs runs at the same time.
        """

    async def notify(self, text: str) -> None:
        """Pass this to every process that is listening just now, if the database can."""

    async def listen(self, heard: Callable[[str], None]) -> None:
        """Listen until cancelled, or until the connection is lost."""

    async def close(self) -> None: ...


def marks(count: int) -> str:
    return f"({', '.join('?' * count)})"


def among(query: str) -> str:
    """The rest of a condition that a column has one of a query's values, each of which is looked up in its index.

    Given a plain IN or a join, PostgreSQL may expect so many values that it reads the whole table instead.
    """
    return f"{{among}} ({query}))"


def among_keys(parameter: str = "?") -> str:
    """The same for the integers of a JSON array."""
    return among(f"SELECT CAST(value AS BIGINT) FROM {{each}}({parameter})")


# Given a plain `ORDER BY id LIMIT`, PostgreSQL may walk the primary key from its start, past every run that has ended.
# A query for work uses one of these two instead. This one sorts the few rows that it has found.
OLDEST_FIRST = "ORDER BY id + 0"


def oldest_with(column: str, value: str) -> str:
    """The last condition and the order of a query for the front of a long queue, whose index ends with (column, id)."""
    return f"{column} BETWEEN {value} AND {value} ORDER BY {column}, id"
