"""The limits that a user sets on a model endpoint."""

from dataclasses import astuple, dataclass

from greenroom.schema.errors import DefinitionError


@dataclass(frozen=True, slots=True, kw_only=True)
class RateLimit:
    """Bounds on one model at one URL, across all of a Runner's actors. None is no bound."""

    concurrent: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None

    def __post_init__(self) -> None:
        if not all(each is None or (type(each) is int and 0 < each < 2**63) for each in astuple(self)):
            raise DefinitionError("Each rate limit is a whole number, 1 or more, or None for no bound.")
