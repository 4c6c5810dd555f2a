"""What one part has learned at one alpha, and its stages of life: collecting rows, warming up, calibrated."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import read_only
from cpmon.engine.quantiles import scores_needed
from cpmon.engine.state import Stateful, duplicate
from cpmon.errors import guarded
from cpmon.pipeline.answering import Answering, all_deferred
from cpmon.pipeline.forecaster import Forecaster, WarmUp
from cpmon.pipeline.issuing import Answers, Forecast
from cpmon.pipeline.sample import Quota, Rows, Sample, coverable, times_of
from cpmon.pipeline.selection import Change
from cpmon.plugin.kinds import Regime, Setup
from cpmon.plugin.observers import Calibration
from cpmon.plugin.recipe import Recipe

WarmedUp = tuple[int, Calibration]
"""How many events of a block a warm-up took to its end, and the calibration that follows it."""


class Pipeline(Stateful):
    """Turns blocks into forecasts. It is changed through `Transaction.run` only."""

    state = {
        "quota": "quota",
        "calibration_rows": "calibration_rows",
        "collecting": "collecting",
        "per": "_per",
        "categorical": "_categorical",
        "changes": "changes",
        "legacy": "_legacy",
    }

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        self._recipe, self._setup = recipe, setup
        self.forecaster: Forecaster | None = None
        self.warm_up: WarmUp | None = None
        self.answering: Answering | None = None
        """Under `max_error`, it comes and goes with the forecaster."""
        self.sample = Sample()
        """The calibration rows. They are kept once used, for a later version to start from."""
        self.quota = Quota(recipe.config.warmup, recipe.alpha)
        self.calibration_rows = 0
        """How many rows the present calibration has, so far."""
        self.collecting = False
        """Whether further calibration rows add to the sample. Otherwise they replace it."""
        self._per, self._categorical = "pool", [False] * len(setup.features)
        self.changes: list[Change] = []
        """The latest changes of regime."""
        self._legacy: dict[str, Any] | None = None
        """What the last screen knew of the inputs, until the next one takes over."""

    def rows_needed(self) -> int:
        """Return how many calibration rows a finite set takes, as far as that is known."""
        if self.forecaster:
            return self.forecaster.candidates[0].needed()
        return scores_needed(Fraction(repr(self._recipe.alpha)))

    def works(self) -> bool:
        """Whether it has rows enough for finite sets, and is not collecting more."""
        if self.forecaster:
            return not self.forecaster.active().shortfall()
        return not self.collecting and len(self.sample) >= self.rows_needed()

    def bequeath(self) -> dict[str, Any] | None:
        screen = self.forecaster and self.forecaster.screen
        return duplicate(screen.legacy()) if screen else self._legacy

    def take_sample(self, sample: Sample, collecting: bool, legacy: dict[str, Any] | None = None) -> None:
        """Drop what has been learned, but for the screen's legacy. The next prediction calibrates on these rows."""
        self._legacy = legacy or self.bequeath()
        self.forecaster = self.warm_up = self.answering = None
        self.sample, self.calibration_rows, self.collecting = sample, len(sample), collecting

    def start(self, since: int, position: int, categorical: list[bool]) -> Calibration | None:
        """Get ready for the prediction `since`: calibrate on the sample, or else begin to warm up."""
        self.collecting = False
        if len(self.sample):
            return self._calibrate(since, position, categorical)
        self.warm_up = WarmUp(self._recipe, self._own_setup(), self.quota.most)
        return None

    def run(self, block: Block, all_teach: bool) -> tuple[Forecast | Answers, ...]:
        """Take a block, unless the pipeline is warming up. While it collects rows, only labels can come."""
        if self.answering and self.forecaster:
            forecasts = self.forecaster.run(block, all_teach)
            broken = self.forecaster.screened(*forecasts)
            return *forecasts, self.answering.run(block, self.forecaster.since, broken)
        return self.forecaster.run(block, all_teach) if self.forecaster else ()

    def run_warm_up(
        self, block: Block, rows: int, categorical: list[bool]
    ) -> tuple[list[Forecast | Answers], WarmedUp | None]:
        """Issue sets from the labels so far, and calibrate the plugins at the label that completes the sample.

        `rows` is how many predictions the part has made by the end of the block.
        """
        assert self.warm_up is not None
        places = np.flatnonzero(block.tags["matured"])
        missing = self.quota.missing(times_of(block)[places])
        labels = block.take(places[:missing])
        self.quota.count(times_of(labels))
        self.sample = self.sample.plus(Rows.of_labels(labels))
        self.calibration_rows += len(labels)
        deferred = [all_deferred(block)] if self._recipe.answerer else []
        if missing is None:
            return [*deferred, *self.warm_up.run(block)], None

        cut = int(places[missing - 1]) + 1
        forecasts, rest = self.warm_up.run(block.take(slice(cut))), block.take(slice(cut, None))
        since, position = rows - int(np.count_nonzero(~rest.is_label)), int(block.tags["position"][cut - 1])
        calibration = self._calibrate(since, position, categorical)
        return [*deferred, *forecasts, *self.run(rest, False)], (cut, calibration)

    def detects(self) -> bool:
        return bool(self._recipe.detectors)

    def catch_up(self) -> None:
        if self.forecaster:
            self.forecaster.catch_up()

    def _calibrate(self, since: int, position: int, categorical: list[bool]) -> Calibration:
        recipe, policy, self._categorical = self._recipe, self._recipe.policy, categorical
        given, setup = self.sample.block(self._setup.seed), self._own_setup()
        known = coverable(given, setup.classify)
        # Without any label of the classes sets are infinite, as the scores of these rows make them.
        known |= not known.any()
        rows = given if known.all() else given.take(known).replace(row=np.arange(-known.sum(), 0))
        self._per = recipe.config.calibrate_per or (
            "class"
            if policy and guarded(policy.plugin.name, policy.plugin.per_class, setup, rows)
            else "pool"
        )
        self.forecaster, self.warm_up = Forecaster(recipe, setup, self._per, self.changes), None
        effective_size, missed = self.forecaster.calibrate(rows, since, duplicate(self._legacy))
        self._legacy = None
        self.forecaster.export()  # state that cannot be kept is refused now, and not at some later call
        if recipe.answerer:
            self.answering = Answering(recipe.answerer, setup)
            self.answering.calibrate(given)
        self.calibration_rows = len(rows)
        if self.forecaster.alarm():
            self.forecaster.note_alarm(position)
        elif self.changes and self.changes[-1]["regime"] != Regime.stationary.name:
            change = {
                "row": position,
                "regime": Regime.stationary.name,
                "method": self.forecaster.active().name,
            }
            self.changes.append(change | {"why": "", "evidence": "It was calibrated again.", "features": []})
        outside = ~coverable(given, setup.classify)
        outside[known] |= missed
        return Calibration(since, position, given, effective_size, self._per, read_only(outside))

    def _own_setup(self) -> Setup:
        categorical = np.array(self._categorical, np.bool_)
        return replace(self._setup, categorical=categorical, max_error=self._recipe.config.max_error)

    def export(self) -> dict[str, Any]:
        """The sample stays an object, which a checkpoint need not copy. `Router` stores its rows."""
        return super().export() | {
            "sample": self.sample,
            "warm_up": self.warm_up and self.warm_up.export(),
            "forecaster": self.forecaster and self.forecaster.export(),
            **({"answering": self.answering.export()} if self.answering else {}),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self.sample, self.forecaster, self.warm_up = saved["sample"], None, None
        self.answering = None
        if self._recipe.answerer and "answering" in saved:
            self.answering = Answering(self._recipe.answerer, self._own_setup())
            self.answering.restore(saved["answering"])
        if saved["warm_up"]:
            self.warm_up = WarmUp(self._recipe, self._own_setup(), self.quota.most)
            self.warm_up.restore(saved["warm_up"])
        if saved["forecaster"]:
            self.forecaster = Forecaster(self._recipe, self._own_setup(), self._per, self.changes)
            self.forecaster.restore(saved["forecaster"])
