"""Opening a store that must be there already."""

import os

from greenroom.runner.client.operations import Operations
from greenroom.schema.errors import StoreError


def existing_store(store: str | None) -> Operations:
    """Opening a store creates it, and a mistyped path should leave nothing behind."""
    operations = Operations(store)
    path = operations.location
    if "://" not in path and not (os.path.isfile(path) and os.path.getsize(path)):
        raise StoreError(f"There is no store at {path}. Name the one that holds the runs with --store.")
    return operations
