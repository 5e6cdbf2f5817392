"""Refusing a mistaken option where it is given. Left alone, it would be ignored, or fail far from its cause."""

from collections.abc import Collection, Mapping
from math import isfinite

from greenroom.schema.errors import DefinitionError, GreenroomError

Refusal = type[GreenroomError]
# The most that a store can count.
_MAX_WHOLE = (1 << 63) - 1


def require_known(
    owner: str, options: Mapping[str, object], known: Collection[str], error: Refusal = DefinitionError
) -> None:
    if unknown := options.keys() - known:
        raise error(f"{owner} has no option {min(unknown)!r}. Its options: {', '.join(known)}.")


def require_whole(what: str, number: object, least: int, error: Refusal = DefinitionError) -> None:
    if type(number) is not int or not least <= number <= _MAX_WHOLE:
        raise error(f"{what} is a whole number, {least} or more.")


def require_seconds(what: str, seconds: object, error: Refusal = DefinitionError) -> None:
    """None stands for no bound."""
    if seconds is not None and not (isinstance(seconds, int | float) and isfinite(seconds) and seconds >= 0):
        raise error(f"{what} is a number of seconds, or None for no bound.")
