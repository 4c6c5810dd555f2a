"""The labelled rows that a monitor is calibrated on, while they are being collected."""

from fractions import Fraction
from typing import Any

import numpy as np

from cpmon.engine.block import CHANCE, ISSUED_AT, Block
from cpmon.engine.jit import Floats
from cpmon.engine.keys import uniforms
from cpmon.engine.pending import SCRATCH
from cpmon.engine.quantiles import scores_needed
from cpmon.engine.sieve import THINNING_SEED
from cpmon.engine.state import Stateful
from cpmon.labels.batches import BATCHES

USUAL = 1000
MOST = 100_000
"""A default warm-up ends at this many labels, however few timestamps they have."""


def usual_size(alpha: float) -> int:
    """Return how many labels a default warm-up takes: enough for about ten misses."""
    return min(max(USUAL, 10 * scores_needed(Fraction(repr(alpha))) + 10), MOST)


class Quota(Stateful):
    """Says when a warm-up has enough labels: so many, or by default the usual number over enough timestamps."""

    state = ("labels", "batches", "time")

    def __init__(self, size: int | None, alpha: float) -> None:
        self.wanted, self.most = size or usual_size(alpha), size or MOST
        self.labels, self.batches, self.time = 0, 0, np.nan

    def missing(self, times: Floats) -> int | None:
        """Return how many of the labels with these prediction times complete it, or None if all do not."""
        labels, batches = (
            self.labels + np.arange(1, len(times) + 1),
            self.batches + np.cumsum(self._begins(times)),
        )
        enough = (labels >= self.most) | ((labels >= self.wanted) & (batches > BATCHES))
        return int(enough.argmax()) + 1 if enough.any() else None

    def count(self, times: Floats) -> None:
        if len(times):
            self.labels, self.batches = (
                self.labels + len(times),
                self.batches + int(self._begins(times).sum()),
            )
            self.time = float(times[-1])

    def _begins(self, times: Floats) -> Any:
        return times != np.concatenate([[self.time], times])[:-1]


class Sample(Stateful):
    """Labelled rows, oldest first."""

    def __init__(self, *parts: Block) -> None:
        self._parts = [part for part in parts if len(part)]

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def plus(self, labels: Block) -> "Sample":
        return Sample(*([Block.join(self._parts)] if len(self._parts) > 64 else self._parts), labels)

    def rows(self, seed: int) -> Block:
        """Return them for plugins to calibrate on. If their chances differ, they are thinned to the lowest."""
        rows = Block.join(self._parts)
        chance = np.nan_to_num(rows.columns[:, CHANCE], nan=0.0)
        if (chance > 0).any():
            draws = uniforms(seed ^ THINNING_SEED, np.arange(-len(rows), 0))
            rows = rows.take(draws * chance <= chance[chance > 0].min())
        rows.slot[:], rows.row = SCRATCH, np.arange(-len(rows), 0)
        return rows

    def export(self) -> dict[str, Any]:
        return {"rows": Block.join(self._parts).arrays() if self._parts else None}

    def restore(self, saved: dict[str, Any]) -> None:
        self._parts = [Block.of(saved["rows"])] if saved["rows"] else []


def times_of(labels: Block) -> Floats:
    return labels.columns[:, ISSUED_AT]
