import pytest

from tests.service.harness import serving


@pytest.fixture
def http(redis_url):
    """A gateway on an empty Redis, and no trainer."""
    with serving(redis_url) as client:
        yield client
