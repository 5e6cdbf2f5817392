"""Where a job's rows come from: a file, a folder, a glob, a table or any iterable."""

import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import replace
from glob import glob
from pathlib import Path
from typing import Any, Protocol

from greenroom.jobs.formats import READABLE
from greenroom.jobs.inputs import Inputs, Survey, keyed
from greenroom.jobs.readers import Row, read_document, read_rows
from greenroom.jobs.tables import table_rows
from greenroom.schema.errors import Conflict, InvalidInput


class _Table(Protocol):
    """A table that need not be iterable, such as a LazyFrame or a Ray Dataset."""

    @property
    def schema(self) -> Any: ...


Rows = Iterable[Any] | AsyncIterable[Any] | os.PathLike[str] | _Table


class InputFiles:
    """The rows of a file, a folder or a glob. Making one reads them once, to count and check them."""

    def __init__(self, path: Path, inputs: Inputs) -> None:
        self._path, self._inputs = path, inputs
        self._files = _files_at(path)
        tables = [file for file in self._files if file.suffix.lower() in READABLE]
        self._are_documents = not tables and self._files != [path]
        if tables and (others := sorted(set(self._files) - set(tables))):
            raise InvalidInput(
                f"{path} has both files of rows and others, such as {others[0]}. "
                f"Choose with a glob, such as '{tables[0].parent / '*'}{tables[0].suffix}'."
            )
        self._versions = list(map(_version, self._files))
        self.survey = Survey.of(self._rows(), inputs)

    def __iter__(self) -> Iterator[Row]:
        for number, row in enumerate(self._rows(), 1):
            yield keyed(row, number, self.survey.has_ids)
        if list(map(_version, self._files)) != self._versions:
            raise Conflict(f"{self._path} changed while the job was reading it. Run the job again to continue.")

    def _rows(self) -> Iterator[Row]:
        for file in self._files:
            if self._are_documents:
                yield read_document(file, file.relative_to(_fixed_part(self._path)).as_posix())
                continue
            for row in read_rows(file, self._inputs.columns):
                yield row if file == self._path else replace(row, place=f"{row.place} of {file}")


def would_read(path: Path, file: Path) -> bool:
    """Whether a file is part of this input, or would be once it is written."""
    real = Path(os.path.realpath(file))
    if os.path.isfile(path):
        return os.path.exists(file) and path.samefile(file)
    base = _fixed_part(path)
    if not real.is_relative_to(os.path.realpath(base)):
        return False
    pattern, inside = path.relative_to(base), real.relative_to(os.path.realpath(base))
    if "**" in pattern.parts:
        return pattern.name == "**" or inside.match(pattern.name)
    return not pattern.parts or (len(inside.parts) == len(pattern.parts) and inside.match(str(pattern)))


def require_rows(rows: object) -> None:
    if isinstance(rows, str | bytes | Mapping):
        fix = " For a file, a folder or a glob, give a pathlib.Path." if isinstance(rows, str) else ""
        raise InvalidInput(f"rows is an iterable of rows, not one {type(rows).__name__}.{fix}")


def count_of(rows: object) -> int | None:
    """How many rows there are, if that is known before they are read."""
    return (
        rows.survey.rows
        if isinstance(rows, InputFiles)
        else len(rows)
        if isinstance(rows, list | tuple | range)
        else None
    )


async def rows_of(source: Any, inputs: Inputs) -> AsyncGenerator[Any, None]:
    """Files and tables give a `Row` each, with its key. Any other iterable gives its own items."""
    if (table := table_rows(source)) is not None:
        number = 0
        async with aclosing(table):
            async for row in table:
                yield keyed(row, number := number + 1, row.name_of("id") is not None)
    elif isinstance(source, AsyncIterable):
        async for item in source:
            yield item
    else:
        for item in InputFiles(Path(source), inputs) if isinstance(source, os.PathLike) else source:
            yield item


def _fixed_part(path: Path) -> Path:
    """The path up to its first wildcard."""
    return next(each for each in (path, *path.parents) if os.path.exists(each) or not set(str(each)) & set("*?["))


def _files_at(path: Path) -> list[Path]:
    base = _fixed_part(path)
    if base == path and not os.path.isdir(path):
        return [path]
    names = glob("**" if base == path else str(path.relative_to(base)), root_dir=base, recursive=True)
    # Spark and Ray Data leave this marker beside their output.
    if found := [base / name for name in sorted(names) if (base / name).is_file() and Path(name).name != "_SUCCESS"]:
        return found
    raise InvalidInput(f"There is no file in {path}. Check the path, which starts from {Path.cwd()}.")


def _version(path: Path) -> tuple[int, int] | None:
    return ((found := path.stat()).st_size, found.st_mtime_ns) if os.path.isfile(path) else None
