import pytest

from greenroom import Runner
from greenroom_ray.cluster import ray_cluster
from support import Effects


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
    return lambda root, **options: Runner(root, **{"host": host, "store": store, **options})


@pytest.fixture
def effects(tmp_path):
    return Effects(tmp_path / "effects.txt")
