"""Category texts and their ids, numbered as they first appear."""

import msgspec
import numpy as np

from bptt_engine.events import Events
from bptt_engine.spec import MAX_CATEGORIES, ModelSpec

MISSING, END, OTHER, FIRST_LABEL = range(4)
OTHER_TEXT = "(other)"


class Vocabulary:
    def __init__(self, spec: ModelSpec, stored: bytes = b"") -> None:
        self._positions = {name: spec.columns.index(name) for name in spec.categorical or []}
        self.labels: dict[str, list[str]] = {name: [] for name in self._positions}
        if stored:
            self.labels |= msgspec.json.decode(stored, type=dict[str, list[str]])
        self._ids: dict[str, dict[str, int]] = {}
        self.changed = False

    def encode(self) -> bytes:
        return msgspec.json.encode(self.labels)

    def number(self, events: Events) -> np.ndarray:
        """Return the events' values with each category as its id, adding new ones while there is room."""
        values = events.values.copy() if self._positions else events.values
        for name, position in self._positions.items():
            known = ~np.isnan(values[:, position])
            codes = values[known, position].astype(np.int64)
            used, first_rows = np.unique(codes, return_index=True)
            ids = np.zeros(len(events.labels.get(name, [])))
            for code in used[np.argsort(first_rows)].tolist():
                ids[code] = self._id(name, events.labels[name][code])
            values[known, position] = ids[codes]
        return values

    def _id(self, name: str, text: str) -> int:
        labels = self.labels[name]
        if name not in self._ids:
            self._ids[name] = {label: FIRST_LABEL + index for index, label in enumerate(labels)}
        ids = self._ids[name]
        if text not in ids and len(labels) < MAX_CATEGORIES:
            ids[text] = FIRST_LABEL + len(labels)
            labels.append(text)
            self.changed = True
        return ids.get(text, OTHER)

    def texts(self, name: str, ids: np.ndarray) -> list[str | None]:
        """A missing value and the end of a sequence are both None."""
        texts = [None, None, OTHER_TEXT, *self.labels[name]]
        return [texts[index] for index in np.nan_to_num(ids, nan=MISSING).astype(np.int64).tolist()]

    def merged(self, other: "Vocabulary") -> "Vocabulary | None":
        """This vocabulary, extended by the other; None if they give one id to different texts."""
        for name, labels in self.labels.items():
            if any(ours != theirs for ours, theirs in zip(labels, other.labels[name], strict=False)):
                return None
        for name, labels in self.labels.items():
            for text in other.labels[name][len(labels) :]:
                self._id(name, text)
        return self
