"""The way into a model.

Requests wait their turn in `queues`. A group of them is then read, admitted, appended and stored by `events`, and any
other change is made by `changes`. Both work on the store's `Draft` of the model, and begin again if it was out of date.
"""

from service.ingest.queues import Ingest
from service.ingest.submission import Accepted, Submission

__all__ = ["Accepted", "Ingest", "Submission"]
