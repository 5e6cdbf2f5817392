import asyncio
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from rich.text import Text
from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.exits import ExitCode
from greenroom.cli.jobs.progress import showing, tally
from greenroom.cli.jobs.report import show_report
from greenroom.cli.program import Program, command_line, where_flags
from greenroom.cli.screen import Screen
from greenroom.cli.targets import load_function
from greenroom.cli.wording import as_data, harmless, one_line
from greenroom.core.addresses import digest
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.jobs.destination import Destination
from greenroom.jobs.formats import WRITABLE, Format, format_of
from greenroom.jobs.inputs import Inputs
from greenroom.jobs.sources import InputFiles, would_read
from greenroom.jobs.writers import Layout, Record, writer_for
from greenroom.runner.client.job import Job, JobItem, JobProgress
from greenroom.runner.client.operations import check_names
from greenroom.schema.errors import Conflict, Failure, InvalidInput, JobHalted
from greenroom.schema.usage import Limits
from greenroom.stores import is_temporary_copy, locate

FAILURES_SHOWN = 5
_AGAIN = "Run the same command again to continue."


def _limit(noun: str) -> Any:
    return Option(min=0, metavar="N", help=f"At most this many {noun} for each row.", rich_help_panel="Limits")


async def job(
    target: options.Target,
    input: Annotated[Path, Argument(metavar="INPUT", help="The rows: a file, a folder, a glob, or - for stdin.")],
    out: Annotated[Path, Option(metavar="OUTPUT", help="One record for each row: .jsonl, .csv or .parquet.")],
    template: Annotated[str | None, Option(metavar="TEXT", help="Each row's input, such as 'Sum up {body}'.")] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N rows.")] = None,
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help="Copy this column to the output.")] = None,
    samples: Annotated[int, Option(min=1, metavar="N", help="Runs for each row.")] = 1,
    score: Annotated[str | None, Option(metavar="FUNCTION", help="score(row, result), as file.py:name.")] = None,
    continue_changed: Annotated[
        bool, Option("--continue-changed", help="Keep the finished rows, though the program has changed.")
    ] = False,
    reuse: Annotated[str | None, Option(metavar="JOB", help="Take its replies to the same model requests.")] = None,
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
    if would_read(input, out):
        raise InvalidInput(f"{out} is the input, or would be part of it. Choose another --out.")
    if is_temporary_copy(str(out.absolute())):
        raise InvalidInput(f"{out} is in a Ray job's working directory, which Ray deletes. Give an absolute --out.")
    job_id = _default_id(target, input, out) if job_id is None else job_id
    check_names(tenant=tenant, job_id=job_id)
    screen, program = Screen(as_json), Program(target, store, host, address, tenant)
    root, limits = (
        program.runner.root,
        Limits(model_calls=max_model_calls, tool_calls=max_tool_calls, tokens=max_tokens, cost=max_cost),
    )
    scorer = None if score is None else load_function(score)
    layout = Layout(root.reply_codec.annotation is str, samples > 1, scorer is not None, keep or ())
    try:
        with ExitStack() as cleanup:
            path = cleanup.enter_context(_saved_stdin()) if str(input) == "-" else input
            files = InputFiles(path, Inputs(root, template))
            files.survey.require(layout.kept)
            rows = min(files.survey.rows, limit or files.survey.rows)
            if (unused := [name for name in files.survey.unused if name not in layout.kept]) and not as_json:
                screen.note(f"{root.name} has no use for these fields: {', '.join(unused)}")
            write = cleanup.enter_context(_writing(Destination(out, f"{tenant}\n{job_id}\n"), format, layout))
            async with program.opened(screen):
                work = program.runner.map(
                    files,
                    job_id=job_id,
                    template=template,
                    limit=rows if rows < files.survey.rows else None,
                    keep=layout.kept,
                    samples=samples,
                    score=scorer,
                    continue_changed=continue_changed,
                    reuse=reuse,
                    concurrency=concurrency,
                    limits=None if limits == Limits() else limits,
                    retry_failed=retry_failed,
                    tenant=tenant,
                )
                with showing(screen, work.progress, rows * samples):
                    await _collect(screen, work, write)
                report = await program.runner.report(job_id, tenant=tenant) if scorer else None
    except JobHalted as halt:
        screen.error(str(halt))
        screen.note(f"Finished rows are kept, and {out} is untouched. Mend the cause. {_AGAIN}")
        if as_json:
            screen.write_json(_summary(work, rows, "halted") | {"out": None, "error": str(halt)})
        return ExitCode.FAILED
    except asyncio.CancelledError:
        screen.notes.print(Text(f"\nInterrupted. Finished rows are kept. {_AGAIN}", "yellow"))
        raise
    failures = work.progress.failed + work.progress.unscored
    code = ExitCode.PAUSED if work.progress.paused else ExitCode.FAILED if failures else ExitCode.COMPLETED
    if as_json:
        screen.write_json(_summary(work, rows, code.name.lower()) | {"out": str(out), "error": None, "report": report})
    else:
        screen.write(one_line(f"Job {job_id} wrote {out}: {tally(work.progress)}"))
        if report:
            show_report(screen, report)
        _advise(screen, work.progress, ["--job", job_id, *where_flags(tenant, store=_store_flag(program, store))])
    return code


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


@contextmanager
def _writing(destination: Destination, format: Format, layout: Layout) -> Iterator[Callable[[Record], None]]:
    with destination.drafted() as file:
        writer = destination.blamed()(writer_for)(file, format, layout)
        try:
            yield destination.blamed()(writer.add)
        except BaseException:
            with suppress(OSError):
                writer.close()
            raise
        with destination.blamed():
            writer.close()


def _record_of(item: JobItem[Any]) -> Record:
    def described(error: Failure | None) -> dict[str, str] | None:
        return {"code": error.code, "message": f"{item.place}: {error.message}"} if error else None

    result = item.result
    output = result.output if result.status == "completed" else None
    return {name: as_data(value) for name, value in item.columns.items()} | {
        "id": item.key,
        "sample": item.sample,
        "status": result.status,
        "output": output if isinstance(output, str) else as_data(output),
        "error": described(result.error),
        "scores": item.scores or None,
        "score_error": described(item.score_error),
        "usage": asdict(result.usage) | {"cost": None if result.usage.cost is None else f"{result.usage.cost:f}"},
    }


async def _collect(screen: Screen, work: Job[Any], write: Callable[[Record], None]) -> None:
    try:
        async with aclosing(aiter(work)) as items:
            async for item in items:
                write(record := _record_of(item))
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


def _default_id(target: str, input: Path, out: Path) -> str:
    source, _, name = target.rpartition(":")
    paths = [os.path.realpath(source) if source.endswith(".py") else source, *map(os.path.realpath, (input, out))]
    label = re.sub(r"\W+", "-", Path(paths[1]).stem)[:24].strip("-") or "job"
    return f"{label}-{digest(name, *map(os.fsencode, paths), size=6).hex()}"
