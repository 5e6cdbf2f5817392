"""The part of the SQL store that keeps a tree of runs together.

A child has no owner and no keeper. Whoever owns the top of its tree works on it, and its own epoch fences its writes.
"""

from collections.abc import Sequence

from greenroom.core.journal.records import Ended
from greenroom.stores.database import Batch, among
from greenroom.stores.entities import NewRun, RunRow
from greenroom.stores.queries import RUN_COLUMNS, SqlQueries, in_lineage, run_row

_REQUIRE_PARENT = """SELECT {refuse}
    WHERE NOT EXISTS (SELECT 1 FROM runs WHERE tenant = ? AND run_id = ? AND epoch = ? {lock})"""
_ADOPT = """UPDATE runs SET parent = (SELECT p.id FROM runs p WHERE p.tenant = ?1 AND p.run_id = ?3),
    status = ?4, cursor = ?5, owner = NULL, keeper = NULL WHERE tenant = ?1 AND run_id = ?2 AND epoch = 0"""
_TAKE = """UPDATE runs SET epoch = epoch + 1, status = 'running', stuck = 0, wake_at = NULL
    WHERE id = ? AND epoch = ? AND cursor = ?"""
_REPORT_TAKEN = f"""SELECT {{result}}({RUN_COLUMNS}) FROM runs
    WHERE id = ?1 AND epoch = CAST(?2 AS BIGINT) + 1 AND cursor = ?3"""


def is_below(top: str) -> str:
    """The condition for the runs that are below any for which `top` holds."""
    return "id " + among(f"""WITH RECURSIVE down (run) AS (
        SELECT c.id FROM runs c WHERE c.parent {among(f"SELECT id FROM runs WHERE {top}")}
        UNION ALL SELECT c.id FROM down JOIN runs c ON c.parent = down.run) SELECT run FROM down""")


def adoption(runs: Sequence[NewRun]) -> Batch:
    """The statements that put new runs under their parents. A fork's copy of a child may have ended already."""
    parents, children = [], []
    for run in runs:
        if run.parent is not None:
            last = run.inherited[-1] if run.inherited else run.created
            standing = (last.read(Ended).status, last.seq) if last.phase == "ended" else ("running", 0)
            parents.append((run.tenant, run.parent, run.parent_epoch))
            children.append((run.tenant, run.run_id, run.parent, *standing))
    return [(_REQUIRE_PARENT, parents), (_ADOPT, children)]


class SqlChildren(SqlQueries):
    """The methods of a Store that find a run's relatives, and take up its children."""

    async def children(self, run: int, *, running: bool = False) -> list[RunRow]:
        only = "AND status || '' = 'running'" if running else ""
        rows = await self._rows(f"SELECT {RUN_COLUMNS} FROM runs WHERE parent = ? {only} ORDER BY id", run)
        return [run_row(row) for row in rows]

    async def descendants(self, run: int) -> list[RunRow]:
        statement = f"SELECT {RUN_COLUMNS} FROM runs WHERE {is_below('id = ?')} ORDER BY id"
        return [run_row(row) for row in await self._rows(statement, run)]

    async def lineage(self, run: int) -> list[RunRow]:
        statement = f"SELECT {RUN_COLUMNS} FROM runs WHERE {in_lineage('?')} ORDER BY id"
        return [run_row(row) for row in await self._rows(statement, run)]

    async def take_children(self, parent: RunRow, children: Sequence[RunRow]) -> list[RunRow] | None:
        seen = sorted((row.key, row.epoch, row.cursor) for row in children)
        owned = _REQUIRE_PARENT, [(parent.tenant, parent.run_id, parent.epoch)]
        taken = await self._write([owned, (_TAKE, seen), (_REPORT_TAKEN, seen)])
        return None if taken is None else [run_row(row) for row in taken]
