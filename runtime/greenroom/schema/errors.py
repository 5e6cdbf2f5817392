"""Greenroom's errors, and the form in which any error is stored or crosses between processes."""

import traceback
from dataclasses import dataclass
from typing import ClassVar, Self


class GreenroomError(Exception):
    """`code` is the stable name under which an error is stored and reported."""

    code: ClassVar[str] = "error"
    _by_code: ClassVar[dict[str, type["GreenroomError"]]] = {}

    def __init_subclass__(cls, code: str | None = None) -> None:
        if code is not None:
            cls.code = code
            cls._by_code[code] = cls


class DefinitionError(GreenroomError, code="definition"):
    """An agent, tool or graph is put together in a way that cannot run."""


class InvalidInput(GreenroomError, code="invalid_input"):
    """An argument was refused, and nothing changed."""


class InvalidAnswer(InvalidInput, code="invalid_answer"):
    """An answer names no open interrupt, or does not fit it."""


class FileError(GreenroomError, code="file"):
    """A file could not be read or changed, and nothing changed."""


class FileMissing(FileError, FileNotFoundError, code="file_missing"):
    pass


class UnstorableValue(GreenroomError, code="unstorable"):
    """A value is too large, too deep, not data, or would not be read back as it is."""


class RunNotFound(GreenroomError, code="not_found"):
    """This tenant has no run with that id."""


class Conflict(GreenroomError, code="conflict"):
    """The request contradicts what is already on record."""


class SessionBusy(Conflict, code="session_busy"):
    """Another run holds the session."""


class Misfit(GreenroomError, code="misfit"):
    """What a run stored does not fit the code that is resuming it."""


class NeedsRunner(GreenroomError, code="needs_runner"):
    """Something paused outside a Runner, where no answer can reach it."""


class StoreError(GreenroomError, code="store"):
    """The store cannot be opened, read or written."""


class HostError(GreenroomError, code="host"):
    """An actor cannot be started, or keeps dying."""


class ModelError(GreenroomError, code="model"):
    """A model call failed, after any retries."""

    # False if the fault is known to lie with the server or the settings.
    blames_request = True


class ModelUnavailable(ModelError, code="model_unavailable"):
    """No request would succeed: the key, URL or model name is wrong, or the server is down."""

    blames_request = False


class ContextOverflow(ModelError, code="context_overflow"):
    """The prompt is too long for the model. `window` is the most tokens that it takes, if the provider said."""

    def __init__(self, message: str, window: int | None = None) -> None:
        super().__init__(message)
        self.window = window


class ReplyLost(GreenroomError, code="reply_lost"):
    """A request that has effects may have been acted on. It is no ModelError, so that nothing retries it."""


class LimitReached(GreenroomError, code="limit"):
    """A bound on iterations, steps or spending stopped the work."""


class BudgetSpent(LimitReached, code="job_budget"):
    """A job's budget had no room for one of its rows' calls."""


class StepFailed(GreenroomError, code="step_failed"):
    """User code raised. A replay cannot rebuild that exception, so the first run raises this too."""


class JobHalted(GreenroomError, code="job_halted"):
    """Every row was failing alike, or the budget is spent. Fix the cause, and map the same rows again."""


class Expired(GreenroomError, code="expired"):
    """No answer or message came in time."""


class RunPaused(GreenroomError, code="paused"):
    """The run has no output yet because it waits for an answer."""


class RunCancelled(GreenroomError, code="cancelled"):
    """The run was cancelled."""


class DeadlinePassed(RunCancelled, code="deadline"):
    """The run was cancelled because its time ran out."""


@dataclass(frozen=True, slots=True)
class Failure:
    """An error as data. `code` is that of a GreenroomError; `address` is the step that raised it."""

    code: str
    message: str
    address: str = ""
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException, address: str = "") -> "Failure":
        if isinstance(known := getattr(error, "_failure", None), Failure):
            return known
        if isinstance(error, GreenroomError):
            return cls(error.code, str(error), address)
        trace = "".join(traceback.format_exception(error))
        return cls(StepFailed.code, f"{type(error).__name__}: {error}", address, trace)

    @classmethod
    def cancelled(cls, reason: str) -> Self:
        return cls(RunCancelled.code, reason)

    def exception(self) -> GreenroomError:
        error = GreenroomError._by_code.get(self.code, GreenroomError)(self.message)
        vars(error)["_failure"] = self
        if self.address:
            error.add_note(f"at {self.address}")
        if self.traceback:
            error.add_note(self.traceback.rstrip())
        return error

    def __str__(self) -> str:
        return self.message
