"""Garbage collection, tuned for an actor's process."""

import gc

YOUNG_OBJECTS = 10_000


def collect_less_often() -> None:
    """Runs make many short-lived objects and few cycles, and what start-up made is there to stay."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
