"""The libraries that only retrieval needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.schema.errors import DefinitionError


@contextmanager
def retrieval_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise DefinitionError(f"{error.name} is missing. Install it: pip install 'greenroom[retrieval]'") from None
