"""How far a job has come: a live bar on a terminal, and otherwise a line now and then."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from greenroom.cli.screen import Screen
from greenroom.cli.wording import counted, span
from greenroom.runner.client.job import JobProgress
from greenroom.runner.client.job_results import JobSummary

SAMPLE_SECONDS = 0.25
RATE_SAMPLES = 240
PLAIN_LINE_SECONDS = 10.0


def tally(progress: JobProgress) -> str:
    counts = {"failed": progress.failed, "paused": progress.paused, "unscored": progress.unscored}
    counts["from earlier"] = progress.reused
    others = [f"{count:,} {label}" for label, count in counts.items() if count]
    others += [counted(progress.tokens, "token")] if progress.tokens else []
    return " · ".join([f"{progress.completed:,} completed", *others])


def standing(job: JobSummary) -> str:
    counts = [f"{count:,} {status}" for status, count in job.counts.items()]
    counts += [f"{job.to_score:,} to score"] if job.to_score else []
    return " · ".join(counts) + ("" if job.total is None else f" of {job.total:,}") + f" ({job.state})"


class _Gauge:
    def __init__(self, progress: JobProgress, total: int) -> None:
        self._progress, self._total = progress, total
        self._samples = deque[tuple[float, int]](maxlen=RATE_SAMPLES)

    @property
    def _settled(self) -> int:
        return self._progress.completed + self._progress.failed + self._progress.paused

    def sample(self) -> None:
        # Rows that come from the store say nothing of how long the rest will take.
        self._samples.append((time.monotonic(), self._settled - self._progress.reused))

    def line(self) -> str:
        parts = [f"{self._settled:,}/{self._total:,} rows", f"{self._progress.running:,} running"]
        parts.append(tally(self._progress))
        (began, before), (now, after) = self._samples[0], self._samples[-1]
        if after > before:
            rate = (after - before) / (now - began)
            parts += [f"{rate:,.{1 if rate >= 1 else 3}f} rows/s", f"{span((self._total - self._settled) / rate)} left"]
        return " · ".join(parts)

    def picture(self) -> Group:
        return Group(ProgressBar(self._total, self._settled, width=60), Text("\n" + self.line(), no_wrap=False))


@contextmanager
def showing(screen: Screen, progress: JobProgress, total: int) -> Iterator[None]:
    gauge = _Gauge(progress, total)
    live = Live(console=screen.notes, auto_refresh=False, transient=True) if screen.animated else None

    async def follow() -> None:
        next_line = time.monotonic() + PLAIN_LINE_SECONDS
        while True:
            gauge.sample()
            if live:
                live.update(gauge.picture(), refresh=True)
            elif time.monotonic() >= next_line and not screen.as_json:
                screen.note(gauge.line())
                next_line = time.monotonic() + PLAIN_LINE_SECONDS
            await asyncio.sleep(SAMPLE_SECONDS)

    with live or nullcontext():
        following = asyncio.create_task(follow())
        try:
            yield
        finally:
            following.cancel()
