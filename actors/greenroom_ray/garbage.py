"""Garbage collection, tuned for an actor's process."""

import gc

# A worker's busy runs hold tens of thousands of objects at once, which a lower threshold would walk again and again.
WORKER_THRESHOLD = 50_000
# A finished tree of runs stays in the Runner actor, with its workspace, until the next collection.
RUNNER_THRESHOLD = 10_000


def collect_less_often(threshold: int) -> None:
    """Runs make many short-lived objects and few cycles, and what start-up made is there to stay."""
    gc.freeze()
    gc.set_threshold(threshold)
