"""Text that can be loaded, split, indexed and found."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a chunk was cut from: `parent` directly, and `source` at the start of all splitting.

    The chunks of one version of a source share a `revision`, which is how an index knows the outdated ones.
    """

    parent: str
    source: str
    revision: str


@dataclass(frozen=True, slots=True)
class Document:
    """`score` is set by a retriever, and higher is better."""

    id: str
    text: str
    metadata: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    origin: Origin | None = None
    score: float | None = None
