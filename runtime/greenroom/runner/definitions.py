"""The path of names by which every process knows what a child runs."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from greenroom.compose.runnable import Runnable
from greenroom.core.addresses import segment
from greenroom.core.placement import Definition
from greenroom.schema.errors import DefinitionError

_Named = tuple[str, Runnable[Any, Any]]
_HOLDERS = FunctionType, MethodType, CellType, partial, dict, list, tuple


class Spawnables:
    """What the runs of one root may spawn: its parts, the Runner's roots and theirs, and what their functions name.

    A path starts with the root's name, and numbers the second of two that would otherwise be alike.
    """

    def __init__(self, root: Runnable[Any, Any], roots: Sequence[Runnable[Any, Any]]) -> None:
        self._prefix, self._roots, self._taken = segment(root.name), roots, Counter[str]()
        # The root's own parts come first, so that their paths do not depend on its company.
        seen = {id(root)}
        own = [*_below(root, self._prefix, seen), (f"{self._prefix}/{self._prefix}", root)]
        self.declared = self._numbered(chain(own, *(_from(each, self._prefix, seen) for each in roots)))
        self._paths = {each.uid: path for path, each in self.declared.items()}

    def path_of(self, definition: Any) -> str:
        path = self._paths.get(definition.uid) or next((p for p, d in self._named.items() if d is definition), None)
        if path is None:
            raise DefinitionError(
                f"{definition.name!r} cannot be spawned, because another process could not find it. Build it before "
                "the run, not during it, and if that is so, add it to the roots: Runner([parent, child])."
            )
        return path

    def at(self, path: str) -> Runnable[Any, Any] | None:
        return self.declared.get(path) or self._named.get(path)

    @cached_property
    def _named(self) -> dict[str, Runnable[Any, Any]]:
        """A declared one may be here too, since an actor that imports its module has a second copy of it."""
        return self._numbered((f"{self._prefix}/{segment(each.name)}", each) for each in _named_in(self._roots))

    def _numbered(self, named: Iterator[_Named]) -> dict[str, Runnable[Any, Any]]:
        paths = {}
        for path, definition in named:
            self._taken[path] += 1
            paths[path if self._taken[path] == 1 else f"{path}#{self._taken[path]}"] = definition
        return paths


def _from(definition: Definition, above: str, seen: set[int]) -> Iterator[_Named]:
    if id(definition) not in seen:
        seen.add(id(definition))
        if isinstance(definition, Runnable) and definition.kind in ("agent", "graph"):
            yield (above := f"{above}/{segment(definition.name)}"), definition
        yield from _below(definition, above, seen)


def _below(definition: Definition, path: str, seen: set[int]) -> Iterator[_Named]:
    for part in definition.parts():
        yield from _from(part, path, seen)


def _named_in(roots: Sequence[Runnable[Any, Any]]) -> Iterator[Runnable[Any, Any]]:
    """The agents and graphs in the variables that the definitions' functions use, and so on from those."""
    # Each comes with whether a variable holds it, rather than a definition.
    found: list[tuple[object, bool]] = [(root, False) for root in roots]
    seen = set[tuple[int, bool]]()
    for value, in_variable in found:
        if in_variable and isinstance(value, Runnable):
            yield value
        held = type(value) is FunctionType or (in_variable and type(value) in _HOLDERS)
        for part in _parts(value):
            if (id(part), held) not in seen and (type(part) in _HOLDERS or _is_ours(type(part))):
                seen.add((id(part), held))
                found.append((part, held))


def _parts(value: object) -> list[object]:
    if type(value) is not FunctionType:
        own = [kind for kind in type(value).__mro__ if _is_ours(kind) and not kind.__module__.startswith("greenroom.")]
        methods = [each for kind in own for each in vars(kind).values() if type(each) is FunctionType]
        return [*gc.get_referents(value), *methods]
    module = {} if str(value.__module__).startswith("greenroom.") else value.__globals__
    used = [module[name] for name in _names(value.__code__) if name in module]
    return [value.__closure__, value.__defaults__, *(each for each in used if not _is_foreign(each, module))]


def _is_foreign(value: object, module: dict[str, Any]) -> bool:
    """The walk keeps out of libraries: it follows another module's function only if that spawns."""
    if type(value) is not FunctionType or value.__globals__ is module:
        return False
    return {"spawn", "spawn_sync"}.isdisjoint(_names(value.__code__))


def _is_ours(kind: type) -> bool:
    return any(each.__module__.startswith("greenroom.") for each in kind.__mro__)


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]
