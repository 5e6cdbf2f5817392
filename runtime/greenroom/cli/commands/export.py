import json
from typing import Annotated

from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import counted
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.jobs.export import chosen_runs
from greenroom.runner.client.operations import check_names
from greenroom.schema.errors import InvalidInput


async def export(
    name: Annotated[str, Argument(metavar="RUN_OR_JOB", help="A job's id, or a run's.")],
    min_score: Annotated[
        list[str] | None, Option(metavar="[NAME=]N", help="Only a job's samples with this score or more.")
    ] = None,
    status: options.OfStatus = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only this agent's conversations.")] = None,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """Print what models saw and said, as OpenAI fine-tuning JSON Lines. Of a job, the completed runs by default."""
    check_names(tenant=tenant, job_id=name)
    screen, min_scores, count = Screen(), dict(map(_bound, min_score or ())), 0
    async with existing_store(store) as operations:
        if runs := await operations.store.scored_runs(tenant, name):
            run_ids = chosen_runs(runs, status or "completed", min_scores)
        elif min_scores or status:
            raise InvalidInput(f"There is no job {name!r}, and --min-score and --status choose among a job's runs.")
        else:
            run_ids = [name]
        for run_id in run_ids:
            for conversation in await operations.trajectory(run_id, tenant=tenant):
                if agent in (None, conversation["agent"]):
                    screen.write(json.dumps({field: each for field, each in conversation.items() if field != "agent"}))
                    count += 1
    screen.note(f"Exported {counted(count, 'conversation')} from {counted(len(run_ids), 'run')}.")


def _bound(text: str) -> tuple[str, float]:
    name, _, least = text.rpartition("=")
    try:
        return name or "score", float(least)
    except ValueError:
        raise InvalidInput("Write --min-score 1, or with a score's name: --min-score correct=0.5.") from None
