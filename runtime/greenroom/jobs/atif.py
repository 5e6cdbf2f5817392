"""A run as one document in Harbor's Agent Trajectory Interchange Format, with its subagents embedded."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from mimetypes import guess_type
from typing import Any

from greenroom.agents.flow_agent import as_text
from greenroom.components.models.openai.chat import chat_json
from greenroom.components.models.request_json import media_url
from greenroom.components.models.requests import RecordedRequest
from greenroom.core.codec import MESSAGES, TOOL_RESULT
from greenroom.core.journal.records import Created, Done, Ended, Started
from greenroom.jobs.export import Thread, Transcript, extends, token_data, upwards, with_reply
from greenroom.schema.messages import Block, Media, Message, Reasoning, Text, ToolCall, ToolResult
from greenroom.schema.usage import Usage

Json = dict[str, Any]
_MEDIA_TYPES = {
    *(f"image/{name}" for name in ("jpeg", "png", "gif", "webp")),
    *(f"audio/{name}" for name in ("wav", "mpeg", "mp4", "aac", "ogg", "flac", "webm", "aiff")),
}


def atif_of(transcript: Transcript, scores: Mapping[str, float] | None = None) -> Json:
    row, sample = transcript.row, transcript.records[0].read(Created).sample
    document, cost = _trajectory_of(transcript).document(), Usage.of(*row.usage.values()).cost
    document["final_metrics"] |= _present(total_cost_usd=None if cost is None else float(cost))
    about = _present(status=row.status, job=row.job, sample=sample if row.job else None)
    return document | {"extra": about | _present(scores=dict(scores) if scores else None)}


def _trajectory_of(transcript: Transcript) -> "_Trajectory":
    run = _Run(transcript)
    trees = [(thread, _Trajectory(run, thread)) for thread in transcript.threads()]
    # By address, the trajectory that the work below it belongs to.
    owners = {address: tree for thread, tree in trees if thread.is_loop for address in thread.addresses}
    top = owners.setdefault(transcript.records[0].address, _Trajectory(run, None))
    # Each with the address and the cursor at which it began.
    below = [(tree, thread.addresses[0], thread.requests[0].cursor) for thread, tree in trees if tree is not top]
    firsts = {each.address: each.seq for each in reversed(transcript.records)}
    for child in transcript.children:
        origin = child.records[0].read(Created).origin
        assert origin is not None
        below.append((_trajectory_of(child), origin.address, firsts.get(origin.address, run.last.seq)))
    for tree, address, began in below:
        parent = next(owners[each] for each in upwards(address) if each in owners and owners[each] is not tree)
        parent.adopt(tree, address, began)
    return top


def trajectories_in(document: Json) -> Iterator[Json]:
    """The document and all that it embeds. Each is a valid document by itself."""
    yield document
    for embedded in document.get("subagent_trajectories", ()):
        yield from trajectories_in(embedded)


class _Run:
    """What a run's records add to its requests: when each reply came, and what its tool calls led to."""

    def __init__(self, transcript: Transcript) -> None:
        self.row, self.created = transcript.row, transcript.records[0].read(Created)
        self.last, self.times = transcript.records[-1], {each.seq: each.at for each in transcript.records}
        # By a tool call's address, that of the model step which made it, and the call's id.
        self.calls: dict[str, tuple[str, str]] = {}
        self.results: dict[str, list[ToolResult]] = defaultdict(list)
        replies: dict[int, str] = {}
        for record in transcript.records:
            if isinstance(body := record.body, Started) and body.role == "reply":
                replies[record.scope] = record.address
            elif isinstance(body, Started) and body.tool and record.scope in replies:
                self.calls.setdefault(record.address, (replies[record.scope], body.tool.call_id))
            elif isinstance(body, Done) and record.address in self.calls:
                self.results[self.calls[record.address][0]].append(TOOL_RESULT.load(body.value))


class _Trajectory:
    """The steps of one thread. With none, those of a root that asks no model itself: its input and its output."""

    def __init__(self, run: _Run, thread: Thread | None) -> None:
        self._run, self._thread = run, thread
        self._steps: list[Json] = []
        self._children: list[_Trajectory] = []
        # Each reply's request and step, and the step before it that marks a rewritten history, if there is one.
        self._replies: list[tuple[RecordedRequest, Json, Json | None]] = []
        self.id = f"{run.row.run_id}/{thread.requests[0].address}" if thread else run.row.run_id
        if thread is None:
            self._add_input_and_output()
        seen: list[Message] = []
        for requests in thread.split(extends) if thread else ():
            self._add_conversation(requests, seen)
            seen = with_reply(requests[-1])

    def _add_input_and_output(self) -> None:
        created, ending = self._run.created, self._run.last.body
        given = MESSAGES.load(created.input) if created.kind == "agent" else [Message.user(as_text(created.input))]
        for message in given:
            self._add(message, copied=message.role == "assistant")
        output = as_text(ending.value) if isinstance(ending, Ended) and ending.status == "completed" else ""
        self._steps.append({"source": "agent", "message": output, "llm_call_count": 0})

    def _add_conversation(self, requests: Sequence[RecordedRequest], seen: Sequence[Message]) -> None:
        boundary: Json | None = None
        if seen:
            rule = {"context_management": {"type": "compaction", "boundary": "replace"}}
            self._steps.append(boundary := {"source": "system", "message": "The history was rewritten.", "extra": rule})
        asked = {len(request.messages): request for request in requests}
        for position, message in enumerate(with_reply(requests[-1])):
            is_old = message.role == "assistant" or (position < len(requests[0].messages) and message in seen)
            self._add(message, copied=is_old and position not in asked)
            if request := asked.get(position):
                self._steps[-1] |= self._about(request)
                self._replies.append((request, self._steps[-1], boundary if request is requests[0] else None))
        # No request of this conversation holds the results of its last calls.
        self._add(Message.tool(*self._run.results[requests[-1].address]), copied=False)

    def _add(self, message: Message, *, copied: bool) -> None:
        if message.role == "tool":
            for result in message.tool_results:
                step = self._steps[-1]
                is_asked = any(call["tool_call_id"] == result.call_id for call in step.get("tool_calls", ()))
                _results(step).append(
                    _present(
                        source_call_id=result.call_id if is_asked else None,
                        content=_content(result.content),
                        extra={"is_error": True} if result.is_error else None,
                    )
                )
            return
        step = _present(source=message.role, message=_content(message.content), is_copied_context=copied or None)
        if message.role == "assistant":
            reasoning = "".join(block.text for block in message.content if isinstance(block, Reasoning))
            calls = [*map(_call, message.tool_calls)]
            step |= _present(source="agent", reasoning_content=reasoning or None, tool_calls=calls or None)
        self._steps.append(step)

    def _about(self, request: RecordedRequest) -> Json:
        usage = (request.reply and request.reply.usage) or Usage()
        metrics = _present(
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            cached_tokens=usage.cached_tokens,
            cost_usd=0.0 if request.reused else None if usage.cost is None else float(usage.cost),
            **token_data(request),
        )
        at = datetime.fromtimestamp(self._run.times[request.cursor], UTC).isoformat()
        return {"timestamp": at, "model_name": request.served_model, "metrics": metrics, "llm_call_count": 1}

    def adopt(self, child: "_Trajectory", address: str, began: int) -> None:
        """Embed a trajectory, and refer to it from the tool call that began it, or else from the nearest step."""
        self._children.append(child)
        reference = {"trajectory_id": child.id}
        calls = dict(self._run.calls[each] for each in upwards(address) if each in self._run.calls)
        step, call_id = self._steps[0 if self._replies else -1], None
        for request, reply, boundary in self._replies:
            if request.address in calls:
                step, call_id = reply, calls[request.address]
                break
            if request.cursor > began:
                step = boundary or step
                break
            step = reply
        result = next((each for each in _results(step) if each.get("source_call_id") == call_id), None)
        if result is None:
            _results(step).append(result := _present(source_call_id=call_id))
        result.setdefault("subagent_trajectory_ref", []).append(reference)

    def document(self) -> Json:
        row, requests = self._run.row, self._thread.requests if self._thread else []
        tools = {tool.name: tool for request in requests for tool in request.tools}
        agent = _present(
            name=self._thread.agent if self._thread else row.root,
            version=row.version or "unknown",
            model_name=requests[0].model if requests else None,
            tool_definitions=chat_json([], list(tools.values()))[1] or None,
        )
        totals = {
            f"total_{name}": sum(step["metrics"][name] for _, step, _ in self._replies)
            for name in ("prompt_tokens", "completion_tokens", "cached_tokens")
        }
        return _present(
            schema_version="ATIF-v1.8",
            session_id=row.run_id,
            trajectory_id=self.id,
            agent=agent,
            steps=[{"step_id": number} | step for number, step in enumerate(self._steps, 1)],
            final_metrics=totals | {"total_steps": len(self._steps)},
            subagent_trajectories=[child.document() for child in self._children] or None,
        )


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _results(step: Json) -> list[Json]:
    results: list[Json] = step.setdefault("observation", {"results": []})["results"]
    return results


def _call(call: ToolCall) -> Json:
    """The format takes only an object as arguments, so other text that a model wrote goes in `extra`."""
    named = {"tool_call_id": call.id, "function_name": call.name}
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(call.arguments), dict):
            json.dumps(arguments, allow_nan=False)
            return named | {"arguments": arguments}
    return named | {"arguments": {}, "extra": {"raw_arguments": call.arguments}}


def _content(blocks: Sequence[Block]) -> str | list[Json]:
    parts = [_part(block) for block in blocks if isinstance(block, Text | Media)]
    return parts if parts[1:] or any("source" in part for part in parts) else parts[0]["text"] if parts else ""


def _part(block: Text | Media) -> Json:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    media_type = block.media_type or guess_type(block.url or "")[0] or "an unknown type"
    if media_type not in _MEDIA_TYPES:
        return {"type": "text", "text": f"[A file of {media_type}, which this format cannot hold.]"}
    return {"type": media_type.partition("/")[0], "source": {"media_type": media_type, "path": media_url(block)}}
