"""What travels along a graph's edges, and how a node's input is made from all that arrives."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import ValidationError

from greenroom.compose.run.edge_types import fits_at_run_time, is_plain, type_name
from greenroom.compose.run.plan import Arrivals
from greenroom.core.codec import Codec, explain
from greenroom.core.streams import Pipe, Stream, StreamRestarted, as_chunk, merge, value_of
from greenroom.schema.chunks import Chunk
from greenroom.schema.errors import DefinitionError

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

    async def _pump(self, arrivals: Arrivals, pipe: Pipe) -> Any:
        streams = [self._chunks(source, arrivals[source]) for source in self._carrying(arrivals)]
        for path, constant in self.constants.items():
            await pipe.send(_put({}, path, deepcopy(constant)))
        try:
            async with Stream.merge(*streams) if len(streams) > 1 else Stream(streams[0]) as chunks:
                async for chunk in chunks:
                    await pipe.send(chunk)
        except StreamRestarted:
            pipe.void()
        return await self.value(arrivals)

    async def _chunks(self, source: str, arrived: Any) -> AsyncGenerator[Any, None]:
        whole = not isinstance(arrived, Pipe)
        reader = Stream.of(as_chunk(arrived, self.chunk_type)) if whole else arrived.read(self.chunk_type)
        async with aclosing(reader) as chunks:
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
            raise DefinitionError(
                f"The input of {self.node!r} does not make a {self.codec.name}: {explain(error)}"
            ) from None

    def _checked(self, value: Any, source: str) -> Any:
        if self.checked and not fits_at_run_time(value, self.codec.annotation):
            wanted = type_name(self.codec.annotation)
            raise DefinitionError(f"{source!r} gave {type(value).__name__}, but {self.node!r} takes {wanted}.")
        return value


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
