"""Addresses: the stable path of names and visit numbers that identifies a step within a run."""

from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from urllib.parse import unquote

ROOT_SCOPE = 0
# Changes to the workspace are indexed here, whichever step made them.
FILES_SCOPE = 1
# So are changes to what the runtime remembers for a session.
FACTS_SCOPE = 8
# And so is the news of a run's children.
CHILDREN_SCOPE = 10
# For the first three, the scope of a run's snapshot of what the session's earlier runs came to.
SESSION_SNAPSHOT_SCOPES = {ROOT_SCOPE: 2, FILES_SCOPE: 3, FACTS_SCOPE: 9}
_LONGEST_PARENT = 200
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "#": "%23"})


@lru_cache(maxsize=4096)
def segment(name: str, visit: int | None = None) -> str:
    escaped = name.translate(_ESCAPES)
    return escaped if visit is None else f"{escaped}#{visit}"


def name_of(address: str) -> str:
    """The name in an address's last segment."""
    return unquote(address.rpartition("/")[2].partition("#")[0])


def is_within(address: str, ancestor: str) -> bool:
    return address == ancestor or address.startswith(ancestor + "/")


def ancestors(path: str) -> Iterator[str]:
    """The addresses or folders above this one, nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def scope_key(address: str) -> int:
    """The number under which the store indexes the steps directly inside `address`."""
    below_root = address.partition("/")[2]
    if not below_root:
        return ROOT_SCOPE
    return int.from_bytes(digest(below_root, size=8), signed=True)


def child_id(parent: str, tag: str) -> str:
    """A child's run id. Its tag is a digest of the address of the step that spawned it."""
    return f"{parent if len(parent) < _LONGEST_PARENT else digest(parent, size=12).hex()}.{tag}"


def tag_of(child: str) -> str:
    return child.rpartition(".")[2]


def digest(*parts: object, size: int) -> bytes:
    return blake2b(ascii(parts).encode(), digest_size=size).digest()
