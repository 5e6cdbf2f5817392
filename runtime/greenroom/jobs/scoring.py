"""A job's `score` function as a root, so that each score is a recorded run which may call agents."""

import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

from greenroom.compose.runnable import Runnable
from greenroom.context import Context, context_parameter, with_context
from greenroom.core.addresses import digest
from greenroom.core.codec import Codec
from greenroom.core.frame import Frame
from greenroom.core.functions import call_anywhere, hints_of
from greenroom.core.placement import Definition
from greenroom.core.steps.identity import Program
from greenroom.jobs.definition import function_digest, named_by
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import HostError, InvalidInput

Scores = dict[str, float]
_LONGEST_LABEL = 100


def scores_job(job_id: str) -> str:
    """The job that holds the runs which score another."""
    return f"{job_id}.scores"


class Scorer(Runnable[str, Scores]):
    """The root of scoring runs. It is lent each row, so that a job that is followed need not store its rows."""

    kind = "node"
    request_codec: Codec[str] = Codec(str)
    reply_codec: Codec[Scores] = Codec(Scores)

    def __init__(self, score: Callable[..., Any], scored: Runnable[Any, Any]) -> None:
        if not callable(score):
            raise InvalidInput("score is a function of a row and its result: score=lambda row, result: ...")
        super().__init__("score")
        self._score, self.scored, self.digest = score, scored, function_digest(score)
        self._context, self._program = context_parameter(hints_of(score)), Program(self, None)
        # By the tenant and id of its scoring run, the row and the result of each sample that is being scored.
        self.lent: dict[tuple[str, str], tuple[Any, Any]] = {}

    def name_for(self, run_id: str, row: Any, output: Any) -> str:
        """A score is used again only for the same function, sample, row and output."""
        given = {"score": self.digest, "run": run_id, "row": row, "output": output}
        return (self._program.identify(self.name, given, Redactor()).digest or b"").hex()

    def parts(self) -> Iterable[Definition]:
        return [each for each in named_by(self._score) if isinstance(each, Runnable)]

    def redaction_rules(self) -> Iterable[Callable[[str], str]]:
        return self.scored.redactor.rules

    async def serve(self, request: str, frame: Frame) -> Scores:
        if (lent := self.lent.get((frame.env.run.tenant, frame.env.run.run_id))) is None:
            raise HostError(f"Only its job can score {request}. Run the job again.")
        given = await call_anywhere(with_context(self._score, self._context, lent, Context(frame)))
        named = given if isinstance(given, Mapping) else {"score": given}
        if not named:
            raise InvalidInput("score returned an empty dict. Return a number, a bool or a dict of them.")
        return {str(name): _number(value) for name, value in named.items()}


def _number(value: Any) -> float:
    # NumPy's bool is no number.
    plain = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(plain, Real | Decimal) or not math.isfinite(plain):
        raise InvalidInput(f"score returned {value!r:.60}. Return a finite number, a bool or a dict of them.")
    return float(plain)


def labels_of(fields: Mapping[str, Any], redactor: Redactor) -> dict[str, str]:
    """The columns that a report can group by: those with a single value."""
    single = {name: value for name, value in fields.items() if not isinstance(value, Mapping | list | tuple | bytes)}
    texts = {str(name): "" if value is None else str(value) for name, value in single.items()}
    return {name: _label(redactor.text(text)) for name, text in texts.items()}


def _label(text: str) -> str:
    """A long value is known by its start and a digest, so that two which begin alike are still two groups."""
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 10]}… {digest(text, size=4).hex()}"
