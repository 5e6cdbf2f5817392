"""The libraries that only retrieval needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.core.extras import install_advice
from greenroom.schema.errors import DefinitionError


@contextmanager
def retrieval_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise DefinitionError(f"{error.name} is missing. {install_advice('retrieval')}") from None
