import pytest

from bptt_client import Client


@pytest.fixture
def client(service):
    with Client(service.url) as connected:
        yield connected


@pytest.fixture
def model(request):
    """A name that no other test uses."""
    return request.node.name
