"""Pretrain the forecaster, and write its weights into the package."""

import argparse
import time
from importlib import resources
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from bptt_engine.models import forecaster
from bptt_engine.models.forecaster.network import PRETRAINED_FILE
from pretraining.batches import Source
from pretraining.network import Pretrained
from pretraining.training import train

UPDATES = 24_000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pretraining", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=UPDATES)
    parser.add_argument("--output", type=Path, default=resources.files(forecaster) / PRETRAINED_FILE)
    options = parser.parse_args()

    torch.set_num_threads(1)  # More would make the weights depend on the number of cores.
    network, started = Pretrained(torch.Generator().manual_seed(options.seed)), time.process_time()
    batches = Source(np.random.default_rng(options.seed)).batches()
    train(
        network,
        batches,
        options.updates,
        lambda line: print(f"{line} ({time.process_time() - started:.0f} s)", flush=True),
    )
    safetensors.numpy.save_file(network.shipped(), options.output)


if __name__ == "__main__":
    main()
