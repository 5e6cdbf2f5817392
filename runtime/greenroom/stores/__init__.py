"""Where runs are kept."""

from os import PathLike
from pathlib import Path

from greenroom.core.store import Store
from greenroom.schema.errors import StoreError
from greenroom.stores.patience import PATIENCE_SECONDS
from greenroom.stores.sql import SqlStore
from greenroom.stores.sqlite import Sqlite

DEFAULT_STORE = ".greenroom/runs.db"


def locate(store: str | PathLike[str] | None) -> str:
    """A store's URL, or its absolute path: actors need not share the caller's working directory."""
    name = str(store or DEFAULT_STORE)
    if "://" in name or name == ":memory:":
        raise StoreError(f"A store is a file path, not {name.partition('//')[0]}.")
    return str(Path(name).expanduser().absolute())


async def open_store(location: str, patience: float = PATIENCE_SECONDS) -> Store:
    return SqlStore(await Sqlite.open(Path(location), patience))
