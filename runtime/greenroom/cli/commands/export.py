import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Annotated, Any, Literal

from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import counted
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.options import check_names
from greenroom.jobs.atif import atif_of, trajectories_in
from greenroom.jobs.export import Transcript, chosen_runs
from greenroom.jobs.parquet_export import ConversationTable
from greenroom.schema.errors import InvalidInput, RunNotFound
from greenroom.stores.entities import ScoredRun

Format = Literal["openai", "atif", "parquet"]


def _bounds(side: str) -> Any:
    return Option(metavar="[NAME=]N", help=f"Only a job's samples with this score or {side}.")


async def export(
    name: Annotated[str, Argument(metavar="RUN_OR_JOB", help="A job's id, or a run's.")],
    format: Annotated[Format, Option(help="OpenAI's fine-tuning form, Harbor's ATIF, or a table.")] = "openai",
    min_score: Annotated[list[str] | None, _bounds("more")] = None,
    max_score: Annotated[list[str] | None, _bounds("less")] = None,
    status: options.OfStatus = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only this agent's conversations.")] = None,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """Print what models saw and said, as training data. Of a job, the completed runs by default."""
    check_names(tenant=tenant, job_id=name)
    if format == "parquet" and sys.stdout.isatty():
        raise InvalidInput("Parquet is not text. Send it to a file, with > train.parquet.")
    screen, count = Screen(), 0
    least, most = dict(map(_bound, min_score or ())), dict(map(_bound, max_score or ()))
    async with existing_store(store) as operations:
        if runs := await operations.store.scored_runs(tenant, name):
            runs = chosen_runs(runs, status or "completed", least, most)
        elif least or most or status:
            raise InvalidInput(f"There is no job {name!r}, and a score or a status chooses among a job's runs.")
        elif row := await operations.store.find(tenant, name):
            runs = [ScoredRun(row, {}, {})]
        else:
            raise RunNotFound(f"There is no run or job {name!r}. Check the id, the store and the tenant.")
        with _writer(screen, format, agent) as write:
            for run in runs:
                count += write(await Transcript.read_tree(operations.store, run.row), run.scores)
    noun = "document" if format == "atif" else "conversation"
    screen.note(f"Exported {counted(count, noun)} from {counted(len(runs), 'run')}.")


@contextmanager
def _writer(
    screen: Screen, format: Format, agent: str | None
) -> Iterator[Callable[[Transcript, Mapping[str, float]], int]]:
    """A function that writes one run, and returns how many lines or rows that took."""
    table = ConversationTable(sys.stdout.buffer) if format == "parquet" else None

    def write_atif(transcript: Transcript, scores: Mapping[str, float]) -> int:
        whole = atif_of(transcript, scores)
        found = [each for each in trajectories_in(whole) if each["agent"]["name"] == agent] if agent else [whole]
        for document in found:
            screen.write(json.dumps(document | {"extra": whole["extra"]}))
        return len(found)

    def write_conversations(transcript: Transcript, scores: Mapping[str, float]) -> int:
        found = [each for each in transcript.conversations() if agent in (None, each[0]["agent"])]
        for conversation, requests in found:
            if table:
                table.add(transcript, scores, conversation, requests)
            else:
                screen.write(json.dumps({field: each for field, each in conversation.items() if field != "agent"}))
        return len(found)

    with closing(table) if table else nullcontext():
        yield write_atif if format == "atif" else write_conversations


def _bound(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    with suppress(ValueError):
        if not math.isnan(bound := float(number)):
            return name or "score", bound
    raise InvalidInput("Write a bound as a number, or with a score's name: --min-score 1, --max-score correct=0.5.")
