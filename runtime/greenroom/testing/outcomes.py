"""What a run came to, and how that differs from what it should have come to."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

from greenroom.runner.client.run import Result
from greenroom.runner.runner import Runner
from greenroom.schema.errors import Failure, ModelError
from greenroom.schema.messages import Message
from greenroom.testing.api_rules import check_pairing


@dataclass(frozen=True)
class Outcome:
    """All that a run leaves behind in Greenroom. `output` is None unless it completed."""

    status: str
    output: Any
    error: Failure | None
    history: list[Message]
    files: dict[str, str | bytes]

    @classmethod
    async def of(cls, runner: Runner, result: Result[Any]) -> Self:
        output = result.output if result.status == "completed" else None
        history, files = await runner.messages(result.run_id), await runner.files(result.run_id)
        return cls(result.status, output, result.error, history, files)

    @property
    def ending(self) -> str:
        return f"{self.status} ({self.error.code})" if self.error else self.status

    def flaws(self) -> Iterator[str]:
        """What is wrong whatever was expected."""
        try:
            check_pairing(self.history)
        except ModelError as error:
            yield f"invalid history: {error}"

    def differences(self, expected: Self) -> Iterator[str]:
        if self.ending != expected.ending:
            reason = f" {self.error.message}" if self.error else ""
            yield f"wrong ending: {self.ending}, not {expected.ending}.{reason}"
            return
        if self.output != expected.output:
            yield f"wrong output: {self.output!r}, not {expected.output!r}"
        for number, (message, wanted) in enumerate(zip_longest(self.history, expected.history), 1):
            if message != wanted:
                yield f"wrong history: message {number} is {_gist(message, wanted)}, not {_gist(wanted, message)}"
                break
        for path in sorted(self.files.keys() | expected.files.keys()):
            if self.files.get(path) != expected.files.get(path):
                yield f"wrong file: {path} holds {self.files.get(path)!r}, not {expected.files.get(path)!r}"


def _gist(message: Message | None, other: Message | None) -> str:
    """What a message says, or the whole of it if the other says the same."""

    def words(message: Message) -> str:
        calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
        said = filter(None, [message.text, *calls, *(result.text for result in message.tool_results)])
        return f"{message.role} {' | '.join(said)!r}"

    if message is None:
        return "absent"
    return repr(message) if other and words(other) == words(message) else words(message)


def effect_differences(happened: Iterable[str], expected: Iterable[str], *, finished: bool) -> Iterator[str]:
    """Each expected effect happens once, in any order. A run that has not `finished` may still lack some."""
    counts, wanted = Counter(happened), dict.fromkeys(expected)
    for effect, count in counts.items():
        if effect not in wanted:
            yield f"unexpected effect: {effect}"
        elif count > 1:
            yield f"repeated effect: {effect} happened {count} times"
    if finished:
        yield from (f"missing effect: {effect}" for effect in wanted if effect not in counts)
