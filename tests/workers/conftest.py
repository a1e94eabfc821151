import pytest

from tests.workers.harness import Store


@pytest.fixture
def store(redis_url):
    store = Store(redis_url)
    yield store
    store.client.close()
