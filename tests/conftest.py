import asyncio
import os
from urllib.parse import urlsplit
from uuid import uuid4

import pytest

from benchmarks.postgres import Postgres, binaries
from greenroom import Runner
from greenroom_ray.cluster import ray_cluster
from greenroom_ray.garbage import RUNNER_THRESHOLD, collect_less_often
from support import Effects


def pytest_collection():
    """The tests import several large SDKs, whose objects the collector would otherwise walk again and again."""
    collect_less_often(RUNNER_THRESHOLD)


def pytest_collection_finish():
    collect_less_often(RUNNER_THRESHOLD)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test on Ray waits a second or two for its actors, so it is among the slow ones."""
    for item in items:
        host = item.callspec.params.get("host") if hasattr(item, "callspec") else None
        if host == "ray" or "shared_ray" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_ray():
    """One private cluster for all tests, with logical resources to place tools by."""
    with ray_cluster(num_gpus=1, resources={"scanner": 1}):
        yield


@pytest.fixture(params=["local", "ray"])
def host(request):
    """Tests run on both hosts. `@pytest.mark.parametrize("host", ["ray"], indirect=True)` picks one."""
    if request.param == "ray":
        request.getfixturevalue("shared_ray")
    return request.param


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "runs.db")


@pytest.fixture
def runner_for(host, store):
    return lambda root, **options: Runner(root, **{"host": host, "store": store, "drain": 5, **options})


@pytest.fixture
def effects(tmp_path):
    return Effects(tmp_path / "effects.txt")


@pytest.fixture(scope="session")
def own_postgres():
    """A throwaway server, which a test may restart."""
    if binaries() is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("PostgreSQL is not installed (Debian: apt-get install postgresql)")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server_url(request):
    return os.environ.get("GREENROOM_TEST_POSTGRES") or request.getfixturevalue("own_postgres").url


@pytest.fixture
def postgres_url(postgres_server_url):
    """The URL of a fresh database."""
    import asyncpg

    async def execute(statement):
        connection = await asyncpg.connect(postgres_server_url)
        try:
            await connection.execute(statement)
        finally:
            await connection.close()

    def administer(statement):
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as loop:
            loop.run(execute(statement))

    name, server = f"greenroom_test_{uuid4().hex}", urlsplit(postgres_server_url)
    administer(f"CREATE DATABASE {name}")
    yield f"{server.scheme}://{server.netloc}/{name}?{server.query}".removesuffix("?")
    administer(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """An empty store, on each database."""
    return str(tmp_path / "runs.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")
