"""Names the regime at each event, and picks the candidate that issues its set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Bools, Floats, Ints, scan
from cpmon.engine.state import Stateful
from cpmon.errors import blame
from cpmon.plugin.hosting import Pacer, build
from cpmon.plugin.kinds import Detector, Regime, Setup
from cpmon.plugin.recipe import Blend, Part, Recipe


@scan
def _extent(indices: Ints) -> tuple[int, int]:
    low = high = indices[0]
    for index in indices:
        low, high = min(low, index), max(high, index)
    return low, high


def _indices(answer: Any, events: int, count: int) -> Ints:
    """Return a plugin's answer as indices below `count`."""
    indices = np.ascontiguousarray(answer, np.int64)
    low, high = _extent(indices) if indices.shape == (events,) else (-1, -1)
    if low < 0 or high >= count:
        raise ValueError(f"it must return one whole number from 0 to {count - 1} for each event")
    return indices


class Selector(Stateful):
    """The detector, and the policy if there is one."""

    state = ("detector", "policy", "detecting", "selecting", "regime", "pick", "rows")

    def __init__(self, detector: Part[Detector], recipe: Recipe, setup: Setup) -> None:
        self.detector = build(detector, setup)
        self.policy = None if recipe.policy is None else build(recipe.policy, setup)
        self.detecting, self.selecting = Pacer([self.detector]), Pacer([self.policy] if self.policy else [])
        self.regime = self.pick = 0
        self.rows = 0
        """How many predictions have been made."""
        self.changes: list[dict[str, Any]] = []
        """The changes of regime that the owner has not yet collected."""
        self._blends: Sequence[Blend] = recipe.blends
        self._found: list[tuple[int, dict[str, Any]]] = []

    def run(self, block: Block, score: Floats, witnesses: Bools | None) -> tuple[Ints, Ints, bool]:
        """Return each event's regime and candidate, and whether the candidates differ.

        The detector sees the `witnesses` only, or all events if that is None.
        """
        first, self._found = self.detecting.events, []
        if witnesses is None:
            regime = self.detecting.run(self._detect, block, score)
        else:
            seen = (
                [self.detecting.run(self._detect, block.take(witnesses), score[witnesses])]
                if witnesses.any()
                else []
            )
            regime = np.concatenate([[self.regime], *seen])[np.cumsum(witnesses)]
        picks = self.selecting.run(self._select, block, regime) if self.policy else np.zeros_like(regime)

        for place, explanation in self._found:
            event = place - first if witnesses is None else int(np.flatnonzero(witnesses)[place - first])
            blend = self._blends[picks[event]]
            row = self.rows + event - int(np.count_nonzero(block.is_label[:event]))
            change = {
                "row": row,
                "regime": Regime(regime[event]).name,
                "method": blend.name,
                "why": blend.why,
            }
            self.changes.append(change | explanation)
        self.rows += len(picks) - int(np.count_nonzero(block.is_label))
        self.regime, self.pick = regime.item(-1), picks.item(-1)
        low, high = _extent(picks)
        return regime, picks, low < high

    def _detect(self, block: Block, score: Floats) -> Ints:
        try:
            regime, changes = self.detector.detect(block, score)
            self._found += [(block.start + int(event), explanation) for event, explanation in changes]
            return _indices(regime, len(score), len(Regime))
        except Exception as error:
            blame(self.detector.name, "detect", error)

    def _select(self, block: Block, regime: Ints) -> Ints:
        assert self.policy is not None
        try:
            return _indices(self.policy.select(block, regime), len(regime), len(self._blends))
        except Exception as error:
            blame(self.policy.name, "select", error)
