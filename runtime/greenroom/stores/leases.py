"""The part of the SQL store that shares out rate limits and interrupt notices between processes."""

from collections.abc import Sequence

from greenroom.core.journal.inbox import InterruptRecord
from greenroom.stores.database import Batch, Reader, marks
from greenroom.stores.entities import LEASE_SECONDS, Lease, LimitUse, Notice
from greenroom.stores.queries import IS_UNFINISHED, SqlQueries, in_lineage
from greenroom.stores.rows import RECORD_COLUMNS, read_records

# A charge may come at the very end of its second, so that second counts for 61.
_LAST_MINUTE = "FROM rate_limits WHERE tenant = '' AND name = ?1 AND second > {now} - 61"
_OTHER_HOLDERS = "FROM permits WHERE tenant = '' AND name = ?1 AND owner <> ?2 AND expires_at > {now}"
_REQUESTS, _TOKENS, _HELD = (f"CAST(COALESCE(SUM({each}), 0) AS BIGINT)" for each in ("requests", "tokens", "held"))
_USE = f"""SELECT {{now}}, minute.*, others.* FROM
    (SELECT {_REQUESTS}, {_TOKENS}, COALESCE(MAX(blocked_until), 0) {_LAST_MINUTE}) minute
    LEFT JOIN (SELECT held, wanted {_OTHER_HOLDERS}) others ON 1 = 1"""
# A lease that was held up on its way would be charged to a second that expires too soon.
_REQUIRE_ROOM = f"""SELECT {{refuse}} WHERE (SELECT {_REQUESTS} {_LAST_MINUTE}) > ?3
    OR (SELECT {_TOKENS} {_LAST_MINUTE}) > ?4 OR (SELECT {_HELD} {_OTHER_HOLDERS}) > ?5
    OR {{now}} > CAST(?6 AS BIGINT) + 3"""
_CHARGE = """INSERT INTO rate_limits VALUES ('', ?, ?, ?, ?, ?) ON CONFLICT (tenant, name, second) DO UPDATE SET
    requests = rate_limits.requests + excluded.requests, tokens = rate_limits.tokens + excluded.tokens,
    blocked_until = CASE WHEN excluded.blocked_until > rate_limits.blocked_until
        THEN excluded.blocked_until ELSE rate_limits.blocked_until END"""
_REFUND = "UPDATE rate_limits SET tokens = tokens - ? WHERE tenant = '' AND name = ? AND second = ?"
_FORGET_CHARGES = "DELETE FROM rate_limits WHERE tenant = '' AND name = ? AND second < {now} - 61"
_FORGET_HOLDERS = "DELETE FROM permits WHERE tenant = '' AND name = ? AND (owner = ? OR expires_at < {now})"
_HOLD = f"INSERT INTO permits VALUES ('', ?, ?, ?, ?, {{now}} + {LEASE_SECONDS})"

_IS_UNCLAIMED = "notified >= 0 AND notified < {now}"
_TOP_ROOT = f"(SELECT t.root FROM runs t WHERE t.parent IS NULL AND t.{in_lineage('runs.id')})"
_DUE_NOTICES = f"""SELECT {RECORD_COLUMNS}, i.id, runs.tenant, runs.run_id
    FROM interrupts i CROSS JOIN runs CROSS JOIN journal j
    WHERE runs.id = i.run AND j.run = i.run AND j.seq = i.seq AND i.answer IS NULL AND {_IS_UNCLAIMED}
    AND {IS_UNFINISHED.format(runs="runs")}"""
_EXTEND = f"UPDATE interrupts SET notified = CAST({{now}} + {LEASE_SECONDS} AS BIGINT) WHERE run = ? AND id = ?"


class SqlLeases(SqlQueries):
    """The methods of a Store that lease something other than a run."""

    async def limit_use(self, name: str, holder: str) -> LimitUse:
        rows = await self._rows(_USE, name, holder)
        now, requests, tokens, blocked_until, *_ = rows[0]
        return LimitUse(now, requests, tokens, blocked_until, [(held, wanted) for *_, held, wanted in rows if wanted])

    async def lease(self, lease: Lease) -> bool:
        name, holder = lease.name, lease.holder
        charge = lease.requests, lease.tokens, lease.blocked_until
        batch: Batch = [
            (_REQUIRE_ROOM, [(name, holder, lease.most_requests, lease.most_tokens, lease.most_held, lease.second)]),
            (_CHARGE, [(name, lease.second, *charge)] if any(charge) else []),
            (_REFUND, [(tokens, name, second) for second, tokens in lease.refunds.items()]),
            (_FORGET_CHARGES, [(name,)] if any(charge) else []),
            (_FORGET_HOLDERS, [(name, holder)]),
            (_HOLD, [(name, holder, lease.held, lease.wanted)] if lease.wanted else []),
        ]
        # No tenant is called '', so this lock is the limit's and not a session's.
        return await self._write(batch, [("", name)]) is not None

    async def due_notices(self, roots: Sequence[str], limit: int) -> list[Notice]:
        async def work(reader: Reader) -> list[Notice]:
            rows = await reader.rows(f"{_DUE_NOTICES} AND {_TOP_ROOT} IN {marks(len(roots))} LIMIT ?", *roots, limit)
            records = await read_records(reader, rows)
            return [
                Notice(run, tenant, run_id, InterruptRecord(interrupt, record))
                for (run, *_, interrupt, tenant, run_id), record in zip(rows, records, strict=True)
            ]

        return await self._read(work)

    async def claim_notices(self, notices: Sequence[Notice]) -> list[Notice]:
        by_key = {(each.run, each.interrupt.id): each for each in notices}
        keys = sorted(by_key)
        batch: Batch = [
            (f"SELECT {{result}}(run, id) FROM interrupts WHERE run = ? AND id = ? AND {_IS_UNCLAIMED} {{lock}}", keys),
            (f"{_EXTEND} AND {_IS_UNCLAIMED}", keys),
        ]
        return [by_key[run, interrupt] for run, interrupt in await self._write(batch) or ()]

    async def keep_notices(self, notices: Sequence[Notice], *, delivered: bool) -> None:
        statement = "UPDATE interrupts SET notified = -1 WHERE run = ? AND id = ?" if delivered else _EXTEND
        await self._write(
            [(f"{statement} AND notified > 0", sorted((each.run, each.interrupt.id) for each in notices))]
        )
