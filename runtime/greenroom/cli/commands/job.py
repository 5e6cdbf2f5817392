import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from rich.text import Text
from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.exits import ExitCode
from greenroom.cli.jobs.inputs import Inputs, Survey
from greenroom.cli.jobs.progress import showing, tally
from greenroom.cli.jobs.writers import Record, record_of, writing
from greenroom.cli.program import Program, command_line, where_flags
from greenroom.cli.screen import Screen
from greenroom.cli.wording import harmless, one_line
from greenroom.core.addresses import digest
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.jobs.destination import Destination
from greenroom.jobs.formats import WRITABLE, format_of
from greenroom.jobs.readers import Row, read_rows
from greenroom.runner.client.job import Job, JobProgress
from greenroom.runner.client.operations import check_names
from greenroom.schema.errors import Conflict, InvalidInput, JobHalted
from greenroom.schema.usage import Limits
from greenroom.stores import is_temporary_copy, locate

FAILURES_SHOWN = 5
_AGAIN = "Run the same command again to continue."


def _limit(noun: str) -> Any:
    return Option(min=0, metavar="N", help=f"At most this many {noun} for each row.", rich_help_panel="Limits")


async def job(
    target: options.Target,
    input: Annotated[Path, Argument(metavar="INPUT", help="The rows: .jsonl, .csv, .tsv or .parquet.")],
    out: Annotated[Path, Option(metavar="OUTPUT", help="One record for each row: .jsonl or .parquet.")],
    template: Annotated[str | None, Option(metavar="TEXT", help="Each row's input, such as 'Sum up {body}'.")] = None,
    concurrency: Annotated[int, Option(min=1, max=100_000, metavar="N", help="Rows at work at once.")] = 64,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Continue the rows that failed, too.")] = False,
    job_id: Annotated[str | None, Option(metavar="ID", help="By default made from the target and both paths.")] = None,
    max_model_calls: Annotated[int | None, _limit("model calls")] = None,
    max_tool_calls: Annotated[int | None, _limit("tool calls")] = None,
    max_tokens: Annotated[int | None, _limit("tokens")] = None,
    max_cost: Annotated[float | None, _limit("dollars")] = None,
    as_json: options.Json = False,
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> ExitCode:
    """Make one run for each row of a file. The same command again continues the job."""
    format = format_of(out, WRITABLE)
    if os.path.exists(out) and os.path.exists(input) and out.samefile(input):
        raise InvalidInput(f"{out} is the input. Choose another --out.")
    if is_temporary_copy(str(out.absolute())):
        raise InvalidInput(f"{out} is in a Ray job's working directory, which Ray deletes. Give an absolute --out.")
    job_id = _default_id(target, input, out) if job_id is None else job_id
    check_names(tenant=tenant, job_id=job_id)
    screen, program = Screen(as_json), Program(target, store, host, address, tenant)
    root, limits = (
        program.runner.root,
        Limits(model_calls=max_model_calls, tool_calls=max_tool_calls, tokens=max_tokens, cost=max_cost),
    )
    inputs = Inputs(root, template)
    feed = _Feed(input, inputs)
    if feed.survey.unused and not as_json:
        screen.note(f"{root.name} has no use for these fields: {', '.join(feed.survey.unused)}")
    try:
        with (
            Destination(out, f"{tenant}\n{job_id}\n").drafted() as file,
            writing(file, format, text_output=root.reply_codec.annotation is str) as write,
        ):
            async with program.opened(screen):
                work = program.runner.map(
                    feed.rows(),
                    job_id=job_id,
                    key=feed.key,
                    to_input=lambda number: inputs.of(feed.row(number)),
                    concurrency=concurrency,
                    limits=None if limits == Limits() else limits,
                    retry_failed=retry_failed,
                    tenant=tenant,
                )
                with showing(screen, work.progress, feed.survey.rows):
                    await _collect(screen, work, feed, write)
    except JobHalted as halt:
        screen.error(str(halt))
        screen.note(f"Finished rows are kept, and {out} is untouched. Mend the cause. {_AGAIN}")
        if as_json:
            screen.write_json(_summary(work, feed, "halted") | {"out": None, "error": str(halt)})
        return ExitCode.FAILED
    except asyncio.CancelledError:
        screen.notes.print(Text(f"\nInterrupted. Finished rows are kept. {_AGAIN}", "yellow"))
        raise
    code = ExitCode.PAUSED if work.progress.paused else ExitCode.FAILED if work.progress.failed else ExitCode.COMPLETED
    if as_json:
        screen.write_json(_summary(work, feed, code.name.lower()) | {"out": str(out), "error": None})
    else:
        screen.write(one_line(f"Job {job_id} wrote {out}: {tally(work.progress)}"))
        _advise(screen, work.progress, ["--job", job_id, *where_flags(tenant, store=_store_flag(program, store))])
    return code


class _Feed:
    """Hands the job row numbers, and holds each row only until its record is written."""

    def __init__(self, path: Path, inputs: Inputs) -> None:
        self._path, self._version = path, _version(path)
        self.survey = Survey.of(read_rows(path), inputs)
        self._open: dict[int, Row] = {}
        self._keys: dict[int, str] = {}

    async def rows(self) -> AsyncIterator[int]:
        for number, row in enumerate(read_rows(self._path), 1):
            self._open[number] = row
            yield number
        if _version(self._path) != self._version:
            raise Conflict(f"{self._path} changed while the job was reading it. {_AGAIN}")

    def key(self, number: int) -> str:
        self._keys[number] = self.survey.key(self._open[number], number)
        return self._keys[number]

    def row(self, number: int) -> Row:
        """Given once, so that a paused row does not keep its fields in memory."""
        row = self._open[number]
        self._open[number] = Row(row.place)
        return row

    def close(self, number: int) -> tuple[str, str]:
        """The row's key and place."""
        return self._keys.pop(number, self.survey.stand_in(number)), self._open.pop(number).place


async def _collect(screen: Screen, work: Job[Any], feed: _Feed, write: Callable[[Record], object]) -> None:
    try:
        async for item in work:
            record = record_of(*feed.close(item.number), item.result)
            write(record)
            if record["error"] and work.progress.failed <= FAILURES_SHOWN and not screen.as_json:
                screen.notes.print(Text(one_line(record["error"]["message"], 300), "red"))
    except Conflict as conflict:
        raise Conflict(f"{conflict} To run every row afresh, give a new --out and, if you set one, --job-id.") from None


def _summary(work: Job[Any], feed: _Feed, status: str) -> dict[str, Any]:
    counts = {name: count for name, count in asdict(work.progress).items() if name != "running"}
    return {"job_id": work.id, "status": status, "rows": feed.survey.rows, **counts}


def _advise(screen: Screen, progress: JobProgress, flags: list[str]) -> None:
    if progress.failed:
        screen.note("Each failed row's record has its error. Mend the rows, or add --retry-failed, and run again.")
    if progress.paused:
        screen.results.print("Answer the paused rows, then run the same command again:")
        for label, name, more in (("list", "inbox", []), ("approve", "answer", ["--approve"])):
            screen.results.print(Text(harmless(f"  {label}: {command_line(name, [], [*flags, *more])}"), "cyan"))


def _store_flag(program: Program, given: str | None) -> str | None:
    """`answer` loads no target, so it must be told of a store that only the target names."""
    return given or (None if program.runner.location == locate(None) else program.runner.location)


def _version(path: Path) -> tuple[int, int] | None:
    return ((found := path.stat()).st_size, found.st_mtime_ns) if os.path.isfile(path) else None


def _default_id(target: str, input: Path, out: Path) -> str:
    source, _, name = target.rpartition(":")
    paths = [os.path.realpath(source) if source.endswith(".py") else source, *map(os.path.realpath, (input, out))]
    label = re.sub(r"\W+", "-", Path(paths[1]).stem)[:24].strip("-") or "job"
    return f"{label}-{digest(name, *map(os.fsencode, paths), size=6).hex()}"
