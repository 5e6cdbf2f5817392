"""What a value loses by being stored and read back, though its declared type promises to keep it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Annotated, Any, NewType, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, PlainSerializer, WrapSerializer
from typing_extensions import is_typeddict

_SERIALIZERS = PlainSerializer, WrapSerializer


def equal(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except (TypeError, ValueError):
        # Arrays compare by element.
        return False


def losses(value: Any, loaded: Any, hints: Iterable[Any], place: str, serialized: bool = False) -> Iterator[str]:
    """Each as a sentence and its mend. `serialized` says that a serializer of the user's has written this part."""
    if equal(value, loaded):
        return
    options = [option for hint in hints for option in _options(hint)]
    serialized |= any(isinstance(each, _SERIALIZERS) for each in options)
    inner = [argument for option in options for argument in get_args(option)]
    if isinstance(value, Mapping) and isinstance(loaded, Mapping):
        keyed = [_hints(each) for each in options if is_typeddict(get_origin(each) or each)]
        for key in value.keys() & loaded.keys():
            own = [each[key] for each in keyed if key in each]
            yield from losses(value[key], loaded[key], own or inner, f"{place}[...]", serialized)
    elif isinstance(value, list | tuple) and isinstance(loaded, list | tuple):
        for item, loaded_item in zip(value, loaded, strict=False):
            yield from losses(item, loaded_item, inner, f"{place}[...]", serialized)
    elif type(value) is type(loaded) and _has_fields(value):
        yield from _field_losses(value, loaded, place, serialized)
    elif _has_fields(loaded) and _has_fields(value):
        yield _mistaken(value, loaded, place, "Declare each class, and give it a field such as kind: Literal[...]")
    elif Any not in options and any((get_origin(each) or each) in type(value).__mro__[:-1] for each in options):
        if type(value) is not type(loaded):
            yield _mistaken(value, loaded, place, "Declare only one of the two types there")
        elif serialized and equal(value, value):
            yield f"{place} would come back changed by its serializer. Give that when_used='json'."


def _field_losses(value: Any, loaded: Any, place: str, serialized: bool) -> Iterator[str]:
    declared = getattr(type(value), "__pydantic_fields__", {})
    hints = {name: each.rebuild_annotation() for name, each in declared.items()} or _hints(type(value))
    written = _with_serializers(type(value))
    for name in declared or [each.name for each in fields(value)]:
        before, after, at = getattr(value, name, None), getattr(loaded, name, None), f"{place}.{name}"
        if not (name in declared and declared[name].exclude):
            yield from losses(before, after, [hints.get(name, Any)], at, serialized or bool(written & {name, "*"}))
        elif name in getattr(value, "model_fields_set", declared) and not equal(before, after):
            yield f"{at} has exclude=True, so it would come back as its default. Remove that, or leave the field unset."


def _with_serializers(kind: type) -> set[str]:
    """The names of the fields, or "*" for all."""
    decorators = getattr(kind, "__pydantic_decorators__", None)
    if decorators is None:
        return set()
    named = {name for each in decorators.field_serializers.values() for name in each.info.fields}
    return {"*"} if decorators.model_serializers else named


def _mistaken(value: object, loaded: object, place: str, mend: str) -> str:
    return f"{place} would come back as {type(loaded).__name__}, not {type(value).__name__}. {mend}."


def _has_fields(value: object) -> bool:
    return isinstance(value, BaseModel) or is_dataclass(value)


def _hints(kind: Any) -> dict[str, Any]:
    with suppress(NameError):
        return get_type_hints(get_origin(kind) or kind)
    return {}


def _options(hint: Any) -> Iterator[Any]:
    """The members of a union, and what they are annotated with."""
    if get_origin(hint) in (Union, UnionType, Annotated):
        for member in get_args(hint):
            yield from _options(member)
    elif isinstance(hint, NewType):
        yield from _options(hint.__supertype__)
    elif type(hint).__name__ == "TypeAliasType":
        yield from _options(hint.__value__)
    else:
        yield hint
