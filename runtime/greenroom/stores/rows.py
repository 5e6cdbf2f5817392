"""Records as rows. Long strings are kept apart, by hash, so a run stores each only once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any
from zlib import crc32

import msgpack

from greenroom.core.codec import extension, pack, unpack
from greenroom.core.records import Record
from greenroom.core.store import UsageByAgent
from greenroom.schema.errors import StoreError
from greenroom.schema.usage import Usage
from greenroom.stores.database import Row, Transaction

LARGE_BYTES = 512
_REFERENCE = 2
_CHECKSUM_BYTES = 4
_HASHES_PER_QUERY = 500
_USAGE_SHAPE = [int] * len(Usage().counts())
RECORD_COLUMNS = "j.run, j.seq, j.scope, j.round, j.record"


class RowWriter:
    """Collects the rows of one transaction."""

    def __init__(self) -> None:
        self._journal: list[Row] = []
        self._large: dict[tuple[int, bytes], bytes] = {}

    def add(self, run: int, record: Record) -> None:
        body, refers = self.shrink(run, record.body)
        counters = record.attempt, record.losses, record.failures, record.generation
        fields = record.address, record.kind, record.phase, *counters, record.usage, record.at, refers, body
        self._journal.append((run, record.seq, record.scope, record.round, seal(pack(fields, limit=None))))

    def shrink(self, run: int, body: bytes) -> tuple[bytes, bool]:
        if len(body) < LARGE_BYTES:
            return body, False
        return pack(self._refer(run, unpack(body)), limit=None), True

    def _refer(self, run: int, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self._refer(run, value) for key, value in data.items()}
        if isinstance(data, list):
            return [self._refer(run, item) for item in data]
        if isinstance(data, str | bytes) and len(data) >= LARGE_BYTES:
            packed = pack(data, limit=None)
            key = _hash(packed)
            self._large[run, key] = packed
            return msgpack.ExtType(_REFERENCE, key)
        return data

    async def write(self, transaction: Transaction) -> None:
        await transaction.insert("journal", self._journal)
        await transaction.insert("large_values", [(*key, body) for key, body in self._large.items()])


async def read_records(transaction: Transaction, rows: Sequence[Row]) -> list[Record]:
    """Rebuild records from rows that start with RECORD_COLUMNS."""
    records, referring = [], []
    for run, seq, scope, round_number, packed, *_ in rows:
        try:
            address, kind, phase, attempt, losses, failures, generation, usage, at, refers, body = unpack(
                unseal(packed)
            )
            # Found later, damage would pass for a failure of the step that reads it.
            if not refers:
                unpack(body)
        except (ValueError, TypeError) as error:
            raise _damaged(error) from None
        counters = attempt, losses, failures, generation
        records.append(Record(scope, round_number, address, kind, phase, body, *counters, usage, seq, at))
        if refers:
            referring.append((run, records[-1]))
    bodies = await expand(transaction, [(run, record.body) for run, record in referring])
    for (_, record), body in zip(referring, bodies, strict=True):
        record.body = body
    return records


async def expand(transaction: Transaction, bodies: Sequence[tuple[int, bytes]]) -> list[bytes]:
    """Put the long strings back into bodies, each given with its run."""
    wanted: dict[bytes, set[int]] = defaultdict(set)
    for run, body in bodies:
        _unpack_with(body, lambda key, run=run: wanted[key].add(run))  # type: ignore[misc]
    found: dict[bytes, Any] = {}
    keys = [(min(runs), key) for key, runs in wanted.items()]
    for start in range(0, len(keys), _HASHES_PER_QUERY):
        batch = keys[start : start + _HASHES_PER_QUERY]
        pairs = ", ".join(["(CAST(? AS BIGINT), CAST(? AS {bytes}))"] * len(batch))
        statement = f"""WITH wanted (run, hash) AS (VALUES {pairs})
            SELECT v.hash, v.body FROM wanted w JOIN large_values v ON v.run = w.run AND v.hash = w.hash"""
        for key, body in await transaction.rows(statement, *(part for pair in batch for part in pair)):
            if not isinstance(body, bytes) or _hash(body) != key:
                raise _damaged(ValueError("wrong hash"))
            found[key] = unpack(body)
    return [pack(_unpack_with(body, found.__getitem__), limit=None) for _, body in bodies]


def seal(packed: bytes) -> bytes:
    """Add a checksum: a database does not notice damage inside a value."""
    return packed + crc32(packed).to_bytes(_CHECKSUM_BYTES)


def unseal(sealed: bytes) -> bytes:
    if not isinstance(sealed, bytes) or seal(packed := sealed[:-_CHECKSUM_BYTES]) != sealed:
        raise _damaged(ValueError("wrong checksum"))
    return packed


def read_usage(packed: bytes) -> UsageByAgent:
    usage = _read_map(packed)
    for counts in usage.values():
        if not isinstance(counts, list) or [*map(type, counts)] != _USAGE_SHAPE:
            raise _damaged(ValueError("not counts"))
    return usage


def read_mail(packed: bytes) -> dict[str, Any]:
    """A note or an answer."""
    if not isinstance((mail := _read_map(packed)).get("kind"), str):
        raise _damaged(ValueError("no kind"))
    return mail


def _read_map(packed: bytes) -> dict[str, Any]:
    try:
        data = unpack(packed)
    except (ValueError, TypeError) as error:
        raise _damaged(error) from None
    if not isinstance(data, dict):
        raise _damaged(ValueError("not a map"))
    return data


def _hash(packed: bytes) -> bytes:
    return blake2b(packed, digest_size=16).digest()


def _unpack_with(body: bytes, resolve: Callable[[bytes], Any]) -> Any:
    def hook(code: int, payload: bytes) -> Any:
        return resolve(payload) if code == _REFERENCE else extension(code, payload)

    try:
        return msgpack.unpackb(body, ext_hook=hook, strict_map_key=False, unicode_errors="surrogatepass")
    except (ValueError, TypeError, KeyError) as error:
        raise _damaged(error) from None


def _damaged(error: Exception) -> StoreError:
    return StoreError(f"A record in the store is damaged ({error!r}). Restore the store from a backup.")
