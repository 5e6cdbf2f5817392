"""Which faults happen, and in what order. The seed fixes that, but not the instant at which each one lands."""

from dataclasses import dataclass
from itertools import cycle, islice
from random import Random
from typing import Literal

Target = Literal["Runner", "Agent", "ToolsNode", "ToolWorker", "driver", "node"]
Blow = Literal["kill", "short freeze", "long freeze"]
ACTORS: tuple[Target, ...] = ("Runner", "Agent", "ToolsNode", "ToolWorker")
TARGETS: tuple[Target, ...] = (*ACTORS, "driver", "node")


@dataclass(frozen=True)
class Fault:
    blow: Blow
    target: Target

    def seconds(self, random: Random) -> float:
        """A long freeze outlasts the 12 s lease, and on a worker the 20 s of silence after which it is replaced."""
        if self.blow == "short freeze":
            return random.uniform(0.5, 3)
        return random.choice([15, 24]) if self.target in ("Runner", "driver") else 24


@dataclass(frozen=True)
class Landed:
    """`driver` is the pid of the driver whose work was hit."""

    fault: Fault
    at: float
    pids: tuple[int, ...]
    driver: str


# A short trial takes only the start of the deck.
_DECK = [
    *(Fault("kill", target) for target in TARGETS),
    Fault("long freeze", "Runner"),
    *(Fault("kill", target) for target in ACTORS[:3]),
    *(Fault("short freeze", target) for target in TARGETS),
    *(Fault("long freeze", target) for target in TARGETS[1:]),
    Fault("kill", "driver"),
    Fault("kill", "node"),
    *islice(cycle(Fault("kill", target) for target in ACTORS), 27),
]


def deal(start: int, stop: int, random: Random) -> list[Fault]:
    faults = list(islice(cycle(_DECK), start, stop))
    random.shuffle(faults)
    return faults
