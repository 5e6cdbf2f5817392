import asyncio
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from rich.text import Text
from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.exits import ExitCode
from greenroom.cli.jobs.output import check_output, exit_code, record_of, writing
from greenroom.cli.jobs.progress import showing, standing, tally
from greenroom.cli.jobs.report import show_report
from greenroom.cli.parsing import limits_from, time_from
from greenroom.cli.program import Program, command_line, where_flags
from greenroom.cli.screen import Screen
from greenroom.cli.targets import load_function
from greenroom.cli.wording import harmless, one_line
from greenroom.core.addresses import digest
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.options import check_names
from greenroom.jobs.inputs import Inputs
from greenroom.jobs.readers import Row
from greenroom.jobs.sources import InputFiles, would_read
from greenroom.jobs.writers import Layout, Record
from greenroom.runner.client.job import Job, JobProgress
from greenroom.runner.client.job_results import JobSummary
from greenroom.runner.client.job_submission import MapOptions
from greenroom.schema.errors import Conflict, InvalidInput, JobHalted
from greenroom.stores import locate

FAILURES_SHOWN = 5
_AGAIN = "Run the same command again to continue."


def _limit(noun: str) -> Any:
    return Option(min=0, metavar="N", help=f"At most this many {noun} for each row.", rich_help_panel="Limits")


def _budget(noun: str) -> Any:
    return Option(min=0, metavar="N", help=f"At most this many {noun} for the whole job.", rich_help_panel="Limits")


async def job(
    target: options.Target,
    input: Annotated[Path, Argument(metavar="INPUT", help="The rows: a file, a folder, a glob, or - for stdin.")],
    out: Annotated[
        Path | None, Option(metavar="OUTPUT", help="One record for each row: .jsonl, .csv or .parquet.")
    ] = None,
    detach: Annotated[bool, Option("--detach", help="Queue the rows for workers, and return.")] = False,
    template: Annotated[str | None, Option(metavar="TEXT", help="Each row's input, such as 'Sum up {body}'.")] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N rows.")] = None,
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help="Copy this column to the output.")] = None,
    value_from: Annotated[list[str] | None, Option(metavar="COLUMN", help="Put this column in ctx.values.")] = None,
    files_from: Annotated[
        str | None, Option(metavar="COLUMN", help="A column with each row's files, as text by path.")
    ] = None,
    samples: Annotated[int, Option(min=1, metavar="N", help="Runs for each row.")] = 1,
    score: Annotated[str | None, Option(metavar="FUNCTION", help="score(row, result), as file.py:name.")] = None,
    continue_changed: Annotated[
        bool, Option("--continue-changed", help="Keep the finished rows, though the program has changed.")
    ] = False,
    reuse: Annotated[str | None, Option(metavar="JOB", help="Take its replies to the same model requests.")] = None,
    concurrency: Annotated[
        int | None,
        Option(
            min=1, max=100_000, metavar="N", help="Rows at work at once.", show_default="64, or no bound if detached"
        ),
    ] = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Continue the rows that failed, too.")] = False,
    job_id: Annotated[str | None, Option(metavar="ID", help="By default made from the target and the paths.")] = None,
    max_model_calls: Annotated[int | None, _limit("model calls")] = None,
    max_tool_calls: Annotated[int | None, _limit("tool calls")] = None,
    max_tokens: Annotated[int | None, _limit("tokens")] = None,
    max_row_cost: Annotated[float | None, _limit("dollars")] = None,
    max_cost: Annotated[float | None, _budget("dollars")] = None,
    deadline: Annotated[
        str | None,
        Option(metavar="TIME", help="Cancel a row then: 10m (from its start), or a date.", rich_help_panel="Limits"),
    ] = None,
    code_version: options.CodeVersion = None,
    as_json: options.Json = False,
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> ExitCode:
    """Make one run for each row of a file. The same command again continues the job."""
    if detach == (out is not None):
        raise InvalidInput("Give either --out, or --detach and later `greenroom jobs JOB --out OUTPUT`.")
    if out is not None:
        check_output(out)
        if would_read(input, out):
            raise InvalidInput(f"{out} is the input, or would be part of it. Choose another --out.")
    job_id = _default_id(target, input, out) if job_id is None else job_id
    check_names(tenant=tenant, job_id=job_id)
    screen, program = Screen(as_json), Program(target, store, host, address, tenant)
    program.runner = runner = program.runner.elsewhere(version=code_version, worker=False if detach else None)
    root, scorer = runner.root, None if score is None else load_function(score)
    layout = Layout(root.reply_codec.annotation is str, samples > 1, scorer is not None, keep or ())
    settings = MapOptions(
        template=template,
        keep=layout.kept,
        values=partial(_values, value_from) if value_from else None,
        files=partial(_files, files_from) if files_from else None,
        samples=samples,
        score=scorer,
        continue_changed=continue_changed,
        reuse=reuse,
        concurrency=concurrency,
        limits=limits_from(
            model_calls=max_model_calls, tool_calls=max_tool_calls, tokens=max_tokens, cost=max_row_cost
        ),
        budget=limits_from(cost=max_cost),
        deadline=time_from("--deadline", deadline),
        retry_failed=retry_failed,
        tenant=tenant,
    )
    where = where_flags(tenant, store=_store_flag(program, store))
    try:
        with ExitStack() as cleanup:
            path = cleanup.enter_context(_saved_stdin()) if str(input) == "-" else input
            files = InputFiles(path, Inputs(root, template))
            files.survey.require(named := [*layout.kept, *(value_from or ()), *filter(None, [files_from])])
            rows = min(files.survey.rows, limit or files.survey.rows)
            settings["limit"] = rows if rows < files.survey.rows else None
            if (unused := [name for name in files.survey.unused if name not in named]) and not as_json:
                screen.note(f"{root.name} has no use for these fields: {', '.join(unused)}")
            write = out and cleanup.enter_context(writing(out, tenant, job_id, layout))
            async with program.opened(screen):
                work = runner.map(files, job_id=job_id, **settings)
                if not write:
                    worker = ["--score", score] if score else []
                    worker += [*where_flags(DEFAULT_TENANT, store=store), *_version_flag(code_version)]
                    return _detached(screen, await work.detach(), command_line("worker", [target], worker), where)
                with showing(screen, work.progress, rows * samples):
                    await _collect(screen, work, write)
                report = await runner.report(job_id, tenant=tenant) if scorer else None
    except JobHalted as halt:
        screen.error(str(halt))
        screen.note(f"Finished rows are kept{f', and {out} is untouched' if out else ''}. {_AGAIN}")
        if as_json:
            screen.write_json(_summary(work, rows, "halted") | {"out": None, "error": str(halt)})
        return ExitCode.FAILED
    except asyncio.CancelledError:
        screen.notes.print(Text(f"\nInterrupted. Finished rows are kept. {_AGAIN}", "yellow"))
        raise
    code = exit_code(work.progress)
    if as_json:
        screen.write_json(_summary(work, rows, code.name.lower()) | {"out": str(out), "error": None, "report": report})
    else:
        screen.write(one_line(f"Job {job_id} wrote {out}: {tally(work.progress)}"))
        if report:
            show_report(screen, report)
        _advise(screen, work.progress, ["--job", job_id, *where])
    return code


def _version_flag(version: str | None) -> list[str]:
    return ["--code-version", version] if version else []


def _values(columns: Sequence[str], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields.get(Row("", fields).name_of(name) or name) for name in columns}


def _files(column: str, fields: dict[str, Any]) -> Any:
    """In CSV, the object is written as JSON."""
    cell = _values([column], fields)[column] or {}
    return json.loads(cell) if isinstance(cell, str) else cell


def _detached(screen: Screen, summary: JobSummary, worker: str, where: list[str]) -> ExitCode:
    if screen.as_json:
        screen.write_json(summary)
        return ExitCode.COMPLETED
    screen.write(summary.job_id)
    screen.note(standing(summary))
    if summary.state == "queued":
        screen.note(f"No worker has this program just now. Start one with: {worker}")
    screen.note(f"Follow it with: {command_line('jobs', [summary.job_id], [*where, '--watch'])}")
    return ExitCode.COMPLETED


@contextmanager
def _saved_stdin() -> Iterator[Path]:
    """Input is read twice, so it goes to a file, which is named for the format that its first bytes show."""
    with TemporaryDirectory() as folder:
        with (path := Path(folder, "stdin")).open("w+b") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
            file.seek(0)
            start = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n")
        suffix = ".parquet" if start.startswith(b"PAR1") else ".jsonl" if start.startswith((b"{", b"[")) else ".csv"
        yield path.rename(path.with_suffix(suffix))


async def _collect(screen: Screen, work: Job[Any], write: Callable[[Record], None]) -> None:
    try:
        async with aclosing(aiter(work)) as items:
            async for item in items:
                write(record := record_of(item))
                error, count = record["error"] or record["score_error"], work.progress.failed + work.progress.unscored
                if error and count <= FAILURES_SHOWN and not screen.as_json:
                    screen.notes.print(Text(one_line(error["message"], 300), "red"))
    except Conflict as conflict:
        raise Conflict(f"{conflict} To run every row afresh, give a new --out and, if you set one, --job-id.") from None


def _summary(work: Job[Any], rows: int, status: str) -> dict[str, Any]:
    counts = {name: count for name, count in asdict(work.progress).items() if name != "running"}
    return {"job_id": work.id, "status": status, "rows": rows, **counts}


def _advise(screen: Screen, progress: JobProgress, flags: list[str]) -> None:
    if progress.failed:
        screen.note("Each failed row's record has its error. Mend the rows, or add --retry-failed, and run again.")
    if progress.unscored:
        screen.note("Each unscored sample's record has its score_error. Fix the scorer, or add --retry-failed.")
    if progress.paused:
        screen.results.print("Answer the paused rows, then run the same command again:")
        for label, name, more in (("list", "inbox", []), ("approve", "answer", ["--approve"])):
            screen.results.print(Text(harmless(f"  {label}: {command_line(name, [], [*flags, *more])}"), "cyan"))


def _store_flag(program: Program, given: str | None) -> str | None:
    """`answer` loads no target, so it must be told of a store that only the target names."""
    return given or (None if program.runner.location == locate(None) else program.runner.location)


def _default_id(target: str, input: Path, out: Path | None) -> str:
    source, _, name = target.rpartition(":")
    paths = [
        os.path.realpath(source) if source.endswith(".py") else source,
        *map(os.path.realpath, filter(None, (input, out))),
    ]
    label = re.sub(r"\W+", "-", Path(paths[1]).stem)[:24].strip("-") or "job"
    return f"{label}-{digest(name, *map(os.fsencode, paths), size=6).hex()}"
