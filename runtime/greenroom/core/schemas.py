"""Checking data against a JSON Schema."""

from collections.abc import Mapping
from typing import Any


def violation(schema: Mapping[str, Any], data: Any) -> str | None:
    """What is most wrong with the data, if anything is."""
    # Imported late: most actors never need it, and it slows their start.
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from referencing import Registry

    # An empty registry keeps a schema's remote references from being fetched.
    validator = Draft202012Validator(dict(schema), registry=Registry(), format_checker=FormatChecker(["date", "uuid"]))
    problem = best_match(validator.iter_errors(data))
    return problem and f"{problem.json_path}: {problem.message[:300]}"
