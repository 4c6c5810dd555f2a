"""Names the regime at each event, and picks the candidate that issues its set."""

from typing import Any

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Bools, Floats, Ints, read_only, scan
from cpmon.engine.state import Stateful
from cpmon.errors import blame
from cpmon.plugin.hosting import Pacer, build
from cpmon.plugin.kinds import Detector, Regime, Setup
from cpmon.plugin.observers import LISTED
from cpmon.plugin.recipe import PluginSpec, Recipe

Change = dict[str, Any]


@scan
def _extent(indices: Ints) -> tuple[int, int]:
    low = high = indices[0]
    for index in indices:
        low, high = min(low, index), max(high, index)
    return low, high


def _indices(answer: Any, events: int, count: int) -> Ints:
    """Return a plugin's answer as indices below `count`."""
    indices = read_only(np.array(answer, np.int64))
    low, high = _extent(indices) if indices.shape == (events,) else (-1, -1)
    if low < 0 or high >= count:
        raise ValueError(f"it must return one whole number from 0 to {count - 1} for each event")
    return indices


class Detection(Stateful):
    """One detector at work."""

    state = {"plugin": "plugin", "pacer": "pacer", "regime": "regime", "explanation": "explanation"}

    def __init__(self, spec: PluginSpec[Detector], setup: Setup) -> None:
        self.plugin = build(spec, setup)
        self.pacer, self.regime = Pacer([self.plugin]), 0
        self.explanation: Change = {}
        self.found: list[tuple[int, Change]] = []
        """The changes in the last block: the index of each one's event, and its explanation."""

    def run(self, block: Block, score: Floats, mask: Bools | None) -> Ints:
        """Return each event's regime. The detector sees the events in `mask` only, or all if that is None."""
        first, self.found = self.pacer.events, []
        if mask is None:
            regime = self.pacer.run(self._detect, block, score)
        else:
            seen = (
                [self.pacer.run(self._detect, block.take(mask), read_only(score[mask]))] if mask.any() else []
            )
            regime = np.concatenate([[self.regime], *seen])[np.cumsum(mask)]
        if self.found:
            events = range(len(score)) if mask is None else np.flatnonzero(mask).tolist()
            self.found = [(events[place - first], explanation) for place, explanation in self.found]
        self.regime = regime.item(-1)
        return read_only(regime)

    def _detect(self, block: Block, score: Floats) -> Ints:
        try:
            regime, changes = self.plugin.detect(block, score)
            for event, explanation in changes:
                self.found.append((block.start + range(len(score))[event], dict(explanation)))
            return _indices(regime, len(score), len(Regime))
        except Exception as error:
            blame(self.plugin.name, "detect", error)


class Selector(Stateful):
    """The detectors, and the policy if there is one. The first detector that sees a change names the regime."""

    state = {
        "detectors": "detections",
        "policy": "policy",
        "pacer": "pacer",
        "regime": "regime",
        "pick": "pick",
    }

    def __init__(self, recipe: Recipe, setup: Setup, changes: list[Change]) -> None:
        """Changes of regime are added to `changes`."""
        self.detections = [Detection(spec, setup) for spec in recipe.detectors]
        self.policy = None if recipe.policy is None else build(recipe.policy, setup)
        self.pacer = Pacer([self.policy] if self.policy else [])
        self.regime = self.pick = 0
        self._candidates, self._changes = recipe.candidates, changes

    def run(self, block: Block, score: Floats, mask: Bools | None, muted: bool) -> tuple[Ints, Ints, bool]:
        """Return each event's regime and candidate, and whether the candidates differ. If `muted`, list no change."""
        regimes, changed = [], False
        for detection in self.detections:
            regimes.append(detection.run(block, score, mask))
            changed |= bool(detection.found)
        regime = regimes[0]
        for other in regimes[1:]:
            regime = read_only(np.where(regime == Regime.stationary, other, regime))
        picks = read_only(
            self.pacer.run(self._select, block, regime) if self.policy else np.zeros_like(regime)
        )
        if changed:
            listed = self._changes_in(block, regimes, picks)
            self.note([] if muted else listed)
        self.regime, self.pick = regime.item(-1), picks.item(-1)
        low, high = _extent(picks)
        return regime, picks, low < high

    def note(self, changes: list[Change]) -> None:
        self._changes += changes
        del self._changes[:-LISTED]

    def _changes_in(self, block: Block, regimes: list[Ints], picks: Ints) -> list[Change]:
        """List a detector's change if that detector names the regime, or if the regime changes with it."""
        found = [(event, k, words) for k, each in enumerate(self.detections) for event, words in each.found]
        shown, changes = self.regime, []
        for event, changed, words in sorted(found, key=lambda item: item[:2]):
            self.detections[changed].explanation = words
            leader = next((k for k, regime in enumerate(regimes) if regime[event]), changed)
            regime, candidate = int(regimes[leader][event]), self._candidates[picks[event]]
            if regime != shown or (leader == changed and (regime or len(regimes) == 1)):
                change = {"row": int(block.tags["position"][event]), "regime": Regime(regime).name}
                change |= {"method": candidate.name, "why": candidate.why}
                changes.append(change | self.detections[leader].explanation)
            shown = regime
        return changes

    def _select(self, block: Block, regime: Ints) -> Ints:
        assert self.policy is not None
        try:
            return _indices(self.policy.select(block, regime), len(regime), len(self._candidates))
        except Exception as error:
            blame(self.policy.name, "select", error)
