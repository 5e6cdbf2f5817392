"""Whether what one node gives is what the next one takes."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict


class Fit(IntEnum):
    NEVER = 0
    SOMETIMES = 1
    ALWAYS = 2


def fit(given: Any, wanted: Any) -> Fit:
    given, wanted = _bare(given), _bare(wanted)
    if wanted in (Any, object) or given == wanted:
        return Fit.ALWAYS
    if given in (Any, object):
        return Fit.SOMETIMES
    if get_origin(given) in (Union, UnionType):
        return _over_all(fit(member, wanted) for member in get_args(given))
    if get_origin(given) is Literal:
        return _over_all(Fit.ALWAYS if fits_at_run_time(value, wanted) else Fit.NEVER for value in get_args(given))
    if get_origin(wanted) in (Union, UnionType):
        return max(fit(given, member) for member in get_args(wanted))
    if get_origin(wanted) is Literal:
        return Fit.SOMETIMES if any(fits_at_run_time(value, given) for value in get_args(wanted)) else Fit.NEVER
    given_class, wanted_class = _class_of(given), _class_of(wanted)
    if given_class is None or wanted_class is None:
        return Fit.SOMETIMES
    if (given_class, wanted_class) == (int, float):
        return Fit.ALWAYS
    if not issubclass(given_class, wanted_class):
        return Fit.SOMETIMES if issubclass(wanted_class, given_class) else Fit.NEVER
    given_arguments = (str,) if given_class is str else [each for each in get_args(given) if each is not ...]
    return min(map(fit, given_arguments, (each for each in get_args(wanted) if each is not ...)), default=Fit.ALWAYS)


def fits_at_run_time(value: Any, wanted: Any) -> bool:
    """Checks the outermost type only, so that its cost does not depend on the value's size."""
    wanted = _bare(wanted)
    if get_origin(wanted) in (Union, UnionType):
        return any(fits_at_run_time(value, member) for member in get_args(wanted))
    if get_origin(wanted) is Literal:
        return value in get_args(wanted)
    wanted_class = _class_of(wanted)
    return wanted_class is None or isinstance(value, int | float if wanted_class is float else wanted_class)


def type_at(kind: Any, path: Iterable[str]) -> Any:
    """The type of a nested field. Raises KeyError if the type surely has no such field."""
    for name in path:
        kind = _bare(kind)
        known = _class_of(kind)
        if known is None:
            return Any
        if issubclass(known, Mapping) and not is_typeddict(kind):
            kind = get_args(kind)[1] if get_args(kind) else Any
        elif name in (hints := get_type_hints(kind if is_typeddict(kind) else known)):
            kind = hints[name]
        elif hasattr(known, name):
            return Any
        else:
            raise KeyError(name)
    return kind


def is_plain(kind: Any) -> bool:
    """Whether a dict will do for this type as it is."""
    return fits_at_run_time({}, kind)


def type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) and not get_args(kind) else str(kind).replace("typing.", "")


def _over_all(fits: Iterable[Fit]) -> Fit:
    distinct = set(fits)
    return distinct.pop() if len(distinct) == 1 else Fit.SOMETIMES


def _bare(kind: Any) -> Any:
    if get_origin(kind) is Annotated:
        return _bare(get_args(kind)[0])
    return NoneType if kind is None else getattr(kind, "__supertype__", kind)


def _class_of(kind: Any) -> type | None:
    if is_typeddict(kind):
        return dict
    origin = get_origin(kind) or kind
    checkable = (
        isinstance(origin, type)
        and origin not in (Any, object, UnionType)
        and not getattr(origin, "_is_protocol", False)
    )
    return origin if checkable else None
