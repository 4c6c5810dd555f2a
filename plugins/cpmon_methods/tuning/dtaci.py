"""`dtaci` as `auto` runs it: its steps shrink with the label delay, and its levels stay near alpha."""

from typing import NamedTuple

import numpy as np
from pydantic import Field

from cpmon.plugin import Array, Block, Column, Floats, Ints, Setup, hookimpl, inline, scan
from cpmon_methods.dtaci import DtACI, DtACIOptions, Experts, Rule, mean_level, update
from cpmon_shared.kernels import Packed

_PROGRESS = np.dtype(
    [
        ("row", "f8"),  # of the latest prediction
        ("labels", "f8"),
        ("scores", "f8"),  # in the window
        ("delay", "f8"),  # the mean number of predictions between a row and its label
    ]
)
_DELAY_OVER = 100
"""About how many of the latest labels the delay is a mean of."""


class _Tuning(NamedTuple):
    """The options as numbers. An infinite patience or leeway has no effect."""

    patience: float
    leeway: float
    window: float
    """0 for a window that does not slide."""
    grain: float
    """The unit in which a pending row keeps its levels."""
    rounding: float
    """Added before a level is cut to a whole number of grains."""


class TunedDtACIOptions(DtACIOptions):
    patience: float | None = Field(None, gt=0)
    """The label delay, in predictions, at which the steps are halved. Without it, they ignore the delay."""
    leeway: float | None = Field(None, ge=1)
    """Keeps each level within this factor of alpha, and its set finite if that of alpha is."""
    coarse: bool = False
    """With `leeway`, a pending row keeps each expert's level in one byte, and not exactly in eight."""

    @property
    def in_bytes(self) -> bool:
        return self.coarse and self.leeway is not None


class TunedDtACI(DtACI):
    """Runs ACI with several steps and issues their mean level, weighted by recent pinball loss.

    With late labels the paper's steps oscillate, since a level moves on until the labels show its effect.
    `patience` shortens the steps before the paper's update, and `leeway` bounds the levels after it.
    """

    Options = TunedDtACIOptions
    state = (*DtACI.state, "progress")

    def __init__(self, setup: Setup, options: TunedDtACIOptions) -> None:
        super().__init__(setup, options)
        self.progress, self._scratch = np.zeros(1, _PROGRESS), np.empty((2, len(options.gammas)))
        self._tuned, leeway = bool(options.patience or options.leeway), options.leeway or np.inf
        tuning = _Tuning(
            patience=options.patience or np.inf,
            leeway=leeway,
            window=float(options.window or 0),
            grain=min(setup.alpha * leeway, 1) / 254 if options.in_bytes else 1.0,
            rounding=0.5 if options.in_bytes else 0.0,
        )
        self._tuning = tuple(tuning)

    def pending_levels(self) -> Column:
        if self.options.in_bytes:
            return self.setup.column("levels", len(self.levels), np.uint8)
        return super().pending_levels()

    def calibrate(self, block: Block, score: Floats) -> None:
        self.progress["scores"] = min(len(score), self.options.window or len(score))

    @hookimpl
    def level_update(self, block: Block, p_value: Floats) -> Floats:
        if not self._tuned:
            return super().level_update(block, p_value)
        result, own = np.zeros(len(p_value)), (self.progress, self._scratch, self.issued.values)
        _follow(self.rule, self._tuning, self.experts(), *own, block.slot, block.row, p_value, result)
        return result


@inline
def _count_label(progress: Array, row: int, window: float) -> None:
    delay = progress["row"] - row
    progress["delay"] += (delay - progress["delay"]) / min(progress["labels"] + 1, _DELAY_OVER)
    progress["labels"] += 1
    progress["scores"] += progress["scores"] < window


@inline
def _hold(levels: Floats, alpha: float, leeway: float, scores: float) -> None:
    """Keep the levels within `leeway` of alpha, and high enough for so many scores to give a finite set."""
    lowest = max(alpha / leeway, min(alpha, 1 / scores))
    highest = min(alpha * leeway, (1 + alpha) / 2)
    for j in range(len(levels)):
        levels[j] = min(max(levels[j], lowest), highest)


@scan
def _follow(
    packed_rule: Packed,
    packed_tuning: Packed,
    packed_experts: Packed,
    progresses: Array,
    scratch: Floats,
    issued: Array,
    slot: Ints,
    row: Ints,
    p_value: Floats,
    result: Floats,
) -> None:
    rule, tuning, experts = Rule(*packed_rule), _Tuning(*packed_tuning), Experts(*packed_experts)
    progress, steps, as_issued = progresses[0], scratch[0], scratch[1]
    slowed = Experts(steps, experts.levels, experts.probabilities)
    for i in range(len(slot)):
        if np.isnan(p_value[i]):
            progress["row"], result[i] = row[i], mean_level(experts)
            for j in range(len(steps)):
                issued[slot[i], j] = experts.levels[j] / tuning.grain + tuning.rounding
            continue
        _count_label(progress, row[i], tuning.window)
        pace = 1 / (1 + progress["delay"] / tuning.patience)
        for j in range(len(steps)):
            steps[j], as_issued[j] = pace * experts.gammas[j], issued[slot[i], j] * tuning.grain
        update(rule, slowed, as_issued, p_value[i])
        if tuning.leeway < np.inf:
            _hold(experts.levels, rule.alpha, tuning.leeway, progress["scores"])
