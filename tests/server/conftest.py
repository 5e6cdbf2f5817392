from contextlib import asynccontextmanager

import pytest

from greenroom import Runner
from greenroom.server import create_app, serving


@pytest.fixture
def served(store):
    """`async with served(root) as url`. Tenant "acme" has the key "acme-key-0123456789", and "bolt" likewise."""

    @asynccontextmanager
    async def serve(root, **options):
        runner = root if isinstance(root, Runner) else Runner(root, host="local", store=store)
        keys = options.pop("keys", {"acme-key-0123456789": "acme", "bolt-key-0123456789": "bolt"})
        async with serving(create_app(runner, keys, **options)) as url:
            yield url

    return serve
