"""A node's retries and timeout."""

import asyncio
from dataclasses import dataclass
from typing import Any

from greenroom.core.pipes import StreamRestarted
from greenroom.core.steps import Step
from greenroom.schema.errors import GreenroomError, LimitReached

RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 0.1, 10.0


@dataclass(frozen=True, slots=True)
class Tries:
    retries: int = 0
    timeout: float | None = None

    async def perform(self, step: Step[Any]) -> Any:
        """Perform the step through restarts of its input, failures and timeouts."""
        tries_left, again, delay = self.retries, False, RETRY_DELAY_SECONDS
        while True:
            try:
                async with asyncio.timeout(self.timeout):
                    return await step.perform(retry=again)
            except StreamRestarted:
                pass
            except TimeoutError:
                if step.effect == "once" and step.frame.env.journal:
                    # The outcome is lost, so the next `perform` asks a person.
                    continue
                if not tries_left or step.effect == "once":
                    raise LimitReached(
                        f"{step.frame.address} took more than its timeout of {self.timeout} s."
                    ) from None
                tries_left -= 1
            except GreenroomError:
                if not tries_left:
                    raise
                await asyncio.sleep(delay)
                tries_left, delay = tries_left - 1, min(delay * 2, MAX_RETRY_DELAY_SECONDS)
            again = True
            if step.outlet:
                step.outlet.void()


ONE_TRY = Tries()
