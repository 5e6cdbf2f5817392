"""What travels along a graph's edges, whether its type fits, and how a node's input is made from all that arrives."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from copy import deepcopy
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import ValidationError
from typing_extensions import is_typeddict

from greenroom.compose.run.scheduler import Arrivals
from greenroom.core.codec import Codec, explain
from greenroom.core.streams import Pipe, Stream, StreamRestarted, as_chunk, merge, value_of
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Chunk

Path = tuple[str, ...]
_MISSING = object()


@dataclass(frozen=True, slots=True)
class FieldMap:
    """Puts `source`, a path into a value or a function of it, at `target` in the next node's input."""

    source: Path | Callable[[Any], Any]
    target: Path


@dataclass(frozen=True, slots=True)
class Edge:
    """Without `fields`, the whole value travels. `triggers` is false for data alone, `carries` for control alone."""

    source: str
    target: str
    triggers: bool = True
    carries: bool = True
    fields: tuple[FieldMap, ...] = ()


@dataclass(slots=True)
class Inlet:
    """Makes one node's input. `checked` says that some edge's type can only be checked as values come."""

    node: str
    codec: Codec[Any]
    fields: Mapping[str, Sequence[FieldMap]]
    constants: Mapping[Path, Any] = field(default_factory=dict)
    chunk_type: Any = Any
    checked: bool = False
    builds: bool = False

    async def value(self, arrivals: Arrivals) -> Any:
        if len(arrivals) == 1 and not self.builds:
            ((source, arrived),) = arrivals.items()
            if source in self.fields and not self.fields[source]:
                return self._checked(await arrived.value() if isinstance(arrived, Pipe) else arrived, source)
        wholes: list[Any] = []
        built: dict[str, Any] = {}
        for path, constant in self.constants.items():
            _put(built, path, deepcopy(constant)) if path else wholes.append(deepcopy(constant))
        writers: dict[Path, str] = {}
        for source in self._carrying(arrivals):
            value = await value_of(arrivals[source])
            if not self.fields[source]:
                wholes.append(value)
            for each in self.fields[source]:
                if (part := _take(value, each.source)) is _MISSING:
                    raise DefinitionError(f"{self.node!r} takes {each.source} from {source!r}, whose output lacks it.")
                if each.target and (writer := writers.setdefault(each.target, source)) != source:
                    raise DefinitionError(
                        f"{writer!r} and {source!r} both gave {self.node!r} the key {each.target[0]!r}. "
                        "Give each an output_key of its own."
                    )
                _put(built, each.target, part) if each.target else wholes.append(part)
        return self._typed(merge([*wholes, built] if built or (self.builds and not wholes) else wholes), arrivals)

    def stream(self, arrivals: Arrivals) -> Pipe | None:
        """The input as it flows, or None if there is nothing to gain by that."""
        sources = self._carrying(arrivals)
        if not any(isinstance(arrivals[source], Pipe) for source in sources):
            return None
        functions = any(callable(each.source) for source in sources for each in self.fields[source])
        # Interleaved chunks join back into the merged value only if each source has keys of its own.
        keyed = all(self.fields[source] and all(each.target for each in self.fields[source]) for source in sources)
        if functions or (self.builds and not is_plain(self.codec.annotation)) or (len(sources) > 1 and not keyed):
            return None
        return Pipe(partial(self._pump, arrivals))

    async def recorded(self, arrivals: Arrivals) -> Sequence[Any]:
        """The chunks that it makes of what is on record, or none if it takes only whole values."""
        ended = {
            source: Pipe.of(await each.on_record(), await each.value()) if isinstance(each, Pipe) else each
            for source, each in arrivals.items()
        }
        if (flow := self.stream(ended)) is None:
            return ()
        async with aclosing(flow):
            return [chunk async for chunk in flow.read()]

    async def _pump(self, arrivals: Arrivals, pipe: Pipe) -> Any:
        streams = [self._chunks(source, arrivals[source]) for source in self._carrying(arrivals)]
        for path, constant in self.constants.items():
            await pipe.send(_put({}, path, deepcopy(constant)))
        async with Stream.merge(*streams) if len(streams) > 1 else Stream(streams[0]) as chunks:
            await pass_on(chunks, pipe)
        return await self.value(arrivals)

    async def _chunks(self, source: str, arrived: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(chunks_of(arrived, self.chunk_type)) as chunks:
            async for chunk in chunks:
                if not self.fields[source]:
                    yield chunk if chunk is None or isinstance(chunk, Chunk) else self._checked(chunk, source)
                for each in self.fields[source]:
                    # A field may be in another chunk.
                    if (part := _take(chunk, each.source)) is not _MISSING:
                        yield _put({}, each.target, part) if each.target else part

    def _carrying(self, arrivals: Arrivals) -> list[str]:
        return sorted(arrivals.keys() & self.fields.keys())

    def _typed(self, value: Any, arrivals: Arrivals) -> Any:
        if not (self.builds and isinstance(value, dict)) or is_plain(self.codec.annotation):
            return self._checked(value, ", ".join(self._carrying(arrivals)))
        try:
            return self.codec.adapter.validate_python(value, by_name=True)
        except ValidationError as error:
            problem = f"The input of {self.node!r} does not make a {self.codec.name}: {explain(error)}"
            raise DefinitionError(problem) from None

    def _checked(self, value: Any, source: str) -> Any:
        if self.checked and not fits_at_run_time(value, self.codec.annotation):
            raise DefinitionError(f"{source!r} gave {type(value).__name__}, but {self.node!r} takes {self.codec.name}.")
        return value


def chunks_of(arrived: Any, chunk_type: Any) -> Stream[Any] | AsyncGenerator[Any, None]:
    """What has arrived, as a stream: a whole value is one chunk."""
    return arrived.read(chunk_type) if isinstance(arrived, Pipe) else Stream.of(as_chunk(arrived, chunk_type))


async def pass_on(chunks: AsyncIterable[Any], onward: Pipe) -> None:
    try:
        async for chunk in chunks:
            await onward.send(chunk)
    except StreamRestarted:
        onward.void()


def _take(value: Any, source: Path | Callable[[Any], Any]) -> Any:
    if callable(source):
        return source(value)
    for name in source:
        value = value.get(name, _MISSING) if isinstance(value, Mapping) else getattr(value, name, _MISSING)
        if value is _MISSING:
            break
    return value


def _put(into: dict[str, Any], path: Path, value: Any) -> dict[str, Any]:
    place = into
    for name in path[:-1]:
        place = place.setdefault(name, {})
    place[path[-1]] = value
    return into


class Fit(IntEnum):
    """Whether what one node gives is what the next one takes."""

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
    checkable = isinstance(origin, type) and not getattr(origin, "_is_protocol", False)
    return origin if checkable and origin not in (Any, object, UnionType) else None
