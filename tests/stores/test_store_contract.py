import asyncio

import pytest

from greenroom.stores import open_store
from greenroom.testing import StoreContract


class TestStores(StoreContract):
    @pytest.fixture
    async def stores(self, location):
        # Opening both at once also races to create the tables.
        pair = await asyncio.gather(open_store(location), open_store(location))
        yield tuple(pair)
        for each in pair:
            await each.close()
