"""Every packed column ends with a checksum, because a database does not notice damage inside a value."""

from zlib import crc32

from greenroom.schema.errors import StoreError

_CHECKSUM_BYTES = 4


class Damaged(StoreError):
    """What was read is not what was written."""


def damaged(reason: str) -> Damaged:
    return Damaged(f"A value in the store is damaged ({reason}). Restore the store from a backup.")


def seal(packed: bytes) -> bytes:
    return packed + crc32(packed).to_bytes(_CHECKSUM_BYTES)


def unseal(column: object) -> bytes:
    # A SQLite column can hold any type, and four zero bytes are the checksum of nothing.
    packed = column[:-_CHECKSUM_BYTES] if isinstance(column, bytes) else b""
    if not packed or seal(packed) != column:
        raise damaged("wrong checksum")
    return packed
