"""What the exit code says."""

from enum import IntEnum


class ExitCode(IntEnum):
    COMPLETED = 0
    FAILED = 1
    REFUSED = 2
    PAUSED = 3
    CANCELLED = 4
    INTERRUPTED = 130
