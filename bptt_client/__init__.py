"""The Python client of a bptt service. It serializes and never interprets: the service reads the data."""

from bptt_client._client import DEFAULT_URL, Client
from bptt_client._errors import AccessError, BpttError, ConflictError, DataError, NotFoundError, UnavailableError
from bptt_client._results import Forecast, Receipt, Scores

__all__ = [
    "DEFAULT_URL",
    "AccessError",
    "BpttError",
    "Client",
    "ConflictError",
    "DataError",
    "Forecast",
    "NotFoundError",
    "Receipt",
    "Scores",
    "UnavailableError",
]
