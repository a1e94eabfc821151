"""How the weights of a model's shards, each of which learns by itself, become one set again."""

from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.numpy

LINEAGE_FILE = "model/lineage"
"""The `Lineage` of a shard's stored weights. A model of one shard has none."""

AVERAGE_RATE = 0.03
"""How far each update moves the averaged weights, which answer users, towards those in training."""
_AVERAGE = "average/"

Tensors = dict[str, np.ndarray]


class Lineage(msgspec.Struct, frozen=True):
    """What a set of weights has learned, so that no update is merged twice, and none is lost."""

    era: tuple[int, int] = (0, 0)
    """The last restore and the number of columns. Weights of different eras never mix."""
    updates: dict[str, list[int]] = {}
    """For each network, those of each shard, and last those that a restored snapshot came with."""

    @staticmethod
    def decode(data: bytes) -> "Lineage":
        return msgspec.msgpack.decode(data, type=Lineage) if data else Lineage()

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def rank(self, shard: int) -> tuple[tuple[int, int], int, int]:
        """Higher for newer weights, and then for the shard that did more: an idle one has no optimizer state."""
        counts = self.updates.values()
        return self.era, sum(map(sum, counts)), sum(own[shard] for own in counts)

    def lead(self, other: "Lineage", network: str) -> int:
        """How many updates these weights have had that the others lack."""
        return int(np.subtract(self.updates[network], other.updates[network]).clip(0).sum())

    def has_news_for(self, other: "Lineage") -> bool:
        return self.era == other.era and any(self.lead(other, network) for network in self.updates)

    def joined(self, other: "Lineage") -> "Lineage":
        return Lineage(self.era, {name: list(map(max, own, other.updates[name])) for name, own in self.updates.items()})


class Weights(NamedTuple):
    lineage: Lineage
    tensors: Tensors
    """As in the weights file, without the optimizers' state, which stays with each shard."""


def merge(merged: Weights, local: Weights, base: Weights | None = None) -> Weights:
    """Add a shard's learning to the merged weights of its era. Neither is changed.

    `base` is what both went on from. Where that is not known, the two can only be averaged, which learns more slowly.
    """
    ours = _grown(merged.tensors, local.tensors)
    theirs = _grown(local.tensors, ours)
    start = base and _grown(base.tensors, theirs)
    leads = {network: local.lineage.lead(merged.lineage, network) for network in local.lineage.updates}
    shares = {name: lead / max(1, lead + merged.lineage.lead(local.lineage, name)) for name, lead in leads.items()}
    tensors = _merged_columns(ours, theirs, max(shares.values()))
    for name in sorted(ours.keys() - tensors.keys(), key=lambda name: name.startswith(_AVERAGE)):
        followed = name.removeprefix(_AVERAGE)
        network = followed.partition(".")[0]
        if not np.issubdtype(ours[name].dtype, np.floating):  # Such as a counter in a user's cell.
            tensor = np.maximum(ours[name], theirs[name])
        elif not start:
            tensor = ours[name] + shares[network] * (theirs[name] - ours[name])
        elif name == followed:
            tensor = ours[name] + _still_to_do(theirs[name] - start[name], done=ours[name] - start[name])
        else:
            # The average that the shard would have reached from ours, on a path that ends at the merged weights.
            kept = (1 - AVERAGE_RATE) ** leads[network]
            shift = tensors[followed] - theirs[followed]
            tensor = theirs[name] + kept * (ours[name] - start[name]) + (1 - kept) * shift
        tensors[name] = np.asarray(tensor)
    return Weights(merged.lineage.joined(local.lineage), tensors)


def _still_to_do(change: np.ndarray, done: np.ndarray) -> np.ndarray:
    """A change, less the part that other shards made meanwhile. Mending the same error twice would overshoot."""
    overlap, size = float(np.vdot(change, done)), float(np.vdot(done, done))
    return change - min(overlap / size, 1) * done if overlap > 0 and size > 0 else change


def _grown(tensors: Tensors, others: Tensors) -> Tensors:
    """With the others' values for the categories that these have no place for yet."""
    grown = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.shape != others[name].shape:
            grown[name] = np.zeros(np.maximum(tensor.shape, others[name].shape), tensor.dtype)
            for source in (others[name], tensor):
                grown[name][tuple(map(slice, source.shape))] = source
    return grown


def _merged_columns(merged: Tensors, local: Tensors, share: float) -> Tensors:
    """Both sides estimate the same moments, so these are averaged, unless one side has seen no value."""
    ours, theirs = merged["columns/moments"], local["columns/moments"]
    shares = np.select([theirs[:, :1] == 0, ours[:, :1] == 0], [0, 1], share)
    return {
        "columns/known": np.maximum(merged["columns/known"], local["columns/known"]),
        "columns/moments": (1 - shares) * ours + shares * theirs,
    }


def shared_tensors(saved: Tensors) -> Tensors:
    """Those of a weights file that shards merge."""
    return {name: tensor for name, tensor in saved.items() if not name.startswith(("optimizer/", "updates/"))}


def stored_weights(lineage_file: bytes, weights_file: bytes) -> Weights:
    """Added columns reach the weights before the lineage hears of them."""
    lineage, tensors = Lineage.decode(lineage_file), shared_tensors(safetensors.numpy.load(weights_file))
    return Weights(Lineage((lineage.era[0], len(tensors["columns/known"])), lineage.updates), tensors)
