"""The only code that knows Redis.

A gateway changes models through `writer` and reads them through `catalog`. A trainer finds work through `leases`
and consumes it through `log`. Each change is one Lua script, so that it happens wholly or not at all.
"""

from workers.store.connection import connect
from workers.store.leases import release_all_leases

__all__ = ["connect", "release_all_leases"]
