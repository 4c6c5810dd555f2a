"""Runs a calibrated monitor's plugins over a block: scores, regime, candidates, selection and guard."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.quantiles import REACH
from cpmon.engine.state import Stateful
from cpmon.kinds import Guarantee, Plugin, Regime, Score, Setup
from cpmon.recipe import Blend, Part, Recipe
from cpmon.regime.audit import Forecast
from cpmon.regime.guard import Guard
from cpmon.stages import Candidate, Scorer, blame, build, guarded

_FIRST, _NONE = np.zeros(1, np.int64), np.full(1, -1)


class Forecaster(Stateful):
    """All that is learned from one calibration on. Its pending columns are saved apart, in `pending`."""

    state = ("scorers", "candidates", "detector", "policy", "guard", "baseline", "events", "current")

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        self.pending, self._alpha = setup.pending, setup.alpha
        self.scorers: list[Scorer] = []
        self._fixed = self._scorer(recipe.fixed, setup)
        self._lanes = [self._scorer(blend.score, setup) for blend in recipe.blends]
        self.candidates = [
            Candidate(blend, replace(setup, owner=f"candidate {place}"))
            for place, blend in enumerate(recipe.blends)
        ]
        self.detector = recipe.detector and build(recipe.detector, setup)
        self.policy = recipe.policy and build(recipe.policy, setup)
        self.guard = Guard(setup) if self.policy else None
        self._picks = setup.column("pick", dtype=np.int16) if len(set(self._lanes)) > 1 else None
        self._cutters = [each for each in self.plugins() if each.period or type(each).span is not Plugin.span]

        self.baseline = np.full(1, np.inf)
        self.events = 0
        self.changes: list[dict[str, Any]] = []
        """The changes of regime that the owner has not yet collected."""
        self.current = {"regime": 0 if self.detector else -1, "candidate": 0, "rows": 0}

    def _scorer(self, part: Part[Score], setup: Setup) -> int:
        """Return the place of this score, which all who use it share."""
        if all(scorer.part != part for scorer in self.scorers):
            self.scorers.append(Scorer(part, replace(setup, owner=f"score {len(self.scorers)}")))
        return [scorer.part for scorer in self.scorers].index(part)

    def plugins(self) -> list[Plugin]:
        methods = [plugin for candidate in self.candidates for plugin in candidate.plugins]
        others = [plugin for plugin in (self.detector, self.policy) if plugin]
        return [*(scorer.plugin for scorer in self.scorers), *methods, *others]

    def calibrate(self, block: Block, first_row: int) -> None:
        """Calibrate every plugin on labelled rows, for predictions from `first_row` on."""
        scores = [scorer.calibrate(block) for scorer in self.scorers]
        for candidate, lane in zip(self.candidates, self._lanes, strict=True):
            candidate.calibrate(block, scores[lane])
        if self.detector:
            guarded(self.detector.name, self.detector.calibrate, block, scores[self._fixed])
        if self.guard:
            self.guard.calibrate(scores[self._lanes[0]])
        missed = int((len(block) + 1) * Fraction(repr(self._alpha)))
        if missed:
            self.baseline[0] = np.partition(scores[self._fixed], -missed)[-missed]
        self.current["rows"] = first_row

    def run(self, block: Block) -> list[tuple[Block, Forecast]]:
        """Cut the block where plugins refit, and return each piece with its forecast."""
        total, done, pieces = len(block.slot), 0, []
        while done < total:
            piece = block if total <= REACH and not done else block.take(slice(done, done + REACH))
            piece.start = self.events
            for plugin in self._cutters:
                span = max(guarded(plugin.name, plugin.span, piece), 1)
                if span < len(piece.slot):
                    piece = piece.take(slice(span))
                    piece.start = self.events
            pieces.append((piece, self._forecast(piece)))
            self.events += len(piece.slot)
            done += len(piece.slot)
        return pieces

    def _forecast(self, block: Block) -> Forecast:
        scored = [scorer.run(block) for scorer in self.scorers]
        fixed_fit, fixed_score = scored[self._fixed]
        fit, score = scored[self._lanes[0]]
        if self.detector is None:
            threshold = self.candidates[0].run(block, fit, score)
            return Forecast(fit, threshold, _FIRST, _NONE, fixed_fit, self.baseline)

        regime, picks = self._select(block, fixed_score)
        first = picks[0]
        mixed = len(picks) > 1 and bool((picks != first).any())
        threshold = np.empty(len(picks))
        for place, (candidate, lane) in enumerate(zip(self.candidates, self._lanes, strict=True)):
            wanted = picks == place
            own = candidate.run(block, *scored[lane], wanted)
            if mixed:
                threshold[wanted] = own[wanted]
            elif place == first:
                threshold = own
        if self._picks is not None:
            fit, score = self._picked(block, picks, scored)
        if self.guard:
            threshold = self.guard.widen(block, fit, score, threshold)
        return Forecast(fit, threshold, picks, regime, fixed_fit, self.baseline)

    def _select(self, block: Block, score: Floats) -> tuple[Ints, Ints]:
        """Return each event's regime and candidate, and note the changes."""
        assert self.detector is not None
        plugin: Plugin = self.detector
        try:
            found, changes = self.detector.detect(block, score)
            regime = _indices(found, len(block), len(Regime))
            picks = np.zeros(len(block), np.int64)
            if self.policy:
                plugin = self.policy
                picks = _indices(self.policy.select(block, regime), len(block), len(self.candidates))
        except Exception as error:
            blame(plugin.name, "select" if plugin is self.policy else "detect", error)

        rows = self.current["rows"]
        for event, explanation in changes:
            candidate = self.candidates[picks[event]]
            where = {"row": rows + int(event - np.count_nonzero(block.is_label[:event]))}
            what = {"regime": Regime(regime[event]).name, "method": candidate.name, "why": candidate.why}
            self.changes.append(where | what | explanation)
        rows += len(picks) - int(np.count_nonzero(block.is_label))
        self.current = {"regime": int(regime[-1]), "candidate": int(picks[-1]), "rows": rows}
        return regime, picks

    def _picked(
        self, block: Block, picks: Ints, scored: list[tuple[Floats, Floats]]
    ) -> tuple[Floats, Floats]:
        """Return the fits and scores of the candidates that issued, where these use different scores."""
        assert self._picks is not None
        issued = ~block.is_label
        self._picks.values[block.slot[issued]] = picks[issued]
        lanes = np.array(self._lanes)[np.where(issued, picks, self._picks.values[block.slot])]
        fits, scores = zip(*scored, strict=True)
        events = np.arange(len(block))
        return np.stack(fits)[lanes, events], np.stack(scores)[lanes, events]

    def active(self) -> Candidate:
        """Return the candidate that was picked last."""
        return self.candidates[self.current["candidate"]]

    def promise(self) -> Guarantee:
        return self.policy.guarantee if self.policy else self.candidates[0].promise()


class WarmUp(Stateful):
    """Stands in until the first labels have calibrated a monitor: split conformal on those that have come."""

    state = ("candidate",)
    method = "split"

    def __init__(self, recipe: Recipe, setup: Setup, labels: int) -> None:
        self.pending = setup.pending
        self._scorer = Scorer(recipe.fixed, setup)
        self.candidate = Candidate(Blend(self.method, recipe.fixed, (), labels), setup)

    def run(self, block: Block) -> list[tuple[Block, Forecast]]:
        fit, score = self._scorer.run(block)
        threshold = self.candidate.run(block, fit, score)
        return [(block, Forecast(fit, threshold, _NONE, _NONE, fit, threshold))]


def _indices(answer: Any, events: int, count: int) -> Ints:
    indices = np.ascontiguousarray(answer, np.int64)
    # As unsigned numbers, negative ones are too large.
    if indices.shape != (events,) or indices.view(np.uint64).max() >= count:
        raise ValueError(f"it must return one whole number from 0 to {count - 1} for each event")
    return indices
