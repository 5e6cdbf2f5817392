"""Runs as conversations in the form that OpenAI's fine-tuning takes, made from their recorded requests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

from greenroom.components.models.openai.chat import chat_json
from greenroom.components.models.requests import RecordedRequest
from greenroom.schema.errors import InvalidInput
from greenroom.schema.events import RunStatus
from greenroom.schema.messages import Message
from greenroom.stores.protocol import ScoredRun


class Conversation(TypedDict):
    """What one agent's model was sent, and its last reply. `tools` is left out if there were none."""

    agent: str
    messages: list[dict[str, Any]]
    tools: NotRequired[list[dict[str, Any]]]


def conversations(requests: Iterable[RecordedRequest]) -> Iterator[Conversation]:
    """One for each agent invocation, and another whenever its history was rewritten or its tools changed.

    So every reply follows exactly what the model had seen when it gave that reply.
    """
    found: list[tuple[RecordedRequest, list[Message]]] = []
    latest: dict[tuple[str, str], int] = {}
    for request in requests:
        if request.reply is None:
            continue
        invocation = request.address.rpartition("/")[0], request.agent
        whole = request, [*request.messages, replace(request.reply, usage=None)]
        before, said = found[latest[invocation]] if invocation in latest else (None, [])
        if before and before.tools == request.tools and request.messages[: len(said)] == said:
            found[latest[invocation]] = whole
        else:
            latest[invocation] = len(found)
            found.append(whole)
    for request, said in found:
        messages, tools = chat_json(said, request.tools)
        # A request cannot end with the model's own turn, so one may have been added after it.
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        if messages:
            conversation = Conversation(agent=request.agent, messages=messages)
            yield conversation | {"tools": tools} if tools else conversation


def chosen_runs(runs: Sequence[ScoredRun], status: RunStatus, min_scores: Mapping[str, float]) -> list[str]:
    """The ids of those with this status, and with each of these scores or a higher one."""
    names = sorted({name for run in runs for name in run.scores})
    if unknown := [name for name in min_scores if name not in names]:
        known = f"Choose among {', '.join(names)}." if names else "Score the job first."
        raise InvalidInput(f"No run has a score named {unknown[0]!r}. {known}")
    return [
        run.row.run_id
        for run in runs
        if run.row.status == status
        and all(name in run.scores and run.scores[name] >= least for name, least in min_scores.items())
    ]
