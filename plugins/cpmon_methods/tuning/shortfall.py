"""How much more the live rows will miss than the weighted window does.

The density ratio matches one input at a time. Rows that are hard through a combination of inputs escape it, and
trees on the window's scores find them.
"""

import numpy as np

from cpmon.plugin import Array, Floats, Stateful, read_only
from cpmon_methods.density_ratio import DensityRatio
from cpmon_shared import bins
from cpmon_shared.trees import Trees

_LATE = 256
"""With fewer predictions waiting, labels mend a shortfall about as soon as it could be estimated."""
_LIVE, _FEWEST = 512, 128
"""The predictions that are compared at a time: at most, and at first."""
_TURNS = 4
"""The trees are fitted anew once the window has been replaced so many times."""
_NO_ROWS = read_only(np.zeros((0, 0), np.uint8))


class Shortfall(Stateful):
    """It works only while the inputs have moved and labels are late, and otherwise costs nothing."""

    state = ("trees", "live", "waiting", "fitted", "rounds", "value")

    def __init__(self) -> None:
        self.trees = Trees()
        self.live = _NO_ROWS
        """The bins of the predictions since the last estimate."""
        self.waiting = self.fitted = self.rounds = 0
        """The predictions beyond the labels; the window's count at the last fit; the refits since work began."""
        self.value = 0.0

    def see(self, estimate: DensityRatio, predictions: Array) -> None:
        found = bins.binned(estimate.edges, read_only(predictions[:, : len(estimate.edges)].copy()))
        self.live = np.concatenate([self.live, found]) if len(self.live) else found

    def count(self, predictions: int, labels: int) -> None:
        self.waiting = max(self.waiting + predictions - labels, 0)

    def refit(self, estimate: DensityRatio, scores: Floats, weights: Floats, alpha: float) -> None:
        """The window's scores and weights come oldest first."""
        if self.waiting < _LATE or not estimate.effects.any():
            self.live, self.rounds, self.value = _NO_ROWS, 0, 0.0
            return
        self.rounds += 1
        if len(self.live) < (_FEWEST if self.rounds < 4 else _LIVE):
            return
        entered, size = int(estimate.entered[0]), len(scores)
        window = _as_inputs(np.roll(estimate.window[:, :size], -(entered % size), axis=1).T)
        if not self.fitted or entered >= min(self.fitted + _TURNS * size, 2 * self.fitted):
            # Scores on either side of the threshold count in part, which makes less noise than misses alone.
            above = 1 - np.searchsorted(np.sort(scores), scores) / size
            self.trees.fit(window, (1.5 - above / alpha).clip(0, 1))
            self.fitted = entered
        live = self.trees.predict(_as_inputs(self.live)).mean()
        gap = float(live - np.average(self.trees.predict(window), weights=weights))
        self.live, self.value = _NO_ROWS, gap if self.rounds <= 2 else (self.value + gap) / 2


def _as_inputs(found: Array) -> Array:
    return read_only(np.ascontiguousarray(found, np.float32))
