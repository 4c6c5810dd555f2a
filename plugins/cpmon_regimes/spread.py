"""The sets of rows whose inputs are broken. They trust the model's output only as far as such rows' labels allow."""

from typing import Any

import numpy as np

from cpmon.plugin import Array, Block, Bools, Floats, Ints, Screen, Screened, Setup, scan
from cpmon_shared.faults import Inspector

TRUST = np.linspace(0, 1, 5)
"""The weights that the output may get beside the labels' own centre, or their frequencies."""
_KEPT, _EVERY = 1000, 64
"""The weight is chosen on so many of the latest labels of broken rows, after each so many."""
_SCALE = 20
"""The scale is this many half-widths of the labels' spread, which keeps thresholds under any score's ceiling."""


@scan
def _recall(is_label: Bools, slot: Ints, levels: Array, broken: Bools) -> bool:
    """Keep whether each prediction is broken, and say the same of its label. Returns whether any event is."""
    found = False
    for i in range(len(slot)):
        if is_label[i]:
            broken[i] = levels[slot[i]] > 0
        else:
            levels[slot[i]] = broken[i]
        found |= broken[i]
    return found


class Spread(Screen):
    """Starts from the labels' own spread, which holds whatever the model says."""

    name = "spread"
    why = "the model's output cannot be trusted on those rows"
    state = (
        *("inspector", "alarm", "centre", "scale", "cautious", "learns"),
        *("level", "threshold", "scores", "labels", "since"),
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.inspector = Inspector(setup)
        self._levels = setup.column("trust", dtype=np.uint8)
        """0 for a sound row, and otherwise 1 more than its place in `TRUST`."""
        self.centre, self.scale, self.learns = np.zeros(len(setup.classes) or 1), 1.0, True
        self.cautious = 1.0
        """The threshold of the labels' own spread."""
        self._start_over(0)

    def calibrate(self, block: Block, per_class: bool, legacy: dict[str, Any] | None) -> None:
        if legacy:
            self.inspector.restore(legacy)
        self.inspector.calibrate(block, self.setup.categorical)
        if self.setup.classify:
            labels = block.label[block.label >= 0].astype(np.int64)
            self.centre = np.bincount(labels, minlength=len(self.centre)) / max(len(labels), 1)
        else:
            tail = self.setup.alpha / 2
            low, high = np.quantile(block.label / 2, [tail, 1 - tail], method="nearest")
            self.centre = np.array([low + high])
            self.scale = min(_SCALE * float(high - low), 1e300) or 1.0
        # One threshold for all classes could leave a rare one out whole, so then a set holds them all.
        self.learns = not per_class
        if self.learns and len(scores := self._scores(block)):
            self.cautious = float(self._quantile(scores)[0])
        self._review(0)

    def legacy(self) -> dict[str, Any]:
        return self.inspector.export()

    def run(self, block: Block) -> tuple[int, Screened | None]:
        broken, found = np.zeros(len(block.slot), np.bool_), None
        turn = self.inspector.advance(block, 0, broken, self.setup.categorical)
        if turn < len(broken):
            block, broken = block.take(slice(turn + 1)), broken[: turn + 1]
        if _recall(block.is_label, block.slot, self._levels.values, broken):
            found = Screened(broken, *self._issue(block.take(broken)))
        if turn < len(broken):
            self._review(int(block.row[turn]))
        return len(broken), found

    def _review(self, row: int) -> None:
        """Raise or end the alarm. What labels showed of one fault says nothing of the next."""
        broken = self.inspector.broken()
        names = [name for j in broken if (name := self.inspector.name(j))]
        if not self.alarm or not set(names) <= set(self.alarm["features"]):
            self._start_over(row)
        self.alarm = None
        if broken:
            subject = f"An input is broken: {names[0]}" if names else "The model's output"
            self.alarm = {
                "evidence": f"{subject} {self.inspector.fault(broken[0]).words}.",
                "features": names,
            }

    def _issue(self, block: Block) -> tuple[Floats, Floats]:
        threshold, levels = np.empty(len(block)), np.empty(len(block), np.int64)
        teaches = block.is_label & (block.row >= self.since) & self.learns
        teaches &= (block.label >= 0) | (not self.setup.classify)
        due = np.flatnonzero(teaches)[(-self.labels - 1) % _EVERY :: _EVERY] + 1
        for start, stop in zip([0, *due], [*due, len(block)], strict=True):
            piece = block.take(slice(start, stop))
            issued = self._levels.values
            issued[piece.slot[~piece.is_label]] = 1 + self.level
            levels[start:stop], threshold[start:stop] = issued[piece.slot] - 1, self.threshold
            if teaches[start:stop].any():
                self._learn(self._scores(piece.take(teaches[start:stop])))
        return self._fit(block.outputs, TRUST[levels, None]), threshold

    def _start_over(self, since: int) -> None:
        self.level, self.threshold, self.since = 0, self.cautious, since
        self.scores, self.labels = np.zeros((0, len(TRUST))), 0

    def _learn(self, scores: Floats) -> None:
        self.scores = np.concatenate([self.scores, scores])[-_KEPT:]
        self.labels += len(scores)
        if self.labels % _EVERY == 0 and len(self.scores) * self.setup.alpha >= 5:
            thresholds = self._quantile(self.scores)
            loss = -np.log(1.001 - self.scores).mean(axis=0) if self.setup.classify else thresholds
            self.level = int(loss.argmin())
            self.threshold = float(thresholds[self.level])

    def _fit(self, outputs: Floats, trust: Floats | float) -> Floats:
        mixed = trust * outputs + (1 - trust) * self.centre
        return (
            1 - mixed if self.setup.classify else np.hstack([mixed, mixed, np.full_like(mixed, self.scale)])
        )

    def _scores(self, labels: Block) -> Floats:
        """Return the score of each label that is a number or one of the classes, at each level of trust."""
        if not self.setup.classify:
            return (
                abs(labels.label[:, None] - (TRUST * labels.outputs + (1 - TRUST) * self.centre)) / self.scale
            )
        rows = np.flatnonzero(labels.label >= 0)
        own = labels.label[rows].astype(np.int64)
        return 1 - (TRUST * labels.outputs[rows, own, None] + (1 - TRUST) * self.centre[own, None])

    def _quantile(self, scores: Floats) -> Floats:
        """Return the split conformal threshold of each column, or its largest score if there are too few."""
        missed = max(int((len(scores) + 1) * self.setup.alpha), 1)
        return np.asarray(np.partition(scores, -missed, axis=0)[-missed])
