"""Where runs are kept."""

import asyncio
import logging
from contextlib import suppress
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from greenroom.core.extras import install_advice
from greenroom.schema.errors import StoreError
from greenroom.stores.database import Database, Unavailable
from greenroom.stores.protocol import Store
from greenroom.stores.queries import with_retries
from greenroom.stores.sql import SqlStore
from greenroom.stores.sqlite import Sqlite
from greenroom.stores.urls import is_url, without_password

DEFAULT_STORE = ".greenroom/runs.db"
PATIENCE_SECONDS = 30.0
# A mistyped host should not take as long to report as a restart may take to ride out.
_CONNECTING_SECONDS = 10.0

logger = logging.getLogger("greenroom")


def locate(store: str | PathLike[str] | None) -> str:
    """A store's URL, or its absolute path: actors need not share the caller's working directory."""
    name = str(store or DEFAULT_STORE)
    without_password(name)
    return name if is_url(name) else str(Path(name).expanduser().absolute())


def is_temporary_copy(path: str) -> bool:
    """Whether a path is in the copy of its working directory that a Ray job runs in."""
    return "/runtime_resources/working_dir_files/" in path


async def open_store(location: str, patience: float = PATIENCE_SECONDS) -> Store:
    database = _database(location, patience)
    seconds = min(patience, _CONNECTING_SECONDS) if is_url(location) else patience
    try:
        if not await with_retries(database.set_up, seconds):
            logger.warning("Upgrading the store %s, or waiting for another process to.", without_password(location))
            await _upgrade(database, seconds)
    except BaseException:
        await database.close()
        raise
    return SqlStore(database, patience)


async def inspect_store(location: str) -> bool | None:
    """Whether a store's format is current, or None if it does not exist yet. It is neither created nor upgraded."""
    database = _database(location, _CONNECTING_SECONDS)
    try:
        return await database.inspect()
    finally:
        await database.close()


async def _upgrade(database: Database, seconds: float) -> None:
    """A lock is waited for without limit, since it may be another process's upgrade. A lost server is not."""
    while True:
        with suppress(Unavailable):
            await database.upgrade()
        if await with_retries(database.set_up, seconds):
            return
        await asyncio.sleep(0.1)


def _database(location: str, patience: float) -> Database:
    if not is_url(location):
        if is_temporary_copy(location):
            raise StoreError(
                f"The store {location} is in a Ray job's copy of its working directory, which Ray deletes. "
                "Give an absolute path outside it, or a PostgreSQL URL."
            )
        return Sqlite(Path(location), patience)
    if find_spec("asyncpg") is None:
        raise StoreError(f"A PostgreSQL store needs asyncpg. {install_advice('postgres')}")
    from greenroom.stores.postgres import Postgres

    return Postgres(location, patience, _CONNECTING_SECONDS)
