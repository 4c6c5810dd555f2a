"""Evidence of an attack that needs no labels: outputs that input noise moves more than it used to.

A small attack pushes a request to where the model turns quickly, and there noise has more effect.
"""

import numpy as np

from cpmon.plugin import Block, Bools, Floats, Need, Regime, Schema, Setup, Stateful, read_only
from cpmon_regimes.watch import Watch
from cpmon_shared import bins
from cpmon_shared.smoothing import noised_columns

FEWEST_ROWS = 30
MODEL_ERROR = 0.05
"""An attack within the noise's reach moves this distance only a little, so the inputs get little credit."""


def needs(schema: Schema) -> list[Need]:
    """Ask for the noised outputs that the rows have. A row may lack them."""
    available = {name.strip().casefold() for name in schema.available}
    return [
        Need(name, optional=True) for name in noised_columns(schema.classes) if name.casefold() in available
    ]


def supplied(setup: Setup) -> bool:
    """Whether noised outputs are read, be they logged or got from the model by another plugin."""
    return any(name in setup.indices for name in noised_columns(setup.classes))


class Instability(Stateful):
    """Watches the distance between plain and noised outputs as if it were each prediction's score."""

    state = ("watch", "armed", "unstable")

    def __init__(self, setup: Setup) -> None:
        names = noised_columns(setup.classes)
        self._outputs = [k for k, name in enumerate(names) if name in setup.indices]
        self._places = [setup.index(names[k]) for k in self._outputs]
        self._categorical = bins.inputs_of(setup)[1]
        self.watch, self.armed, self.unstable = Watch(MODEL_ERROR, falls=False), False, False

    def calibrate(self, block: Block) -> None:
        distance = self._distance(block)
        known = ~np.isnan(distance)
        self.armed = bool(known.sum() >= FEWEST_ROWS)
        rows = known | (not self.armed)
        inputs = bins.inputs(block.features, block.outputs)[rows]
        self.watch.fit(inputs, self._categorical, distance[rows], np.zeros(len(inputs)))

    def detect(self, block: Block) -> Bools:
        """Return whether the outputs count as unstable at each event."""
        distance = self._distance(block)
        usable = self.armed & ~block.is_label & ~np.isnan(distance)
        inputs = read_only(bins.inputs(block.features, block.outputs)[usable])
        found = self.watch.streams.read(inputs, read_only(distance[usable]), np.zeros(len(inputs)))
        # Each row is shown as a prediction, and at once as its label.
        twice = np.arange(2 * len(found))
        is_label, row = read_only(twice % 2 == 1), read_only(block.row[usable][twice // 2])
        regime = self.watch.run(found[twice // 2], is_label, row)
        unstable: Bools = np.append(self.unstable, regime[1::2] >= Regime.adversarial)[usable.cumsum()]
        self.unstable = bool(unstable[-1])
        return unstable

    def _distance(self, block: Block) -> Floats:
        gaps = abs(block.columns[:, self._places] - block.outputs[:, self._outputs])
        return np.asarray(gaps.max(axis=1))
