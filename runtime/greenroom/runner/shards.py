"""Sharing a Runner's runs among several Runner actors."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from ipaddress import ip_address
from urllib.parse import parse_qs, unquote, urlsplit
from zlib import crc32

from greenroom.runner.link import Link
from greenroom.schema.errors import DefinitionError
from greenroom.stores.urls import is_url

MAX_SHARDS = 64


def shard_of(links: Sequence[Link], tenant: str, run_id: str) -> Link:
    """The turns of a session may land on different shards: the store keeps them in order."""
    return links[crc32(ascii((tenant, run_id)).encode()) % len(links)] if len(links) > 1 else links[0]


def shard_count(shards: int | None, host: str, location: str) -> int | None:
    """None leaves it to the size of the cluster."""
    if shards is None:
        return None if host == "ray" and _reachable_from_other_nodes(location) else 1
    if type(shards) is not int or not 1 <= shards <= MAX_SHARDS:
        raise DefinitionError(f"shards is a whole number from 1 to {MAX_SHARDS}, or None to follow the cluster.")
    if shards > 1 and not is_url(location):
        raise DefinitionError('Shards on several nodes cannot share a SQLite file. Use store="postgresql://...".')
    return shards if host == "ray" else 1


async def on_all(work: Iterable[Awaitable[None]]) -> None:
    """Side by side. One shard's error is raised only once the others have finished."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if outcome is not None:
            raise outcome


def _reachable_from_other_nodes(location: str) -> bool:
    if not is_url(location):
        return False
    url = urlsplit(location)
    server = unquote(url.hostname or parse_qs(url.query).get("host", [""])[0])
    try:
        return not ip_address(server).is_loopback
    except ValueError:
        return server not in ("", "localhost") and not server.startswith("/")
