"""Records as rows, with checksums. Long strings are kept apart, by hash, so a run stores each only once."""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from operator import attrgetter
from typing import Any, TypeVar
from zlib import crc32

import msgpack

from greenroom.core.codec import pack, unpack
from greenroom.core.journal.records import Record, Spending
from greenroom.schema.errors import StoreError
from greenroom.stores.database import Reader, Row, marks

S = TypeVar("S")
T = TypeVar("T")
_CHECKSUM_BYTES = 4


class Damaged(StoreError):
    """The error for a value that is not read as it was written."""


def damaged(reason: str) -> Damaged:
    return Damaged(f"A value in the store is damaged ({reason}). Restore the store from a backup.")


def add_checksum(packed: bytes) -> bytes:
    return packed + crc32(packed).to_bytes(_CHECKSUM_BYTES)


def check_checksum(column: object) -> bytes:
    # A SQLite column can hold any type, and four zero bytes are the checksum of nothing.
    packed = column[:-_CHECKSUM_BYTES] if isinstance(column, bytes) else b""
    if not packed or add_checksum(packed) != column:
        raise damaged("wrong checksum")
    return packed


NO_USAGE = add_checksum(pack({}))
LARGE_BYTES = 512
_REFERENCE = 2
_UNCHANGEABLE = tuple, set, frozenset
_HASHES_PER_QUERY = 500
RECORD_COLUMNS = "j.run, j.seq, j.scope, j.round, j.record"
# Whether the long string `v` belongs to the run `runs` or to its session.
IS_OWN_VALUE = """v.run IN (SELECT runs.id
    UNION SELECT s.id FROM runs s WHERE s.tenant = runs.tenant AND s.session = runs.session)"""


class RowWriter:
    """A collector of the rows that one write adds to `journal`, `large_values` and `blobs`."""

    def __init__(self) -> None:
        self.journal: list[Row] = []
        self._blobs: dict[tuple[bytes, int], bytes] = {}
        self._large: dict[tuple[int, bytes], bytes] = {}
        self._references = 0

    def add(self, run: int, record: Record) -> None:
        body, refers = self.shrink(run, record.packed)
        if record.blobs:
            self._blobs |= {(key, run): blob for key, blob in record.blobs.items()}
        counters = record.attempt, record.losses, record.failures, record.generation
        usage = record.usage and [record.usage.agent, *record.usage.counts]
        fields = [record.address, record.kind, record.phase, *counters, usage, record.at, refers, body]
        self.journal.append((run, record.seq, record.scope, record.round, add_checksum(pack(fields, limit=None))))

    def shrink(self, run: int, body: bytes) -> tuple[bytes, bool]:
        """The body to store, and whether it refers to long strings."""
        if len(body) < LARGE_BYTES:
            return body, False
        before, data = self._references, self._refer(run, unpack(body))
        return (body, False) if self._references == before else (pack(data, limit=None), True)

    def _refer(self, run: int, data: Any) -> Any:
        if (kind := type(data)) is str or kind is bytes:
            if len(data) < LARGE_BYTES:
                return data
            packed = pack(data, limit=None)
            key = blake2b(packed, digest_size=16).digest()
            self._large[run, key] = packed
            self._references += 1
            return msgpack.ExtType(_REFERENCE, key)
        if kind is list or isinstance(data, dict):
            for place, item in enumerate(data) if kind is list else data.items():
                # Most items are numbers and short strings, which are not worth a call.
                if (item_kind := type(item)) is not int and (item_kind is not str or len(item) >= LARGE_BYTES):
                    data[place] = self._refer(run, item)
        elif kind in _UNCHANGEABLE:
            return kind([self._refer(run, item) for item in data])
        return data

    def blobs(self) -> list[Row]:
        """In the order of their hashes, so that two writers cannot deadlock."""
        return [(key, add_checksum(body), run) for (key, run), body in sorted(self._blobs.items())]

    def large_values(self) -> list[Row]:
        return [(*key, add_checksum(body)) for key, body in self._large.items()]


async def read_records(reader: Reader, rows: Sequence[Row]) -> list[Record]:
    """Rebuild records from rows that start with RECORD_COLUMNS."""
    records, referring = [], []
    for run, seq, scope, round_number, checked, *_ in rows:
        address, kind, phase, attempt, losses, failures, generation, usage, at, refers, body = read_checked(checked)
        usage = usage and Spending(usage[0], usage[1:])
        counters = attempt, losses, failures, generation
        round_number = max(round_number, -1 - round_number)
        records.append(Record(scope, round_number, address, kind, phase, body, *counters, usage, seq, at))
        if refers:
            referring.append((run, records[-1]))
    bodies = await expand(reader, [(run, record.packed) for run, record in referring])
    for (_, record), body in zip(referring, bodies, strict=True):
        record.payload = body
    for record in records:
        # Found later, a body of the wrong shape would pass for a failure of the step that reads it.
        well_formed(attrgetter("body"), record)
    return records


def usage_in(column: object) -> Sequence[int]:
    """The counts that a stored record adds to its run's usage, if any."""
    *_, usage, _at, _refers, _body = read_checked(column)
    return usage[1:] if usage else ()


async def expand(reader: Reader, bodies: Sequence[tuple[int, bytes]]) -> list[bytes]:
    """Put the long strings back into bodies, each given with its run."""
    holders: dict[bytes, int] = {}
    for run, body in bodies:
        references: list[bytes] = []
        _unpack(body, references.append)
        holders |= dict.fromkeys(references, run)
    found: dict[bytes, Any] = {}
    keys = [(run, key) for key, run in holders.items()]
    for start in range(0, len(keys), _HASHES_PER_QUERY):
        batch = keys[start : start + _HASHES_PER_QUERY]
        pairs = ", ".join(["(CAST(? AS BIGINT), CAST(? AS {bytes}))"] * len(batch))
        statement = f"""WITH wanted (run, hash) AS (VALUES {pairs})
            SELECT v.hash, v.body FROM wanted w JOIN large_values v ON v.run = w.run AND v.hash = w.hash"""
        for key, body in await reader.rows(statement, *(part for pair in batch for part in pair)):
            found[key] = read_checked(body)
    return [pack(_unpack(body, found.__getitem__), limit=None) for _, body in bodies]


async def read_blobs(reader: Reader, tenant: str, run: int, hashes: Sequence[bytes]) -> dict[bytes, bytes]:
    found: dict[bytes, bytes] = {}
    for start in range(0, len(hashes), _HASHES_PER_QUERY):
        batch = hashes[start : start + _HASHES_PER_QUERY]
        statement = f"SELECT hash, body FROM blobs WHERE tenant = ? AND hash IN {marks(len(batch))}"
        found |= {key: check_checksum(body) for key, body in await reader.rows(statement, tenant, *batch)}
    own = (
        f"SELECT v.body FROM runs CROSS JOIN large_values v WHERE runs.id = ? AND v.hash = ? AND {IS_OWN_VALUE} LIMIT 1"
    )
    for key in set(hashes) - found.keys():
        if not (rows := await reader.rows(own, run, key)):
            raise damaged("a part of a model request is missing")
        found[key] = check_checksum(rows[0][0])
    return found


def well_formed(decode: Callable[[S], T], stored: S) -> T:
    try:
        return decode(stored)
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(f"it is not what its place holds: {type(error).__name__}") from None


def read_checked(column: object) -> Any:
    return _unpack(check_checksum(column))


def _unpack(packed: bytes, resolve: Callable[[bytes], Any] | None = None) -> Any:
    try:
        return unpack(packed, {_REFERENCE: resolve} if resolve else None)
    except KeyError:
        raise damaged("a long string is missing") from None
    except (ValueError, TypeError) as error:
        raise damaged(str(error)) from None
