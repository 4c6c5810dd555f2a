"""Runs a calibrated monitor's plugins over a block: scores, regime, candidates and guard."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Array, Bools, Floats, Ints
from cpmon.engine.sets import as_issued
from cpmon.engine.sieve import ARRIVES, MATURES, SAMPLED
from cpmon.engine.state import Stateful
from cpmon.errors import guarded
from cpmon.labels import batches
from cpmon.pipeline.audit import NO_FORECAST, Forecast
from cpmon.pipeline.guard import Guard
from cpmon.pipeline.selection import Selector
from cpmon.pipeline.slices import PerClass, PerSegment
from cpmon.pipeline.stages import Candidate, Scorer
from cpmon.plugin.kinds import Guarantee, Plugin, Score, Setup
from cpmon.plugin.recipe import Blend, Part, Recipe

_FIRST, _NONE = np.zeros(1, np.int64), np.full(1, -1)
SMALL = 32
"""A block of at most this many events counts as single events."""
_CANDIDATES = {"pool": Candidate, "segment": PerSegment, "class": PerClass}


def lessons(block: Block, roles: Array, since: int, patient: bool) -> Block:
    """Return the predictions, and the labels to learn from: as they arrive or, if `patient`, as they mature."""
    kept = block.row >= since
    if len(roles):
        kept &= (roles & SAMPLED > 0) & (roles & (MATURES if patient else ARRIVES) > 0)
    return block if kept.all() else block.take(kept)


class Forecaster(Stateful):
    """All that is learned from one calibration on. Its pending columns are saved apart, in `pending`."""

    state = (
        "scorers",
        "candidates",
        "selector",
        "guard",
        "baseline",
        "since",
        "worth",
        "few_batches",
        "witnesses",
        "runs",
    )

    def __init__(self, recipe: Recipe, setup: Setup, per: str) -> None:
        self.pending, self._setup = setup.pending, setup
        self.scorers: list[Scorer] = []
        """The fixed score, and then those of the candidates."""
        self._scorer(recipe.fixed)
        self._lanes = [self._scorer(blend.score) for blend in recipe.blends]
        self.candidates = [
            _CANDIDATES[per](blend, replace(setup, owner=f"candidate {place}"))
            for place, blend in enumerate(recipe.blends)
        ]
        self.selector = recipe.detector and Selector(recipe.detector, recipe, setup)
        ceiling = max(self.scorers[lane].plugin.ceiling for lane in self._lanes)
        self.guard = Guard(setup, ceiling) if recipe.policy else None
        self._leader = 0
        self._backlog: list[tuple[Block, list[tuple[Floats, Floats]]]] = []
        self.reliable = all(plugin.reliable for plugin in self.plugins())
        self._fits = None
        if self.guard and (per == "class" or len(set(self._lanes)) > 1):
            self._fits = setup.column("picked fit", len(setup.classes) or 3)

        self.baseline = np.full(1, np.inf)
        self.since = 0
        """The first prediction of this calibration. Labels of earlier ones teach nothing."""
        self.worth = 0
        """How many independent rows the calibration set is worth."""
        self.few_batches = False
        self.witnesses, self.runs = 1.0, np.zeros(2, batches.RUN)

    def _scorer(self, part: Part[Score]) -> int:
        """Return the place of this score, which all who use it share."""
        if all(scorer.part != part for scorer in self.scorers):
            self.scorers.append(Scorer(part, replace(self._setup, owner=f"score {len(self.scorers)}")))
        return [scorer.part for scorer in self.scorers].index(part)

    def calibrate(self, block: Block, since: int) -> None:
        """Calibrate every plugin on labelled rows, for the predictions from row `since` on."""
        fixed = self.scorers[0].calibrate(block)
        if missed := int((len(block) + 1) * Fraction(repr(self._setup.alpha))):
            self.baseline[0] = np.partition(fixed, -missed)[-missed]
        alike = batches.correlation(block, fixed)
        self.since, self.worth, self.witnesses = (
            since,
            batches.effective_size(block, alike),
            batches.witnesses(alike),
        )

        rows, self.few_batches = block, alike is None
        if self.guard:
            rows = batches.sample(batches.in_time(block, fixed, self._setup.seed), self._setup.seed)
        scores = [
            fixed if rows is block and lane == 0 else scorer.calibrate(rows)
            for lane, scorer in enumerate(self.scorers)
        ]
        for candidate, lane in zip(self.candidates, self._lanes, strict=True):
            candidate.calibrate(rows, scores[lane])
        if self.selector:
            self.selector.rows, detector = since, self.selector.detector
            guarded(detector.name, detector.calibrate, rows, scores[0])

    def run(self, block: Block, roles: Array) -> Forecast:
        """A pinned method learns from each label as it arrives, as in its paper. A policy waits and samples."""
        if self.since or len(roles):
            block = lessons(block, roles, self.since, patient=self.guard is not None)
        witnesses = None
        if self.selector:
            block, witnesses = self._sampled(block)
        if not len(block.slot):
            return NO_FORECAST

        fixed = self.scorers[0].run(block)
        scored = (
            [fixed] if len(self.scorers) == 1 else [fixed, *(each.run(block) for each in self.scorers[1:])]
        )
        regime, picks, mixed = _NONE, _FIRST, False
        if self.selector:
            regime, picks, mixed = self.selector.run(block, fixed[1], witnesses)
        if self.guard is None:
            fit, score = scored[-1]
            fit, threshold, pooled = self.candidates[0].run(block, fit, score, None)
        else:
            fit, threshold, pooled = self._picked(block, scored, picks, mixed)
            threshold = self.guard.widen(block, fit, threshold)
        method = picks if pooled is None else picks + len(self.candidates) * pooled
        return Forecast(block.is_label, fit, threshold, method, regime, fixed[0], self.baseline)

    def _sampled(self, block: Block) -> tuple[Block, Bools | None]:
        """Thin the labels of large batches, and return which of the events left are the detector's."""
        uses, events = np.empty(len(block.slot), np.int8), (block.is_label, block.row, block.columns)
        least = batches.draw(self.runs, self._setup.seed, self.witnesses, *events, uses)
        if self.guard and not least:
            block, uses = block.take(uses > 0), uses[uses > 0]
        return block, None if least == batches.WITNESS else uses == batches.WITNESS

    def _picked(
        self, block: Block, scored: list[tuple[Floats, Floats]], picks: Ints, mixed: bool
    ) -> tuple[Floats, Floats, Bools | None]:
        """Run every candidate, and return each event's fit and threshold from the one that was picked."""
        first = picks.item(0)
        lags = not mixed and len(picks) <= SMALL and self.reliable
        if not lags or first != self._leader:
            self.catch_up()
        if lags:
            self._leader = first
            self._backlog.append((block, scored))
            fit, threshold, pooled = self.candidates[first].run(block, *scored[self._lanes[first]], None)
        else:
            wanted = [picks == place for place in range(len(self.candidates))]
            issues = [
                candidate.run(block, *scored[lane], rows)
                for candidate, lane, rows in zip(self.candidates, self._lanes, wanted, strict=True)
            ]
            fit, threshold, pooled = issues[first]
            for rows, (own_fit, own_threshold, own_pooled) in (
                zip(wanted, issues, strict=True) if mixed else ()
            ):
                threshold = np.where(rows, own_threshold, threshold)
                fit = fit if own_fit is fit else np.where(rows[:, None], own_fit, fit)
                pooled = None if pooled is None or own_pooled is None else np.where(rows, own_pooled, pooled)
        if self._fits is not None:
            fit = as_issued(fit, block.is_label, block.slot, self._fits.values)
        return fit, threshold, pooled

    def catch_up(self) -> None:
        """Give the candidates that were not picked the small blocks that they have missed, as one."""
        if not self._backlog:
            return
        (blocks, scored), self._backlog = zip(*self._backlog, strict=True), []
        block = Block.join(blocks)
        for lane in set(self._lanes):
            fit, score = map(np.concatenate, zip(*(each[lane] for each in scored), strict=True))
            for place, candidate in enumerate(self.candidates):
                if place != self._leader and self._lanes[place] == lane:
                    candidate.run(block, fit, score, np.zeros(len(block), np.bool_))

    def export(self) -> dict[str, Any]:
        self.catch_up()
        return super().export()

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._backlog = []

    def active(self) -> Candidate:
        """Return the candidate that was picked last."""
        return self.candidates[self.selector.pick if self.selector else 0]

    def plugins(self) -> list[Plugin]:
        self.catch_up()
        methods = [plugin for candidate in self.candidates for plugin in candidate.plugins]
        others = (
            [plugin for plugin in (self.selector.detector, self.selector.policy) if plugin]
            if self.selector
            else []
        )
        return [*(scorer.plugin for scorer in self.scorers), *methods, *others]

    def promise(self) -> Guarantee:
        policy = self.selector and self.selector.policy
        return policy.guarantee if policy else self.candidates[0].promise()


class WarmUp(Stateful):
    """Stands in until the first labels have calibrated a monitor: split conformal on those that have come."""

    state = ("candidate",)
    method, reliable = "split", False

    def __init__(self, recipe: Recipe, setup: Setup, most: int) -> None:
        self.pending = setup.pending
        self._scorer = Scorer(recipe.fixed, setup)
        self.candidate = Candidate(Blend(self.method, recipe.fixed, (), most), setup)

    def run(self, block: Block, roles: Array) -> Forecast:
        block = lessons(block, roles, 0, patient=True)
        if not len(block):
            return NO_FORECAST
        fit, threshold, _ = self.candidate.run(block, *self._scorer.run(block), None)
        return Forecast(block.is_label, fit, threshold, _NONE, _NONE, fit, threshold)
