"""What a store keeps about a job, apart from its runs."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from greenroom.schema.errors import Failure
from greenroom.schema.events import RunStatus
from greenroom.schema.usage import Limits

# The keeper of a job that has been left to the workers.
WORKERS = "*"
# How far a job's latest submission got: part of the way, to its limit, or to the end of its rows.
Reached = Literal["open", "limit", "ended"]


@dataclass(frozen=True, slots=True)
class JobSettings:
    """The options of a job's latest submission that other processes need. `samples` is the most it has had."""

    samples: int = 1
    kept: list[str] = field(default_factory=list)
    text_output: bool = False
    scored: bool = False
    retry_failed: bool = False
    reuse: str | None = None
    budget: Limits | None = None


@dataclass(frozen=True, slots=True)
class StoredJob:
    """A job, as its latest `submission` described it. `definition` and `scorer` are digests of code.

    Its rows are claimed while its `keeper` is a live owner or WORKERS, and it has no `halt`.
    `payer` is the job whose budget it spends, if any. `total` and `refused` count samples.
    """

    tenant: str
    job_id: str
    submission: str | None = None
    keeper: str | None = None
    root: str | None = None
    definition: str | None = None
    scorer: str | None = None
    concurrency: int | None = None
    payer: str | None = None
    total: int | None = None
    reached: Reached = "open"
    settings: JobSettings = field(default_factory=JobSettings)
    halt: Failure | None = None
    refused: int = 0

    @property
    def holds_scores(self) -> bool:
        """Whether its runs score another job. Those are started by name, so it has no root to be claimed for."""
        return self.submission is not None and self.root is None


@dataclass(frozen=True, slots=True)
class JobActivity:
    """How a job's runs stand. One with work to do and no live owner counts as queued.

    `to_score` samples wait for a worker's scorer. The job is `attended` while the process that submits it is alive,
    and `served` while a worker has its program.
    """

    counts: dict[RunStatus, int]
    to_score: int
    attended: bool
    served: bool


@dataclass(frozen=True, slots=True)
class SampleInfo:
    """Which sample of which row a run is. `details` has its `place`, its kept `columns`, and a `row` to score.

    `labels` are the short columns that a report groups by.
    """

    key: str
    number: int
    sample: int
    details: dict[str, Any]
    labels: dict[str, str] | None = None


class SampleMark(NamedTuple):
    """The little about a sample that can be read for a whole job at once. `run` is its run's key."""

    run: int
    run_id: str
    number: int
    sample: int
    status: RunStatus
    updated_at: float
    scorer_failed: bool


@dataclass(frozen=True, slots=True)
class Grade:
    """A sample's scores, or why it has none."""

    scores: dict[str, float] = field(default_factory=dict)
    error: Failure | None = None


class Charge(NamedTuple):
    """An amount of each thing that a budget can bound."""

    model_calls: int = 0
    tool_calls: int = 0
    tokens: int = 0
    picodollars: int = 0


@dataclass(frozen=True, slots=True)
class BudgetUse:
    """What one holder, and all others, have spent or reserved of a job's budget.

    While `others_busy`, one of those has a call in progress, which may give part of its reservation back.
    """

    budget: Limits | None
    own: Charge
    others: Charge
    others_busy: bool
