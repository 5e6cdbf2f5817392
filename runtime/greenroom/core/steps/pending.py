"""What `ctx.ask` and `ctx.step` return: work that makes a forgotten `await` an error, where Python only warns."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn, TypeVar

from greenroom.schema.errors import DefinitionError

T = TypeVar("T")


class Pending(Coroutine[Any, Any, T]):
    """It is in `unawaited` until it is begun or closed."""

    def __init__(self, method: str, work: Callable[[], Coroutine[Any, Any, T]], unawaited: "list[Pending[Any]]"):
        self._method, self._work, self._unawaited = method, work, unawaited
        self._coroutine: Coroutine[Any, Any, T] | None = None
        unawaited.append(self)

    def _begun(self) -> Coroutine[Any, Any, T]:
        if self._coroutine is None:
            self._unawaited.remove(self)
            self._coroutine = self._work()
        return self._coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._begun().__await__()

    def send(self, value: Any) -> Any:
        return self._begun().send(value)

    def throw(self, *error: Any) -> Any:
        return self._begun().throw(*error)

    def close(self) -> None:
        self._begun().close()

    def __bool__(self) -> NoReturn:
        """As an ordinary coroutine, an unasked question would pass for a yes."""
        raise self.forgotten()

    def forgotten(self) -> DefinitionError:
        return DefinitionError(
            f"ctx.{self._method}(...) was not awaited, so it did nothing. "
            f"Put `await` before it or, in a function that is not async, use ctx.{self._method}_sync."
        )
