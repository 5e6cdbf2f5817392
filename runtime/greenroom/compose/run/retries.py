"""A node's retries and timeout."""

import asyncio
from dataclasses import dataclass
from typing import Any

from greenroom.core.steps.step import Outcome, Step
from greenroom.core.streams import StreamRestarted
from greenroom.schema.errors import GreenroomError, LimitReached

RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 0.1, 10.0


@dataclass(frozen=True, slots=True)
class RetryOptions:
    """How often a node is tried again, and how long each try may take."""

    retries: int = 0
    timeout: float | None = None

    async def run(self, step: Step[Any]) -> Outcome[Any]:
        """Run the step through restarts of its input, failures and timeouts."""
        tries_left, again, delay = self.retries, False, RETRY_DELAY_SECONDS
        while True:
            try:
                async with asyncio.timeout(self.timeout):
                    return await step.run(retry=again)
            except TimeoutError:
                if step.effect == "once" and step.frame.env.journal.durable:
                    # The outcome is lost, so the next `run` asks a person.
                    continue
                if step.effect == "once" or not tries_left:
                    late = f"{step.frame.address} took more than its timeout of {self.timeout} s."
                    raise LimitReached(late) from None
                tries_left -= 1
            except GreenroomError as failure:
                # A restart of its input is no fault of the step's, and costs it no try.
                if not isinstance(failure, StreamRestarted) or step.effect == "once":
                    if not tries_left:
                        raise
                    await asyncio.sleep(delay)
                    tries_left, delay = tries_left - 1, min(delay * 2, MAX_RETRY_DELAY_SECONDS)
            again = True
            if step.outlet:
                step.outlet.void()


ONE_TRY = RetryOptions()
