"""Ending the processes that this one started, however it dies.

A marker in the environment identifies them even after they have left the process tree. A shell, which costs
next to nothing, waits for this process's end of a pipe to close and then runs this file.
"""

import os
import secrets
import subprocess
import sys
from contextlib import suppress

import psutil

# The outer shell exits at once, so the waiting one is nobody's child to clean up.
_WAIT_THEN_RUN = 'exec 3<&0; (read _; exec "$@") <&3 &'


class Reaper:
    """Put `marker` in the environment of what it should end. It also ends the process group `group`."""

    def __init__(self, group: int = 0) -> None:
        self.marker = f"GREENROOM_FAMILY_{secrets.token_hex(8)}"
        read_end, write_end = os.pipe()
        self._pipe = os.fdopen(write_end, "wb", buffering=0)
        os.register_at_fork(after_in_child=self._pipe.close)
        subprocess.run(
            ["sh", "-c", _WAIT_THEN_RUN, "sh", sys.executable, "-P", __file__, self.marker, str(group)],
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if not name.startswith("GREENROOM_FAMILY_")},
            cwd="/",
            start_new_session=True,
            check=True,
        )
        os.close(read_end)

    def release(self) -> None:
        self._pipe.close()


def reap(marker: str, group: int) -> None:
    while family := [each for each in psutil.process_iter() if _belongs(each, marker, group)]:
        for process in family:
            with suppress(psutil.Error):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
        psutil.wait_procs(family, timeout=0.1)


def _belongs(process: psutil.Process, marker: str, group: int) -> bool:
    with suppress(psutil.Error, OSError):
        alive = process.status() != psutil.STATUS_ZOMBIE
        return alive and (marker in process.environ() or 0 < group == os.getpgid(process.pid))
    return False


if __name__ == "__main__":
    reap(sys.argv[1], int(sys.argv[2]))
