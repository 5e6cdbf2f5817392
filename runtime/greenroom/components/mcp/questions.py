"""A server's requests for input, as question interrupts."""

from typing import Any, TypedDict, cast

from mcp import types

from greenroom.components.tools.base import ToolError
from greenroom.core.addresses import digest
from greenroom.core.codec import json_form
from greenroom.core.frame import Frame
from greenroom.core.journal.inbox import Answered
from greenroom.core.journal.records import Asked
from greenroom.core.steps.interrupts import answer_to, raise_interrupt

_KEY = "mcp:"


class Round(TypedDict):
    """What a server asked at once. It is stored with each interrupt, so that any process can go on from it."""

    number: int
    serial: int
    request_state: str | None
    questions: dict[str, dict[str, Any]]


def latest_round(frame: Frame) -> Round | None:
    return max(_rounds(frame), key=lambda each: each["serial"], default=None)


def next_round(frame: Frame, last: Round | None, result: types.InputRequiredResult, about: dict[str, str]) -> Round:
    questions = {name: _question(request, about) for name, request in (result.input_requests or {}).items()}
    number = (last["number"] if last else 0) + bool(questions)
    return Round(number=number, serial=len(_rounds(frame)), request_state=result.request_state, questions=questions)


def answers(frame: Frame, asked: Round) -> types.InputResponses:
    """Pause until every question has its answer. A question is known by its words, so no answer reaches another."""
    interrupts = {}
    for name, question in asked["questions"].items():
        # A round comes back from the store screened, and must give the same key then.
        words = digest(name, frame.env.recorder.redactor.data(question), size=8)
        key = f"{_KEY}{asked['number']}:{words.hex()}"
        interrupts[name] = raise_interrupt(
            frame, Asked(key, "question", question["info"], question["schema"], state=asked)
        )
    given = {name: json_form(cast(Answered, answer_to(frame, raised)).value) for name, raised in interrupts.items()}
    return {
        name: types.ElicitResult.model_validate(
            {"action": value} if isinstance(value, str) else {"action": "accept", "content": value}
        )
        for name, value in given.items()
    }


def _rounds(frame: Frame) -> list[Round]:
    raised = frame.env.journal.interrupts.within(frame.address)
    here = [each.asked for each in raised if each.record.address == frame.address]
    return [each.state for each in here if each.key.startswith(_KEY)]


def _question(request: types.InputRequest, about: dict[str, str]) -> dict[str, Any]:
    if not isinstance(request, types.ElicitRequest):
        raise ToolError(f"The server asked for {request.method}, which this client does not provide.")
    info = about | {"message": request.params.message}
    if isinstance(request.params, types.ElicitRequestURLParams):
        return {"info": info | {"url": request.params.url}, "schema": {"enum": ["accept", "decline", "cancel"]}}
    form = {**request.params.requested_schema, "type": "object"}
    return {"info": info, "schema": {"anyOf": [form, {"enum": ["decline", "cancel"]}]}}
