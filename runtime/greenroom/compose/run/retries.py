"""A node's retries and timeout."""

import asyncio
from dataclasses import dataclass
from typing import Any

from greenroom.core.steps.step import Step
from greenroom.core.streams.pipes import StreamRestarted
from greenroom.schema.errors import GreenroomError, LimitReached

RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 0.1, 10.0


@dataclass(frozen=True, slots=True)
class RetryOptions:
    retries: int = 0
    timeout: float | None = None

    async def perform(self, step: Step[Any]) -> Any:
        """Perform the step through restarts of its input, failures and timeouts."""
        tries_left, again, delay = self.retries, False, RETRY_DELAY_SECONDS
        while True:
            try:
                async with asyncio.timeout(self.timeout):
                    return await step.perform(retry=again)
            except TimeoutError:
                if step.effect == "once" and step.frame.env.journal:
                    # The outcome is lost, so the next `perform` asks a person.
                    continue
                error = LimitReached(f"{step.frame.address} took more than its timeout of {self.timeout} s.")
                _raise_unless_repeatable(step, error, 0 if step.effect == "once" else tries_left)
                tries_left -= 1
            except GreenroomError as failure:
                # A restart of its input is no fault of the step's, and costs it no try.
                free = isinstance(failure, StreamRestarted) and step.effect != "once"
                _raise_unless_repeatable(step, failure, tries_left + free)
                if not free:
                    await asyncio.sleep(delay)
                    tries_left, delay = tries_left - 1, min(delay * 2, MAX_RETRY_DELAY_SECONDS)
            again = True
            if step.outlet:
                step.outlet.void()


def _raise_unless_repeatable(step: Step[Any], error: GreenroomError, tries_left: int) -> None:
    if tries_left and step.would_repeat:
        error.add_note(
            f"{step.frame.address} was not tried again, as that would repeat work inside it that is not idempotent. "
            "Under a Runner, a new try keeps what has finished."
        )
    if not tries_left or step.would_repeat:
        raise error


ONE_TRY = RetryOptions()
