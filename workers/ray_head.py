"""The head node of a cluster that `bptt workers` can join. It runs no trainers."""

import signal
import sys
from pathlib import Path

from workers import ray_node
from workers.startup import log_to_terminal
from workers.supervisor import Part, python_command


def head_part(address: str, port: int, run_folder: Path) -> Part:
    return Part("the Ray head", python_command(__name__, address, str(port)), run_folder)


if __name__ == "__main__":
    log_to_terminal()
    ray_node.start(ray_node.prepare_head(sys.argv[1], int(sys.argv[2])), cpus=0)
    signal.pause()
