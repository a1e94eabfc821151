"""The merged weights of models with several shards. It is only a cache: each shard commits what it has learned."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from bptt_engine.state.layout import WEIGHTS_FILE
from bptt_engine.state.merging import LINEAGE_FILE, Lineage, Tensors, Weights, merge, stored_weights
from workers.store import connect
from workers.store.files import Files
from workers.store.keys import Keys

CACHE_BYTES = 2**29
SILENT_SECONDS = 1.0
"""A shard that has not come for this long may be idle, or on another Ray. Its commits are read this often."""


class Offer(NamedTuple):
    keys: Keys
    shards: int
    base: Lineage | None
    """Of the weights that the shard had after its last merge, if it remembers one."""
    lineage: Lineage
    tensors: Tensors | None
    """None if it has learned nothing since."""


class Reply(Enum):
    NO_NEWS = auto()
    SEND_TENSORS = auto()
    """The merger has lost them, or is a new one."""


class Merging(Protocol):
    def merge(self, offer: Offer) -> Weights | Reply:
        """The weights that the shard should go on with, if there are newer ones."""


@dataclass
class _Model:
    merged: Weights | None = None
    bases: dict[int, Weights] = field(default_factory=dict)
    """By shard, the merged weights as it left them; the oldest first."""
    heard_at: dict[int, float] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        held = {id(weights): weights for weights in (self.merged, *self.bases.values()) if weights}
        return sum(tensor.nbytes for weights in held.values() for tensor in weights.tensors.values())

    def add(self, weights: Weights, base: Weights | None = None) -> None:
        if self.merged is None or weights.lineage.era > self.merged.lineage.era:
            self.merged = weights
            self.bases.clear()  # They may have other shapes.
        elif weights.lineage.has_news_for(self.merged.lineage):
            is_ahead = not self.merged.lineage.has_news_for(weights.lineage)
            self.merged = weights if is_ahead else merge(self.merged, weights, base)

    def wants(self, lineage: Lineage) -> bool:
        if self.merged is None:
            return bool(lineage.updates)
        return lineage.era > self.merged.lineage.era or lineage.has_news_for(self.merged.lineage)


class Merger:
    def __init__(self, redis_url: str) -> None:
        self._client = connect(redis_url)
        self._models: OrderedDict[str, _Model] = OrderedDict()
        """By incarnation, the least recently merged first."""
        self._sizes: dict[str, int] = {}

    def merge(self, offer: Offer) -> Weights | Reply:
        shard, incarnation = offer.keys.shard, offer.keys.incarnation
        model = self._models[incarnation] = self._models.pop(incarnation, _Model())
        if offer.tensors is not None:
            own = {name: tensor.copy() for name, tensor in offer.tensors.items()}  # Ray lends them from its store.
            model.add(Weights(offer.lineage, own), self._base(model, offer))
        elif model.wants(offer.lineage):
            return Reply.SEND_TENSORS
        model.heard_at[shard] = time.monotonic()
        self._read_commits(model, offer)
        merged = model.merged
        model.bases.pop(shard, None)
        if merged and merged.lineage.era == offer.lineage.era:
            model.bases[shard] = merged
        self._fit_in_memory(incarnation)
        return merged if merged and merged.lineage.has_news_for(offer.lineage) else Reply.NO_NEWS

    @staticmethod
    def _base(model: _Model, offer: Offer) -> Weights | None:
        """Unless some of the shard's change has come by another way, as in a commit or before a lost answer."""
        shard = offer.keys.shard
        if (base := model.bases.get(shard)) is None or base.lineage != offer.base or model.merged is None:
            return None
        merged = model.merged.lineage.updates
        return base if all(own[shard] == merged[name][shard] for name, own in base.lineage.updates.items()) else None

    def _read_commits(self, model: _Model, offer: Offer) -> None:
        for keys in offer.keys.all_shards(offer.shards):
            if (now := time.monotonic()) < model.heard_at.get(keys.shard, -SILENT_SECONDS) + SILENT_SECONDS:
                continue
            model.heard_at[keys.shard], files = now, Files(self._client, keys)
            if model.wants(Lineage.decode(files.whole(LINEAGE_FILE))):
                lineage, saved = files.read([(LINEAGE_FILE, 0, None), (WEIGHTS_FILE, 0, None)])
                if lineage and saved:  # Or the model has just been deleted.
                    model.add(stored_weights(lineage, saved))

    def _fit_in_memory(self, incarnation: str) -> None:
        """A shard whose base has gone is merged by averaging."""
        model = self._models[incarnation]
        while model.nbytes > CACHE_BYTES and model.bases:
            del model.bases[next(iter(model.bases))]
        self._sizes[incarnation] = model.nbytes
        while sum(self._sizes.values()) > CACHE_BYTES and len(self._models) > 1:
            self._sizes.pop(self._models.popitem(last=False)[0], None)
