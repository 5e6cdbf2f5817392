"""Refusing a mistaken option or answer where it is given, before it is ignored or fails far from its cause."""

from collections.abc import Collection, Mapping
from math import isfinite
from typing import Any

from greenroom.schema.errors import DefinitionError, GreenroomError, InvalidInput

Refusal = type[GreenroomError]
MAX_NAME_LENGTH = 256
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


def require_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InvalidInput(f"{what} must be text of 1 to {MAX_NAME_LENGTH} printable characters.")


def check_names(*, tenant: str, **optional: str | None) -> None:
    require_name("tenant", tenant)
    for label, name in optional.items():
        if name is not None:
            require_name(label, name)


def violation(schema: Mapping[str, Any], data: Any) -> str | None:
    """What is most wrong with the data, if anything is. `schema` is a JSON Schema."""
    # Imported late: most actors never need it, and it slows their start.
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry

    draft = validator_for(schema, default=Draft202012Validator)
    # An empty registry keeps a schema's remote references from being fetched.
    validator = draft(dict(schema), registry=Registry(), format_checker=FormatChecker(["date", "uuid"]))
    try:
        problem = best_match(validator.iter_errors(data))
    except Exception:
        # A server's schema may use what Python lacks, such as \p{L} in a pattern. That server checks the data too.
        return None
    return problem and f"{problem.json_path}: {problem.message[:300]}"
