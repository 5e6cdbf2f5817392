"""Checking data against a JSON Schema."""

from collections.abc import Mapping
from typing import Any


def violation(schema: Mapping[str, Any], data: Any) -> str | None:
    """What is most wrong with the data, if anything is."""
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
