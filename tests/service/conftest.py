import pytest

from tests.service.harness import serving
from tests.workers.conftest import store
from tests.workers.harness import training

__all__ = ["store"]


@pytest.fixture(scope="session")
def _shared_gateway(redis_socket):
    with serving(f"unix://{redis_socket}") as http:
        yield http


@pytest.fixture
def http(_shared_gateway, redis_url):
    """A gateway with default settings on an empty Redis, and no trainer."""
    return _shared_gateway


@pytest.fixture
def recorder(redis_url):
    """A trainer that only takes notes."""
    with training(redis_url):
        yield


@pytest.fixture
def trainer(redis_url):
    """A trainer with the real learner."""
    with training(redis_url, make_engine=None):
        yield
