"""A detector to run beside the built-in one: detector=["evidence", "stuck"]."""

from typing import Any

import numpy as np

from cpmon.plugin import Block, Detector, Floats, Ints, Regime


class Stuck(Detector):
    """Names drift while the model gives the same output again and again, as behind a stale cache."""

    name = "stuck"
    state = ("last", "run")
    last: list[float] | None = None
    run = 0

    def detect(self, block: Block, score: Floats) -> tuple[Ints, list[tuple[int, dict[str, Any]]]]:
        regimes, changes = np.full(len(block), Regime.stationary), []
        for i, outputs in enumerate(block.outputs.tolist()):
            was_stuck = self.run >= 5
            if not block.is_label[i]:
                self.run = self.run + 1 if outputs == self.last else 1
                self.last = outputs
            if is_stuck := self.run >= 5:
                regimes[i] = Regime.drift
            if is_stuck != was_stuck:
                evidence = "The last 5 outputs are the same." if is_stuck else "The outputs vary again."
                changes.append((i, {"evidence": evidence, "features": []}))
        return regimes, changes
