"""A job's output file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from greenroom.cli.exits import ExitCode
from greenroom.cli.wording import as_data
from greenroom.jobs.destination import Destination
from greenroom.jobs.formats import WRITABLE, format_of
from greenroom.jobs.writers import Layout, Record, writer_for
from greenroom.runner.client.job import JobProgress
from greenroom.runner.client.job_results import JobItem
from greenroom.schema.errors import Failure, InvalidInput
from greenroom.stores import is_temporary_copy


def check_output(out: Path) -> None:
    format_of(out, WRITABLE)
    if is_temporary_copy(str(out.absolute())):
        raise InvalidInput(f"{out} is in a Ray job's working directory, which Ray deletes. Give an absolute --out.")


@contextmanager
def writing(out: Path, tenant: str, job_id: str, layout: Layout) -> Iterator[Callable[[Record], None]]:
    destination = Destination(out, f"{tenant}\n{job_id}\n")
    with destination.drafted() as file:
        writer = destination.blamed()(writer_for)(file, format_of(out, WRITABLE), layout)
        try:
            yield destination.blamed()(writer.add)
        except BaseException:
            with suppress(OSError):
                writer.close()
            raise
        with destination.blamed():
            writer.close()


def record_of(item: JobItem[Any]) -> Record:
    def described(error: Failure | None) -> dict[str, str] | None:
        place = f"{item.place}: " if item.place else ""
        return {"code": error.code, "message": place + error.message} if error else None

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


def exit_code(progress: JobProgress) -> ExitCode:
    failures = progress.failed + progress.unscored
    return ExitCode.PAUSED if progress.paused else ExitCode.FAILED if failures else ExitCode.COMPLETED
