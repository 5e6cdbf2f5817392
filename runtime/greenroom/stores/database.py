"""The little that differs between SQL databases."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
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
