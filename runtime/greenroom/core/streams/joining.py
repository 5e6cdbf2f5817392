"""How chunks join into a value, and how values that meet at a node merge."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from itertools import chain
from typing import Any, TypeVar

from greenroom.schema.chunks import Chunk, join_chunks
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message

T = TypeVar("T")
Combiner = Callable[[Sequence[Any]], Any]


def _join_mappings(chunks: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    by_key: dict[Any, list[Any]] = {}
    for chunk in chunks:
        for key, value in chunk.items():
            by_key.setdefault(key, []).append(value)
    return {key: join(values) for key, values in by_key.items()}


def _merge_mappings(values: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    for value in values:
        if repeated := merged.keys() & value.keys():
            raise DefinitionError(f"Two inputs both have the key {min(map(repr, repeated))}. Give each its own.")
        merged |= value
    return merged


def _concatenate(lists: Sequence[list[Any]]) -> list[Any]:
    return list(chain.from_iterable(lists))


def _last(chunks: Sequence[T]) -> T:
    return chunks[-1]


JOINERS: dict[type, Combiner] = {
    str: "".join,
    bytes: b"".join,
    int: _last,
    Enum: _last,
    float: _last,
    dict: _join_mappings,
    list: _concatenate,
    Chunk: join_chunks,
}
MERGERS: dict[type, Combiner] = {dict: _merge_mappings, list: _concatenate}


def register_joiner(kind: type[T], joiner: Callable[[Sequence[T]], T]) -> None:
    """Say how the chunks of a stream of `kind` become one value. Do so before opening a Runner."""
    JOINERS[kind] = joiner


def register_merger(kind: type[T], merger: Callable[[Sequence[T]], T]) -> None:
    """Say how values of `kind` from several nodes, in the order of their names, become one input."""
    MERGERS[kind] = merger


def combiner_for(kind: type, registry: Mapping[type, Combiner]) -> Combiner | None:
    # An enum of text has `str` before `Enum` among its bases, but its members are not pieces of text.
    bases = [base for base in kind.__mro__ if issubclass(base, Enum)] if issubclass(kind, Enum) else kind.__mro__
    return next((registry[base] for base in bases if base in registry), None)


def join(chunks: Sequence[Any]) -> Any:
    present = [chunk for chunk in chunks if chunk is not None]
    if not chunks:
        raise DefinitionError("A stream ended without a chunk, so it has no value. Yield at least one.")
    if len(present) <= 1 and not any(isinstance(chunk, Chunk | dict) for chunk in present):
        return present[0] if present else None
    if joiner := combiner_for(type(present[0]), JOINERS):
        return joiner(present)
    name = type(present[0]).__name__
    raise DefinitionError(f"Chunks of {name} cannot be joined. Say how with register_joiner({name}, function).")


def merge(values: Sequence[Any]) -> Any:
    present = [value for value in values if value is not None]
    if len(present) <= 1:
        return present[0] if present else None
    if merger := combiner_for(type(present[0]), MERGERS):
        return merger(present)
    name = type(present[0]).__name__
    raise DefinitionError(
        f"Several values of {name} cannot be merged. "
        f"Give the nodes an output_key, or use register_merger({name}, function)."
    )


def joined_type(chunk_type: Any) -> Any:
    return Message if chunk_type is Chunk else chunk_type


def as_chunk(value: Any, chunk_type: Any) -> Any:
    """A whole value as a stream's only chunk."""
    if chunk_type is Chunk and isinstance(value, Message):
        return Chunk(tuple((None, block) for block in value.content), value.finish_reason, value.usage, value.provider)
    return value
