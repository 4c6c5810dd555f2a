"""Runs the plugins of one calibration over a block: scores, regime, candidates and guard."""

from dataclasses import replace
from fractions import Fraction
from typing import Any, cast

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Array, Bools, Direct, Floats, Ints, read_only, scan
from cpmon.engine.sets import as_issued
from cpmon.engine.state import Stateful
from cpmon.errors import guarded
from cpmon.labels import batches
from cpmon.pipeline.candidate import Candidate, Issue, adjusted
from cpmon.pipeline.guard import Guard
from cpmon.pipeline.issuing import Forecast
from cpmon.pipeline.sample import coverable
from cpmon.pipeline.scorer import Scorer
from cpmon.pipeline.selection import Change, Selector
from cpmon.pipeline.slices import PerClass, PerSegment
from cpmon.plugin.adjusters import Adjuster
from cpmon.plugin.kinds import Guarantee, Plugin, Regime, Score, Setup
from cpmon.plugin.recipe import CandidateSpec, PluginSpec, Recipe
from cpmon.plugin.screens import Screened

_FIRST, _NONE = read_only(np.zeros(1, np.int64)), read_only(np.full(1, -1))
_FEW = 32
"""Candidates that idle put off blocks of at most this many events, which saves 40% of one under `auto`."""
_CANDIDATES = {"pool": Candidate, "segment": PerSegment, "class": PerClass}

Scored = list[tuple[Floats, Floats]]
"""The fits and scores of a block, by each scorer."""
Draft = tuple[Floats, Floats, Ints, Ints, Floats, Bools | None]
"""Each event's fit, threshold, method, regime and fixed fit, before adjuster and guard, and whether it is held back."""


@scan
def _training_mask(row: Ints, label: Floats, tags: Array, since: int, classify: bool, mask: Bools) -> bool:
    """Mark the predictions, and the labels that teach this calibration. Returns whether those are all events.

    No set can hold a label that is none of the classes, so it teaches nothing.
    """
    whole = True
    for i in range(len(row)):
        mask[i] = tags[i]["teaches"] and row[i] >= since and not (classify and label[i] < 0)
        whole &= mask[i]
    return whole


_TRAINING_MASK = Direct(_training_mask)


class Forecaster(Stateful):
    """All that is learned from one calibration on."""

    state = {
        "scorers": "scorers",
        "candidates": "candidates",
        "selector": "selector",
        "screen": "screen",
        "adjuster": "adjuster",
        "guard": "guard",
        "batches": "_batches",
        "baseline": "baseline",
        "since": "since",
        "few_batches": "few_batches",
    }

    def __init__(self, recipe: Recipe, setup: Setup, per: str, changes: list[Change]) -> None:
        self._setup = setup
        self.scorers: list[Scorer] = []
        """The fixed score, and then those of the candidates."""
        self._scorer(recipe.fixed)
        self._scorer_of = [self._scorer(spec.score) for spec in recipe.candidates]
        self.candidates = [
            _CANDIDATES[per](spec, replace(setup, owner=f"{setup.owner}/candidate {place}"))
            for place, spec in enumerate(recipe.candidates)
        ]
        self.selector = Selector(recipe, setup, changes) if recipe.detectors else None
        self.screen = recipe.screen(setup) if recipe.screen else None
        own = replace(setup, owner=f"{setup.owner}/adjuster")
        self.adjuster = recipe.adjuster(own) if recipe.adjuster else None
        self.per = per
        ceiling = max(self.scorers[place].plugin.ceiling for place in self._scorer_of)
        self.guard = Guard(setup, ceiling) if recipe.policy else None
        self._batches = batches.BatchSampler(setup.seed, thins=self.guard is not None)
        # The guard judges a label by the fit that its set was made from, which may not be its scorer's.
        shifted = per == "class" or any(candidate.class_thresholds for candidate in self.candidates)
        self._fits = None
        if self.guard and (shifted or len(set(self._scorer_of)) > 1):
            self._fits = setup.column("picked fit", len(setup.classes) or 3)

        self._idle = [place for place, spec in enumerate(recipe.candidates) if spec.idles]
        self._busy = [place for place, spec in enumerate(recipe.candidates) if not spec.idles]
        self._leader = 0
        self._backlog: list[tuple[Block, Scored]] = []
        """Blocks that the idle candidates, but for the leader, have yet to take. See `catch_up`."""

        self.baseline = np.full(1, np.inf)
        """The threshold of the fixed score on the calibration rows."""
        self.since = 0
        """The first prediction of this calibration. Labels of earlier ones teach nothing."""
        self.few_batches = False

    def _scorer(self, spec: PluginSpec[Score]) -> int:
        """Return the place of this score, which all who use it share."""
        if all(scorer.spec != spec for scorer in self.scorers):
            owner = f"{self._setup.owner}/score {len(self.scorers)}"
            self.scorers.append(Scorer(spec, replace(self._setup, owner=owner)))
        return [scorer.spec for scorer in self.scorers].index(spec)

    def calibrate(self, block: Block, since: int, legacy: dict[str, Any] | None) -> tuple[int, Bools]:
        """Calibrate every plugin, for the predictions from row `since` on.

        Returns the rows' effective size, and which of them the baseline's sets miss.
        """
        fixed = self.scorers[0].calibrate(block)
        if missed := int((len(block) + 1) * Fraction(repr(self._setup.alpha))):
            self.baseline[0] = np.partition(fixed, -missed)[-missed]
        alike = batches.correlation(block, fixed)
        self.since, self.few_batches, rows = since, alike is None, block
        self._batches.calibrate(alike)
        if self.guard:
            rows = batches.sample(batches.in_time(block, fixed, self._setup.seed), self._setup.seed)
        scores = [fixed if rows is block else self.scorers[0].calibrate(rows)]
        scores += [scorer.calibrate(rows) for scorer in self.scorers[1:]]
        for candidate, place in zip(self.candidates, self._scorer_of, strict=True):
            candidate.calibrate(rows, scores[place])
        for detection in self.selector.detections if self.selector else ():
            guarded(detection.plugin.name, detection.plugin.calibrate, rows, scores[0])
        if self.screen:
            guarded(self.screen.name, self.screen.calibrate, block, self.per == "class", legacy)
        if self.adjuster:
            guarded(self.adjuster.name, self.adjuster.calibrate, block)
        return batches.effective_size(block, alike), read_only(fixed > self.baseline[0])

    def run(self, block: Block, all_teach: bool) -> tuple[Forecast, ...]:
        """Learn from the labels that teach, and return the forecast for the predictions, if any events are left."""
        if (classify := self._setup.classify) or self.since or not all_teach:
            mask = np.empty(len(block.slot), np.bool_)
            if not _TRAINING_MASK.call(block.row, block.label, block.tags, self.since, classify, mask):
                block = block.take(mask)
        trained, detected = self._batches.run(block) if self.selector else (None, None)
        whole, block = block, block if trained is None else block.take(trained)
        if not len(block.slot):
            if self.adjuster and len(whole.slot):
                adjusted(self.adjuster, whole, self._issued_fits(whole), np.full(len(whole), np.nan))
            return ()

        fit, threshold, method, regime, fixed, held = self._draft(block, detected)
        if self.adjuster:
            own = threshold if held is None else np.where(held, np.nan, threshold)
            own = self._adjusted(self.adjuster, whole, trained, fit, own)
            threshold = own if held is None else np.where(held, threshold, own)
        if self.guard:
            threshold = self.guard.widen(block, fit, threshold)
        return (
            (block.is_label, block.slot, block.tags, fit, threshold, method, regime, fixed, self.baseline),
        )

    def screened(self, forecast: Forecast | None = None) -> Bools:
        """Return for each prediction of a forecast whether the screen held it back."""
        if forecast is None:
            return np.zeros(0, np.bool_)
        is_label, method = forecast[0], forecast[5]
        return np.broadcast_to(method == 2 * len(self.candidates), is_label.shape)[~is_label]

    def _adjusted(
        self, adjuster: Adjuster, whole: Block, trained: Bools | None, fit: Floats, threshold: Floats
    ) -> Floats:
        """Return the thresholds of the `trained` events. The adjuster sees the other labels too, in their places."""
        if trained is None:
            return adjusted(adjuster, whole, fit, threshold)
        thresholds = np.full(len(whole), np.nan)
        thresholds[trained] = threshold
        return adjusted(adjuster, whole, self._issued_fits(whole), thresholds)[trained]

    def _issued_fits(self, block: Block) -> Floats:
        if self._fits is None:
            return self.scorers[self._scorer_of[0]].issued(block)
        return read_only(self._fits.values[block.slot])

    def _draft(self, block: Block, detected: Bools | None) -> Draft:
        """Run the screen, and then the other plugins on each stretch in which its alarm stays as it is."""
        if self.screen is None:
            return self._stretch(block, detected, None, False)
        alarm = self.screen.alarm is not None
        count, screened = guarded(self.screen.name, self.screen.run, block)
        if count == len(block.slot) and alarm == (self.screen.alarm is not None):
            return self._stretch(block, detected, screened, alarm)
        drafts = []
        while True:
            piece, block = block.take(slice(count)), block.take(slice(count, None))
            seen, detected = (None, None) if detected is None else np.split(detected, [count])
            *arrays, held = self._stretch(piece, seen, screened, alarm)
            drafts.append((*arrays, np.zeros(count, np.bool_) if held is None else held))
            if alarm != (alarm := self.screen.alarm is not None):
                self.note_alarm(int(piece.tags["position"][-1]))
            if not len(block):
                return cast(
                    Draft, tuple(read_only(np.concatenate(each)) for each in zip(*drafts, strict=True))
                )
            count, screened = guarded(self.screen.name, self.screen.run, block)

    def alarm(self) -> Change | None:
        """Return why the screen holds rows back, if it does."""
        return self.screen.alarm if self.screen else None

    def note_alarm(self, position: int) -> None:
        """List the start or the end of the screen's alarm as a change of regime."""
        if self.screen and self.selector:
            source, regime = (
                (self.screen, Regime.adversarial) if self.alarm() else (self.active(), self.selector.regime)
            )
            change = {
                "row": position,
                "regime": Regime(regime).name,
                "method": source.name,
                "why": source.why,
            }
            words = self.alarm() or {"evidence": "No input is broken any more.", "features": []}
            self.selector.note([change | words])

    def _stretch(self, block: Block, detected: Bools | None, screened: Screened | None, alarm: bool) -> Draft:
        fixed = self.scorers[0].run(block)
        if screened is None:
            return *self._choose(block, fixed, detected, alarm), fixed[0], None
        fit, threshold = np.empty(fixed[0].shape), np.empty(len(block))
        method = np.full(len(block), 2 * len(self.candidates))
        regime, sound = np.full(len(block), int(Regime.adversarial)), ~screened.mask
        fit[screened.mask], threshold[screened.mask] = screened.fit, screened.threshold
        if sound.any():
            own = read_only(fixed[0][sound]), read_only(fixed[1][sound])
            chosen = self._choose(
                block.take(sound), own, None if detected is None else detected[sound], alarm
            )
            fit[sound], threshold[sound], method[sound], regime[sound] = chosen
        return read_only(fit), threshold, read_only(method), read_only(regime), fixed[0], screened.mask

    def _choose(
        self, block: Block, fixed: tuple[Floats, Floats], detected: Bools | None, alarm: bool
    ) -> tuple[Floats, Floats, Ints, Ints]:
        """Return each event's fit, threshold, method and regime."""
        scored = [fixed]
        for scorer in self.scorers[1:]:
            scored.append(scorer.run(block))
        regime, picks, mixed = _NONE, _FIRST, False
        if self.selector:
            regime, picks, mixed = self.selector.run(block, fixed[1], detected, alarm)
        if self.guard is None:
            fit, score = scored[-1]
            fit, threshold, pooled = self.candidates[0].run(block, fit, score, None)
        else:
            fit, threshold, pooled = self._picked(block, scored, picks, mixed)
            if self._fits is not None:
                fit = read_only(as_issued(fit, block.is_label, block.slot, self._fits.values))
        return (
            fit,
            threshold,
            picks if pooled is None else read_only(picks + len(self.candidates) * pooled),
            regime,
        )

    def _picked(self, block: Block, scored: Scored, picks: Ints, mixed: bool) -> Issue:
        """Run every candidate, and return each event's fit and threshold from the one that was picked."""
        first, puts_off = picks.item(0), not mixed and len(picks) <= _FEW
        if not puts_off or first != self._leader:
            self.catch_up()
        if puts_off:
            self._leader = first
            self._backlog.append((block, scored))
            for place in self._busy:
                if place != first:
                    self.candidates[place].run(block, *scored[self._scorer_of[place]], None)
            return self.candidates[first].run(block, *scored[self._scorer_of[first]], None)

        wanted = [picks == place for place in range(len(self.candidates))]
        issues = [
            candidate.run(block, *scored[place], rows)
            for candidate, place, rows in zip(self.candidates, self._scorer_of, wanted, strict=True)
        ]
        fit, threshold, pooled = issues[first]
        for rows, (own_fit, own_threshold, own_pooled) in zip(wanted, issues, strict=True) if mixed else ():
            threshold = np.where(rows, own_threshold, threshold)
            fit = fit if own_fit is fit else read_only(np.where(rows[:, None], own_fit, fit))
            pooled = None if pooled is None or own_pooled is None else np.where(rows, own_pooled, pooled)
        return fit, threshold, pooled

    def catch_up(self) -> None:
        """Give the idle candidates the blocks that they have put off, as one. Do this before slots move or a save."""
        behind = [place for place in self._idle if place != self._leader]
        if self._backlog and behind:
            blocks, scored = zip(*self._backlog, strict=True)
            block, joined = Block.join(blocks), {}
            for place in behind:
                if (scorer := self._scorer_of[place]) not in joined:
                    arrays = zip(*(each[scorer] for each in scored), strict=True)
                    joined[scorer] = [read_only(np.concatenate(pieces)) for pieces in arrays]
                fit, score = joined[scorer]
                self.candidates[place].run(block, fit, score, np.zeros(len(block), np.bool_))
        self._backlog = []

    def active(self) -> Candidate:
        """Return the candidate that was picked last."""
        return self.candidates[self.selector.pick if self.selector else 0]

    def detectors(self) -> list[Plugin]:
        return [detection.plugin for detection in self.selector.detections] if self.selector else []

    def plugins(self) -> list[Plugin]:
        methods = [plugin for candidate in self.candidates for plugin in candidate.plugins]
        policy = [self.selector.policy] if self.selector and self.selector.policy else []
        return [*(scorer.plugin for scorer in self.scorers), *methods, *self.detectors(), *policy]

    def promise(self) -> Guarantee:
        policy = self.selector and self.selector.policy
        return self.active().scoped(
            policy.guarantee if policy else self.candidates[0].promise(), bool(policy)
        )


class WarmUp(Stateful):
    """Stands in until the first labels have calibrated a pipeline: split conformal on those that have matured."""

    state = {"candidate": "candidate"}
    method = "split"

    def __init__(self, recipe: Recipe, setup: Setup, most: int) -> None:
        self._scorer, self._classify = Scorer(recipe.fixed, setup), setup.classify
        self.candidate = Candidate(CandidateSpec(self.method, recipe.fixed, (), most), setup)

    def run(self, block: Block) -> tuple[Forecast, ...]:
        block = block.take(~block.is_label | (block.tags["matured"] & coverable(block, self._classify)))
        if not len(block):
            return ()
        fit, threshold, _ = self.candidate.run(block, *self._scorer.run(block), None)
        return ((block.is_label, block.slot, block.tags, fit, threshold, _NONE, _NONE, fit, threshold),)
