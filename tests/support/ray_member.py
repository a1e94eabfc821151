"""A node of one CPU in another's cluster, without probes or reports: `ray_member.py HOST:PORT FOLDER`."""

import os
import signal
import sys
import tempfile

from workers import ray_node

if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp(dir=sys.argv[2], prefix=""))
    ray_node.start(ray_node.prepare_member(sys.argv[1]), cpus=1, memory_bytes=2**32)
    signal.pause()
