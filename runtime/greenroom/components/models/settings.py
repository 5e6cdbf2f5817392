"""Refusing, where a model is defined, the settings that no request could carry."""

from collections.abc import Mapping
from typing import Any

from greenroom.components.models.request_json import dump
from greenroom.schema.errors import DefinitionError, ModelError


def check_settings(model: str, max_tokens: int | None, options: Mapping[str, Any], reserved: Mapping[str, str]) -> None:
    """`reserved` says, for each field that the model writes itself, what to do instead."""
    if not isinstance(model, str) or not model.strip():
        raise DefinitionError(f"A model needs the name that its server knows it by, not {model!r}.")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise DefinitionError("max_tokens is a whole number, 1 or more, or None for the server's limit.")
    for name, instead in reserved.items():
        if name in options:
            raise DefinitionError(f"options cannot set {name!r}. {instead}")
    try:
        dump(options)
    except ModelError as error:
        raise DefinitionError(str(error)) from None
