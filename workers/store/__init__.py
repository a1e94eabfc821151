"""The only code that knows Redis.

A gateway changes models through `writer` and reads them through `catalog` and `model`. A trainer finds work
through `leases` and consumes it through `log`. Each change is one Lua script, so that it happens wholly or not at all.
"""

from workers.store.connection import connect, connect_if_fit
from workers.store.leases import release_all_leases

__all__ = ["connect", "connect_if_fit", "release_all_leases"]
