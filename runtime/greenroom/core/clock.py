"""The time by which waits, expiries and deadlines fall due. Call it as `clock.now()`, so that a test can move it."""

import time
from collections.abc import Callable

now: Callable[[], float] = time.time
