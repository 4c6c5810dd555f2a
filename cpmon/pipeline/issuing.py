"""Makes the sets from fits and thresholds, and keeps them until their labels have been held against them."""

from typing import NamedTuple

import numpy as np

from cpmon.engine.block import LOGGED, Block
from cpmon.engine.jit import Array, Bools, Direct, Floats, Ints, read_only, scan
from cpmon.engine.ledger import Ledger
from cpmon.engine.sets import CELLS, ORIGIN, THRESHOLD, unite, write_set

REGIMES = 8
"""An answer's origin is (candidate + 1) * REGIMES + regime + 1, where -1 stands for none."""
NO_LEVEL = -1

Forecast = tuple[Bools, Ints, Array, Floats, Floats, Ints, Ints, Floats, Floats]
"""What a pipeline decided for some events: their `is_label`, `slot` and `tags`; the fit, threshold, candidate and
regime of each; and the baseline's fit and threshold. An array of one entry holds for all."""


class Answers(NamedTuple):
    """Under `max_error`: the records of some predictions, and the class that each is answered with, or `DEFERRED`."""

    record: Array
    chosen: Ints | int


ANSWERED = -1
"""Under `max_error`, that class lies in the last cell of a record's row, after the sets of all alphas."""


class Place(NamedTuple):
    """Where one alpha's sets lie in a row of answers, and in a row of baseline sets."""

    classify: bool
    cells: int
    answer: int
    baseline: int
    """For classes, the cell after a baseline set says whether its threshold was infinite."""


class Issuer:
    """Writes each prediction's answer to its record in the ledger, and its baseline set to its slot."""

    def __init__(self, ledger: Ledger, classify: bool, cells: int, alphas: int, forecasts: bool) -> None:
        self.answers, width = ledger.answers, cells + classify
        self.baselines = ledger.pending.column("baseline sets", alphas * width * forecasts)
        self.places = [
            Place(classify, cells, level * (CELLS + cells), level * width) for level in range(alphas)
        ]

    def issue(self, forecast: Forecast | Answers, level: int, inner: int) -> None:
        """Issue the sets of one alpha. They are widened to hold those of the level `inner`, if there is one."""
        if isinstance(forecast, Answers):
            self.answers.values[forecast.record, ANSWERED] = forecast.chosen
            return
        nested = NO_LEVEL if inner == NO_LEVEL else self.places[inner].answer
        _ISSUE.call(forecast, self.places[level], nested, self.answers.values, self.baselines.values)

    def answered(self, block: Block) -> Ints:
        """Return the class that each event's prediction was answered with, or `DEFERRED`."""
        return read_only(np.array(self.answers.values[block.tags["record"], ANSWERED], np.int64))

    def echo(self, block: Block) -> None:
        """Where the monitor only audits, the answer is the set that the model has served."""
        for place in self.places:
            _ECHO.call(block.is_label, block.tags, block.columns, place, self.answers.values)


@scan
def _issue(forecast: Forecast, place: Place, nested: int, answers: Floats, baselines: Floats) -> None:
    is_label, slot, tags, fit, threshold, candidate, regime, baseline_fit, baseline_threshold = forecast
    for i in range(len(slot)):
        if is_label[i]:
            continue
        record, frozen = tags[i]["record"], baseline_threshold[min(i, len(baseline_threshold) - 1)]
        origin = (candidate[min(i, len(candidate) - 1)] + 1) * REGIMES + regime[min(i, len(regime) - 1)] + 1
        answers[record, place.answer + THRESHOLD] = threshold[i]
        answers[record, place.answer + ORIGIN] = origin
        write_set(fit, i, threshold[i], place.classify, answers, record, place.answer + CELLS)
        if nested != NO_LEVEL:
            unite(answers, record, place.answer + CELLS, nested + CELLS, place.cells, place.classify)
        write_set(baseline_fit, i, frozen, place.classify, baselines, slot[i], place.baseline)
        if place.classify:
            baselines[slot[i], place.baseline + place.cells] = frozen == np.inf


@scan
def _echo(is_label: Bools, tags: Array, columns: Floats, place: Place, answers: Floats) -> None:
    for i in range(len(is_label)):
        if not is_label[i]:
            record = tags[i]["record"]
            answers[record, place.answer + THRESHOLD], answers[record, place.answer + ORIGIN] = np.nan, 0
            for cell in range(place.cells):
                answers[record, place.answer + CELLS + cell] = columns[i, LOGGED + cell]


_ISSUE, _ECHO = Direct(_issue), Direct(_echo)
