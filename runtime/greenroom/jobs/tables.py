"""The rows of a table in memory: pandas, Polars, Arrow or Ray Data. Iterating one would give its columns."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator
from itertools import islice
from typing import Any

from greenroom.jobs.readers import Row
from greenroom.schema.errors import InvalidInput

_BATCH_ROWS = 16


def table_rows(table: Any) -> AsyncGenerator[Row, None] | None:
    """None for what is not a table. Kinds are told by name, so that no library is imported to ask."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(table).__mro__}
    if ("pandas", "DataFrame") in kinds:
        return _numbered(_pandas(table))
    if ("polars", "DataFrame") in kinds:
        return _numbered(table.iter_rows(named=True))
    if ("polars", "LazyFrame") in kinds:
        return _numbered(row for batch in table.collect_batches() for row in batch.iter_rows(named=True))
    if kinds & {("pyarrow", "Table"), ("pyarrow", "Dataset")}:
        return _numbered(_arrow(table.to_batches()))
    if ("pyarrow", "RecordBatch") in kinds:
        return _numbered(_arrow([table]))
    if ("pyarrow", "RecordBatchReader") in kinds:
        return _numbered(_arrow(table))
    if ("ray", "Dataset") in kinds:
        # A row may be known by its number, and Ray would give its blocks in the order in which they finish.
        table.context.execution_options.preserve_order = True
        return _numbered(_arrow(table.iter_batches(batch_format="pyarrow", batch_size=_BATCH_ROWS)))
    return None


async def _numbered(rows: Iterator[dict[str, Any]]) -> AsyncGenerator[Row, None]:
    number = 0
    # A lazy table computes as it is read, which must not hold up the runs.
    while batch := await asyncio.to_thread(list, islice(rows, _BATCH_ROWS)):
        for fields in batch:
            yield Row(f"Row {(number := number + 1)}", fields)


def _arrow(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        _require_distinct(batch.schema.names)
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield from batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="strict")


def _pandas(frame: Any) -> Iterator[dict[str, Any]]:
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    _require_distinct(names := [str(name) for name in frame.columns])
    for start in range(0, len(frame), _BATCH_ROWS):
        part = frame.iloc[start : start + _BATCH_ROWS]
        for values in part.astype(object).where(part.notna(), None).itertuples(index=False, name=None):
            yield dict(zip(names, map(_plain, values), strict=True))


def _plain(value: Any) -> Any:
    """Python's own type for one of pandas or NumPy."""
    for method in "to_pydatetime", "to_pytimedelta", "tolist":
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def _require_distinct(names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidInput(f"The table has two columns named {repeated[0]!r}. Rename one.")
