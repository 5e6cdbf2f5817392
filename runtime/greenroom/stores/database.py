"""The little that differs between SQL databases, and waiting out one that is busy."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from greenroom.schema.errors import StoreError

T = TypeVar("T")
PATIENCE_SECONDS = 30.0


class Unavailable(StoreError):
    """The same request may well succeed in a moment."""


async def with_retries(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    clock = asyncio.get_running_loop().time
    give_up_at, delay = clock() + seconds, 0.01
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            if clock() >= give_up_at:
                raise StoreError(str(error)) from None
        await asyncio.sleep(delay)
        delay = min(delay * 2, 0.5)


Row = Sequence[Any]


class Transaction(Protocol):
    """Statements use ? for parameters, {now} for the database's Unix time, and {lock} to lock the rows read."""

    async def rows(self, statement: str, *parameters: Any) -> Sequence[Row]: ...

    async def each(self, statement: str, parameters: Sequence[Row]) -> None:
        """Run a statement once for each row of parameters."""

    async def insert(self, table: str, rows: Sequence[Row], on_conflict: str = "DO NOTHING") -> None: ...

    async def lock_sessions(self, sessions: Iterable[tuple[str, str | None]]) -> None:
        """Keep others from starting or pruning turns of these (tenant, session) pairs. Call it before locking rows."""


class Database(Protocol):
    """Both methods retry while the database is busy or restarting, then raise StoreError."""

    async def read(self, work: Callable[[Transaction], Awaitable[T]]) -> T: ...

    async def write(self, work: Callable[[Transaction], Awaitable[T]], *, alone: bool = False) -> T:
        """`alone` says that the caller's loop has little else to do meanwhile."""

    async def close(self) -> None: ...


def marks(count: int) -> str:
    return f"({', '.join('?' * count)})"
