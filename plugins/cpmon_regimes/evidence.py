"""The regime detector: e-detectors on the inputs and on the fixed score, against the calibration data."""

from typing import Any

import numpy as np

from cpmon.plugin import Array, Block, Detector, Floats, Ints, Regime, Setup
from cpmon_methods import bins
from cpmon_regimes.bets import Bets
from cpmon_regimes.explanation import explain
from cpmon_regimes.streams import Streams
from cpmon_regimes.verdict import Verdict


class Evidence(Detector):
    """Names the regime from bets against the calibration data, which stay the reference for good.

    `streams` sorts each event into bins, `bets` wins money on bins that the reference had less often, and
    `verdict` turns the winnings into a regime. It has no options, and alpha plays no part.

    Reference: Shin, Ramdas and Rinaldo (2024), E-detectors: a nonparametric framework for sequential
    change detection.
    """

    name = "evidence"
    state = ("streams", "bets", "verdict")

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.streams, self.bets, self.verdict = Streams(), Bets(), Verdict()
        self._names, self._categorical = bins.inputs_of(setup)

    @classmethod
    def uses_features(cls, options: Any) -> bool:
        return True

    def calibrate(self, block: Block, score: Floats) -> None:
        rows = bins.sample(len(block))
        inputs, size, sign = self._watched(block.take(rows), score[rows])
        reference = self.streams.fit(inputs, self._categorical, size, sign)
        self.bets.fit(reference)
        self.verdict.fit(reference)

    def detect(self, block: Block, score: Floats) -> tuple[Ints, list[tuple[int, dict[str, Any]]]]:
        found = self.streams.read(*self._watched(block, score))
        regime, event = np.empty(len(score), np.int64), -1
        changes: list[tuple[int, dict[str, Any]]] = []
        while True:
            event = self.verdict.advance(self.bets, found, block.is_label, block.row, regime, event + 1)
            if event == len(score):
                return regime, changes
            named = Regime(regime[event])
            changes.append((event, explain(named, self.bets, self.verdict, self._names, self._categorical)))

    def _watched(self, block: Block, score: Floats) -> tuple[Array, Floats, Floats]:
        """Return the inputs, and each label's size and sign."""
        if self.setup.classify:
            sign = (block.label != block.outputs.argmax(axis=1)).astype(np.float64)
        else:
            sign = block.label - block.outputs[:, 0]
        return bins.inputs(block.features, block.outputs), score, sign
