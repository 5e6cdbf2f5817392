"""Where runs are kept."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from greenroom.core.extras import install_advice
from greenroom.schema.errors import StoreError
from greenroom.stores.database import PATIENCE_SECONDS
from greenroom.stores.protocol import Store
from greenroom.stores.sql import SqlStore
from greenroom.stores.sqlite import Sqlite
from greenroom.stores.urls import is_url, without_password

DEFAULT_STORE = ".greenroom/runs.db"


def locate(store: str | PathLike[str] | None) -> str:
    """A store's URL, or its absolute path: actors need not share the caller's working directory."""
    name = str(store or DEFAULT_STORE)
    if name == ":memory:" or name.startswith(("postgres:/", "postgresql:/")) != is_url(name):
        raise StoreError("A store is a file path, or a string that starts with postgresql://.")
    if is_url(name):
        without_password(name)
        return name
    return str(Path(name).expanduser().absolute())


def is_temporary_copy(path: str) -> bool:
    """Whether a path is in the copy of its working directory that a Ray job runs in."""
    return "/runtime_resources/working_dir_files/" in path


async def open_store(location: str, patience: float = PATIENCE_SECONDS) -> Store:
    if not is_url(location):
        if is_temporary_copy(location):
            raise StoreError(
                f"The store {location} is in a Ray job's copy of its working directory, which Ray deletes. "
                "Give an absolute path outside it, or a PostgreSQL URL."
            )
        return SqlStore(await Sqlite.open(Path(location), patience))
    if find_spec("asyncpg") is None:
        raise StoreError(f"A PostgreSQL store needs asyncpg. {install_advice('postgres')}")
    from greenroom.stores.postgres import Postgres

    return SqlStore(await Postgres.open(location, patience))
