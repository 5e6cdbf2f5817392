"""The libraries that only retrieval needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.schema.errors import DefinitionError


@contextmanager
def retrieval_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise DefinitionError(f"{error.name} is not installed. Install greenroom[retrieval].") from None
