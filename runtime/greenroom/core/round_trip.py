"""What a value loses by being stored and read back, though its declared type promises to keep it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import combinations, repeat
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NewType, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    Tag,
    WrapSerializer,
    WrapValidator,
)
from typing_extensions import ReadOnly, is_typeddict

from greenroom.schema.errors import DefinitionError

_SERIALIZERS = PlainSerializer, WrapSerializer
_CHOOSERS = Tag, AfterValidator, BeforeValidator, PlainValidator, WrapValidator


def equal(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except (TypeError, ValueError):
        # Arrays compare by element.
        return False


def require_distinct(annotation: Any) -> None:
    """Data from a model or a person has no class, so only its shape can say which member of a union it is."""
    for options in _places(annotation, [], opaque=_has_checks):
        if any(isinstance(each, _CHOOSERS) for each in options):
            continue
        classes = [each for each in options if isinstance(each, type) and _has_fields(each)]
        for first, second in combinations(classes, 2):
            if first is not second and _shape(first) == _shape(second) and not _has_checks(first):
                raise DefinitionError(
                    f"{first.__name__} and {second.__name__} have the same fields, so either would be read as "
                    f"{first.__name__}. Give each a field such as kind: Literal[...]."
                )


class RoundTrip:
    """Compares the values of one annotation with what they become."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        # Equality overlooks a deque's bound, and the class of a NamedTuple or of an enum of text or numbers.
        self.trusts_equality = not any(
            deque in map(_class_of, options) or sum(map(_is_named, options)) > 1 for options in _places(annotation, [])
        )

    def loss(self, value: object, loaded: object) -> str | None:
        """The first, as a sentence and its mend."""
        return next(self._losses(value, loaded, [self._annotation], "value", False), None)

    def _losses(self, value: Any, loaded: Any, hints: Iterable[Any], place: str, serialized: bool) -> Iterator[str]:
        """`serialized` says that a serializer of the user's has written this part."""
        if value is loaded or (self.trusts_equality and equal(value, loaded)):
            return
        options = [option for hint in hints for option in _options(hint)]
        serialized |= any(isinstance(each, _SERIALIZERS) for each in options)
        if mend := _mend_for_class(value, loaded, options):
            yield f"{place} would come back as {type(loaded).__name__}, not {type(value).__name__}. {mend}."
        elif type(value) is type(loaded) and _has_fields(type(value)):
            yield from self._field_losses(value, loaded, place, serialized)
        elif isinstance(value, deque) and isinstance(loaded, deque) and value.maxlen != loaded.maxlen:
            yield f"{place} would come back without its maxlen. Use a list, and trim it."
        elif parts := list(_parts(value, loaded, options)):
            for part, loaded_part, part_hints in parts:
                yield from self._losses(part, loaded_part, part_hints, f"{place}[...]", serialized)
        elif serialized and _declared_class(value, options) and _differs(value, loaded):
            yield f"{place} would come back changed by its serializer. Give that when_used='json'."

    def _field_losses(self, value: Any, loaded: Any, place: str, serialized: bool) -> Iterator[str]:
        declared = getattr(type(value), "__pydantic_fields__", {})
        hints, written = _field_hints(type(value)), _with_serializers(type(value))
        unwritten = (
            [each.name for each in fields(value) if each.compare and not each.init] if is_dataclass(value) else []
        )
        for name in declared or [each.name for each in fields(value)]:
            before, after, at = getattr(value, name, None), getattr(loaded, name, None), f"{place}.{name}"
            if name in unwritten:
                if _differs(before, after):
                    yield f"{at} has init=False, so it would be worked out again, as something else. Remove that."
            elif not (name in declared and declared[name].exclude):
                hint = hints.get(name, Any)
                yield from self._losses(before, after, [hint], at, serialized or bool(written & {name, "*"}))
            elif name in getattr(value, "model_fields_set", declared) and not equal(before, after):
                yield f"{at} has exclude=True, so it would come back as its default. Remove that, or leave it unset."


def _mend_for_class(value: object, loaded: object, options: list[Any]) -> str | None:
    """None unless the value has come back as the wrong class."""
    if type(value) is type(loaded):
        return None
    if _has_fields(type(value)) and _has_fields(type(loaded)):
        return None if equal(value, loaded) else "Declare each class, and give it a field such as kind: Literal[...]"
    # An equal value will do, and so will text where a path may be given as text.
    if isinstance(value, PurePath) or (equal(value, loaded) and not all(map(_is_named, (type(value), type(loaded))))):
        return None
    if isinstance(value, list | tuple) and isinstance(loaded, list | tuple) and not _is_named(type(value)):
        return None
    members = {kind for kind in map(_class_of, options) if isinstance(kind, type) or kind is Literal} - {NoneType}
    mistaken = len(members) > 1 and _declared_class(value, options) not in (None, type(loaded))
    return "Declare only one of the two types there" if mistaken else None


def _parts(value: Any, loaded: Any, options: list[Any]) -> Iterator[tuple[Any, Any, list[Any]]]:
    """What two containers hold, in pairs, each with its hints."""
    inner = [argument for option in options for argument in get_args(option)]
    if isinstance(value, Mapping) and isinstance(loaded, Mapping):
        keyed = [_field_hints(_class_of(each)) for each in options if is_typeddict(_class_of(each))]
        maps = [arguments for each in options if len(arguments := get_args(each)) == 2]
        for key, loaded_key in zip(value, loaded, strict=False):
            if key in loaded:
                own = [each[key] for each in keyed if key in each]
                yield value[key], loaded[key], own or [each[1] for each in maps]
            elif len(value) == len(loaded):
                yield key, loaded_key, [each[0] for each in maps]
    elif isinstance(value, list | tuple | deque) and isinstance(loaded, list | tuple | deque):
        named = [[hint] for hint in _field_hints(type(value)).values()]
        yield from zip(value, loaded, named or repeat(inner), strict=False)
    elif isinstance(value, Set) and isinstance(loaded, Set):
        # Members that have changed cannot be paired, but a change of class shows against any of them.
        for arrived in list(loaded - value)[:1]:
            yield from ((item, arrived, inner) for item in value - loaded)


def _shape(kind: type) -> dict[str, Any]:
    aliases = {name: each.validation_alias for name, each in getattr(kind, "__pydantic_fields__", {}).items()}
    return {name: (hint, aliases.get(name)) for name, hint in _field_hints(kind).items()}


def _has_checks(kind: type) -> bool:
    """Whether code of its own may turn data away, or pick the classes of its fields."""
    decorators = getattr(kind, "__pydantic_decorators__", None)
    if decorators and (decorators.field_validators or decorators.model_validators):
        return True
    hook = getattr(kind, "__post_init__", None) or getattr(kind, "model_post_init", None)
    return hook is not None and not hook.__module__.startswith("pydantic.")


def _with_serializers(kind: type) -> set[str]:
    """The names of the fields, or "*" for all."""
    decorators = getattr(kind, "__pydantic_decorators__", None)
    if decorators is None:
        return set()
    named = {name for each in decorators.field_serializers.values() for name in each.info.fields}
    return {"*"} if decorators.model_serializers else named


def _differs(value: object, loaded: object) -> bool:
    """NaN, and an object that equals only itself, show nothing by being unequal."""
    comparable = isinstance(value, Enum) or (type(value).__eq__ is not object.__eq__ and equal(value, value))
    return comparable and not equal(value, loaded)


def _declared_class(value: object, options: list[Any]) -> type | None:
    """The nearest of the value's classes that is among the options, unless anything is."""
    classes = [] if Any in options else list(map(_class_of, options))
    return next((kind for kind in type(value).__mro__[:-1] if kind in classes), None)


def _is_named(kind: Any) -> bool:
    """Whether it is an enum or a NamedTuple."""
    kind = _class_of(kind)
    return isinstance(kind, type) and (issubclass(kind, Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields")))


def _has_fields(kind: type) -> bool:
    return issubclass(kind, BaseModel) or is_dataclass(kind)


def _class_of(hint: Any) -> Any:
    return get_origin(hint) or hint


def _field_hints(kind: Any) -> dict[str, Any]:
    if declared := getattr(kind, "__pydantic_fields__", None):
        return {name: each.rebuild_annotation() for name, each in declared.items()}
    if is_dataclass(kind) or is_typeddict(kind) or hasattr(kind, "_fields"):
        with suppress(NameError, TypeError):
            return get_type_hints(kind, include_extras=True)
    return {}


def _places(hint: Any, seen: list[Any], opaque: Callable[[type], bool] = lambda _: False) -> Iterator[list[Any]]:
    """The options at each place in a type, at every depth."""
    options = list(_options(hint))
    yield options
    for option in options:
        if isinstance(kind := _class_of(option), type) and option not in seen and not opaque(kind):
            seen.append(option)
            for part in (*get_args(option), *_field_hints(kind).values()):
                yield from _places(part, seen, opaque)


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
