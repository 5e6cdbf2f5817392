"""The first words of what a run was asked, and of how it ended."""

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from greenroom.core.codec import MESSAGES, json_text
from greenroom.core.journal.records import Asked, Created, Ended
from greenroom.runner.client.run import RunSummary
from greenroom.server.bodies import RunPreview
from greenroom.stores.entities import StoredRun
from greenroom.stores.protocol import Store

PREVIEW_CHARS = 200


async def with_previews(store: Store, tenant: str, runs: Sequence[RunSummary]) -> list[RunSummary]:
    stored = await store.stored(tenant, [run.run_id for run in runs])
    return [_preview(run, stored[run.run_id]) for run in runs if run.run_id in stored]


def _preview(run: RunSummary, stored: StoredRun) -> RunPreview:
    summary = {field.name: getattr(run, field.name) for field in fields(run)}
    return RunPreview(**summary, job=stored.row.job, asked=_words(_asked(stored)), outcome=_words(_outcome(stored)))


def _asked(stored: StoredRun) -> Any:
    created = stored.created.read(Created)
    if created.kind != "agent":
        return created.input
    # A fork's input begins with its session's history.
    return next((each.text for each in reversed(MESSAGES.load(created.input)) if each.text), "")


def _outcome(stored: StoredRun) -> Any:
    if stored.ending is None:
        return None
    ending = stored.ending.read(Ended)
    if ending.error:
        return ending.error.message
    return next((_question(each.asked) for each in stored.open_interrupts if each.needs_person), ending.value)


def _question(asked: Asked) -> Any:
    match asked.kind:
        case "approval":
            return f"Approve {asked.info['tool']}?"
        case "unknown_outcome":
            return f"Did {asked.info.get('name') or 'a step'} take effect?"
        case "breakpoint":
            return "At a breakpoint"
    return asked.info


def _words(value: Any) -> str:
    text = (
        value
        if isinstance(value, str)
        else ""
        if value is None
        else json.dumps(json.loads(json_text(value)), ensure_ascii=False)
    )
    line = " ".join(text[: 4 * PREVIEW_CHARS].split())
    return line if len(line) <= PREVIEW_CHARS else f"{line[: PREVIEW_CHARS - 1]}…"
