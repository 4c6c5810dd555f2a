"""The regime detector: e-detectors on the inputs and on the fixed score, against the calibration data."""

from typing import Any

import numpy as np

from cpmon.plugin import Block, Bools, Detector, Floats, Ints, Need, Regime, Schema, Setup
from cpmon_regimes import explanation, instability
from cpmon_regimes.mix import Mixes
from cpmon_regimes.watch import Watch
from cpmon_shared import watched

Changes = list[tuple[int, dict[str, Any]]]
MODEL_ERROR = 0.2
"""How far, in standard deviations, scores may stray from what moved inputs predict."""


class Evidence(Detector):
    """Names the regime from bets against the calibration data, which stay the reference for good.

    Where the rows have noised outputs, their instability is evidence of an attack too. There are no options,
    and alpha plays no part.

    Reference: Shin, Ramdas and Rinaldo (2024), E-detectors: a nonparametric framework for sequential
    change detection.
    """

    name = "evidence"
    state = ("watch", "noise", "latest", "shown", "mixes")

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self._names, self._categorical = watched.described(setup)
        self.watch = Watch(MODEL_ERROR, falls=True)
        self.noise = instability.Instability(setup) if instability.supplied(setup) else None
        self.latest, self.shown = explanation.calm(), int(Regime.stationary)
        self.mixes = Mixes() if setup.classify else None

    @classmethod
    def needs(cls, options: Any, schema: Schema) -> list[Need]:
        return instability.needs(schema)

    @classmethod
    def uses_features(cls, options: Any) -> bool:
        return True

    def calibrate(self, block: Block, score: Floats) -> None:
        inputs, features = watched.values(block), len(self.setup.features)
        self.watch.fit(inputs, self._categorical, score, self._sign(block), features or None)
        if self.noise:
            self.noise.calibrate(block)
        if self.mixes:
            self.mixes.calibrate(block)

    def detect(self, block: Block, score: Floats) -> tuple[Ints, Changes]:
        found = self.watch.streams.read(watched.values(block), score, self._sign(block))
        regime = np.empty(len(score), np.int64)
        changes, done = Changes(), 0
        for event in self.watch.changes(found, block.is_label, block.row, regime):
            words = explanation.explain(Regime(regime[event]), self.watch, self.setup)
            if self.mixes and regime[event] != Regime.stationary:
                self.mixes.add(block, slice(done, done := event + 1))
                words = explanation.with_classes(words, self.mixes, self.setup)
            changes.append((event, words))
        if self.mixes:
            self.mixes.add(block, slice(done, None))
        return self._overlaid(regime, changes, self.noise.detect(block)) if self.noise else (regime, changes)

    def report(self) -> dict[str, Any]:
        moved = explanation.moved_inputs(self.watch, self.setup)
        report: dict[str, Any] = {
            "shifted_features": {self._names[j]: distance for j, distance in moved.items()}
        }
        if self.mixes and (grown := self.mixes.grown()[1]):
            report["grown_classes"] = {
                self.setup.classes[k]: {"before": before, "now": now} for k, (before, now) in grown.items()
            }
        return report

    def restore(self, saved: dict[str, Any]) -> None:
        """Release 0.1.0 counted no classes, so none is named until the next calibration."""
        super().restore({"mixes": self.mixes and Mixes().export()} | saved)

    def _sign(self, block: Block) -> Floats:
        if self.setup.classify:
            return np.asarray(block.label != block.outputs.argmax(axis=1), np.float64)
        return block.label - block.outputs[:, 0]

    def _overlaid(self, regime: Ints, changes: Changes, unstable: Bools) -> tuple[Ints, Changes]:
        """Name an attack wherever the outputs are unstable. Afterwards, the other evidence shows again."""
        regime[unstable] = Regime.adversarial
        known, shown = [(-1, self.latest), *changes], []
        for event in np.flatnonzero(np.diff(regime, prepend=self.shown)).tolist():
            latest = [words for since, words in known if since <= event][-1]
            shown.append((event, explanation.unstable() if unstable[event] else latest))
        self.latest, self.shown = known[-1][1], int(regime[-1])
        return regime, shown
