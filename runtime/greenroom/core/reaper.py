"""Ending the processes that this one started, however it dies.

A marker in the environment identifies them even after they have left the process tree. A shell, which costs
next to nothing, waits for this process's end of a pipe to close and then runs this file.
"""

import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache

import psutil

# The outer shell exits at once, so the waiting one is nobody's child to clean up.
_WAIT_THEN_RUN = 'exec 3<&0; (read _; exec "$@") <&3 &'
_FAMILY = "GREENROOM_FAMILY_"
# A process that is stuck in the kernel outlasts a kill.
_GIVE_UP_SECONDS = 10


class Reaper:
    """Put `marker` in the environment of what it should end. It also ends the process group `group`."""

    def __init__(self, group: int = 0) -> None:
        self.marker = _FAMILY + secrets.token_hex(8)
        read_end, write_end = os.pipe()
        self._pipe = os.fdopen(write_end, "wb", buffering=0)
        os.register_at_fork(after_in_child=self._pipe.close)
        reaping = sys.executable, "-P", __file__, self.marker, str(group), str(os.getsid(0))
        subprocess.run(
            ["sh", "-c", _WAIT_THEN_RUN, "sh", *reaping],
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if not name.startswith(_FAMILY)},
            cwd="/",
            start_new_session=True,
            check=True,
        )
        os.close(read_end)

    def release(self) -> None:
        self._pipe.close()


def family_markers() -> dict[str, str]:
    """Variables for a child, by which it is ended when this process dies, or the actor or cluster around it."""
    inherited = [name for name in os.environ if name.startswith(_FAMILY)]
    return dict.fromkeys([*inherited, _own_reaper().marker], "1")


@cache
def _own_reaper() -> Reaper:
    return Reaper()


def reap(marker: str, group: int, own_session: int | None = None) -> None:
    own_session = os.getsid(0) if own_session is None else own_session
    give_up_at = time.monotonic() + _GIVE_UP_SECONDS
    while family := [each for each in psutil.process_iter() if _belongs(each, marker, group)]:
        for member in [member for process in family for member in (*descendants(process.pid), process)]:
            # An orphan that has cleared its environment is known only by its group. That is the family's if a member
            # leads it, or if it is in a session which one of them started, and whose leader may have died.
            with suppress(OSError):
                theirs = os.getpgid(member.pid)
                if (theirs == member.pid or os.getsid(member.pid) != own_session) and theirs != os.getpgrp():
                    os.killpg(theirs, signal.SIGKILL)
            with suppress(psutil.Error):
                member.kill()
        if time.monotonic() > give_up_at:
            return
        psutil.wait_procs(family, timeout=0.1)


def descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _belongs(process: psutil.Process, marker: str, group: int) -> bool:
    with suppress(psutil.Error, OSError):
        alive = process.status() != psutil.STATUS_ZOMBIE
        return alive and (marker in process.environ() or 0 < group == os.getpgid(process.pid))
    return False


if __name__ == "__main__":
    reap(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
