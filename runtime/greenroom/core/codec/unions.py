"""Refusing a union of classes that look alike, where data comes from a model or a person."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import combinations
from types import UnionType
from typing import Annotated, Any, NewType, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, BaseModel, BeforeValidator, PlainValidator, Tag, WrapValidator
from typing_extensions import ReadOnly, is_typeddict

from greenroom.schema.errors import DefinitionError

_CHOOSERS = Tag, AfterValidator, BeforeValidator, PlainValidator, WrapValidator


def require_distinct(annotation: Any, seen: list[Any] | None = None) -> None:
    """Such data has no class, so only its shape can say which member of a union it is."""
    options, seen = list(_options(annotation)), seen or []
    chosen = any(isinstance(option, _CHOOSERS) for option in options)
    classes = [cls for cls in options if isinstance(cls, type) and (is_dataclass(cls) or issubclass(cls, BaseModel))]
    for first, second in combinations(() if chosen else classes, 2):
        if first is not second and _shape(first) == _shape(second) and not _has_checks(first):
            raise DefinitionError(
                f"{first.__name__} and {second.__name__} have the same fields, so either would be read as "
                f"{first.__name__}. Give each a field such as kind: Literal[...]."
            )
    for option in options:
        if isinstance(kind := get_origin(option) or option, type) and option not in seen and not _has_checks(kind):
            seen.append(option)
            for part in (*get_args(option), *(hint for hint, _ in _shape(kind).values())):
                require_distinct(part, seen)


def _shape(kind: type) -> dict[str, tuple[Any, Any]]:
    """Each field's annotation and alias."""
    if declared := getattr(kind, "__pydantic_fields__", None):
        return {name: (field.rebuild_annotation(), field.validation_alias) for name, field in declared.items()}
    if is_dataclass(kind) or is_typeddict(kind) or hasattr(kind, "_fields"):
        with suppress(NameError, TypeError):
            return {name: (hint, None) for name, hint in get_type_hints(kind, include_extras=True).items()}
    return {}


def _has_checks(kind: Any) -> bool:
    """Whether code of its own may turn data away, or pick the classes of its fields."""
    decorators = getattr(kind, "__pydantic_decorators__", None)
    if decorators and (decorators.field_validators or decorators.model_validators):
        return True
    hook = getattr(kind, "__post_init__", None) or getattr(kind, "model_post_init", None)
    return hook is not None and not hook.__module__.startswith("pydantic.")


def _options(hint: Any) -> Iterator[Any]:
    """The members of a union, and what they are annotated with."""
    if get_origin(hint) in (Union, UnionType, Annotated, Required, NotRequired, ReadOnly):
        for member in get_args(hint):
            yield from _options(member)
    elif isinstance(hint, NewType):
        yield from _options(hint.__supertype__)
    elif type(hint).__name__ == "TypeAliasType":
        yield from _options(hint.__value__)
    else:
        yield hint
