"""Estimates the ratio of the live input density to that of the calibration window, without labels.

The ratio is exp(sum of one effect per input), the form that a logistic classifier's odds have. The effects
are raked until the weighted window matches the live rows in every slope, bend and bin that differs clearly.
Where none does, all weights are exactly 1.
"""

from collections.abc import Callable

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Stateful, kernel, scan
from cpmon_shared import bins
from cpmon_shared.bins import BINS, SMOOTH, bin_of

FEWEST_ROWS = 32
"""Live rows that it takes to refit. A large window waits for a 64th of its size, which bounds the cost."""
FADING = 0.8
"""What is left of earlier live rows at a refit, as long as the new ones are like them."""
SWEEPS = 6
STEEPEST = 8.0
"""One step changes no log-weight by more, since a bin that the window has all but lost would ask for any amount."""
STRICTER = np.r_[-2.0, -2.0, 4.0, np.full(BINS, 10.0)]
"""Added to each term's hurdle. A needless slope costs little, but a bend or bin makes a few rows heavy."""


class DensityRatio(Stateful):
    """The bins of the window's rows, the counts of live rows, and the effects that were last fitted."""

    state = ("edges", "terms", "window", "entered", "fitted", "live", "fresh", "effects", "cap")
    taken = 0
    """How many live rows `catch_up` has just taken in."""

    def fit(self, inputs: Array, categorical: Bools, capacity: int | None) -> None:
        """Start from the calibration rows. With a capacity, labelled rows slide through a window."""
        self.edges = bins.edges_of(inputs[bins.sample(len(inputs))], categorical)
        found = bins.binned(self.edges, inputs)
        normal = bins.normal_scores(bins.shares(self.edges, bins.totals(found)))
        self.terms = bins.terms(normal)[:, :SMOOTH].copy()
        kept = found[-(capacity or len(found)) :]
        self.window = np.zeros((len(self.edges), capacity or len(found)), np.uint8)
        self.window[:, : len(kept)], self.entered = kept.T, np.array([len(kept)])
        self.live, self.fresh, self.effects = (np.zeros((len(self.edges), BINS)) for _ in range(3))
        self.fitted, self.cap = len(kept), 1.0

    def aim(self, inputs: Array) -> None:
        """Take these rows as the live ones, for good."""
        self.live = bins.totals(bins.binned(self.edges, inputs))

    def weigh(self, inputs: Array, is_label: Bools, slides: bool, learns: bool) -> Floats:
        """Return the ratio at each event. Predictions count as live rows, and labels enter the window."""
        own = self.edges, self.effects, self.fresh, self.window, self.entered
        return _weigh(*own, inputs, is_label, slides, learns, self.cap)

    def catch_up(self) -> bool:
        """Take in the live rows since the last refit, if there are enough of them for another."""
        if self.fresh[0].sum() < max(FEWEST_ROWS, min(self.entered[0], self.window.shape[1]) / 64):
            return False
        self.taken = int(self.fresh[0].sum())
        changed = _differ(self.terms, self.fresh, self.live, bins.hurdles(len(self.edges)) + 4)
        self.live = self.fresh + self.live * (0.0 if changed else FADING)
        self.fresh = np.zeros_like(self.fresh)
        return True

    def stands_still(self) -> bool:
        """Whether no label has entered the window since the last refit."""
        return bool(self.entered[0] == self.fitted)

    def refit(self, cap_of: Callable[[Floats], float]) -> Floats:
        """Return the window's new weights, oldest first. `cap_of` says from the raw ones where to cap them."""
        self.fitted = entered = int(self.entered[0])
        size = min(entered, self.window.shape[1])
        hurdles = bins.hurdles(len(self.edges)) + STRICTER
        self.effects, weights = _rake(self.terms, self.window, size, self.live, hurdles)
        self.cap = cap_of(weights)
        weights = np.minimum(weights, self.cap)
        oldest = entered % size
        return np.concatenate((weights[oldest:], weights[:oldest]))


@kernel
def _weigh(
    edges: Floats,
    effects: Floats,
    fresh: Floats,
    window: Array,
    entered: Array,
    inputs: Array,
    is_label: Bools,
    slides: bool,
    learns: bool,
    cap: float,
) -> Floats:
    ratio = np.empty(len(inputs))
    for i in range(len(inputs)):
        total, enters, at = 0.0, slides and is_label[i], entered[0] % window.shape[1]
        for j in range(len(edges)):
            place = bin_of(edges, j, inputs[i, j])
            total += effects[j, place]
            if enters:
                window[j, at] = place
            elif learns and not is_label[i]:
                fresh[j, place] += 1
        entered[0] += enters
        ratio[i] = min(np.exp(total), cap)
    return ratio


@scan
def _term(terms: Floats, term: int, place: int) -> float:
    """Return one of a column's `bins.terms` at a bin. Only the smooth ones are stored; each other picks one bin."""
    return float(terms[term, place]) if term < SMOOTH else 1.0 * (term - SMOOTH == place)


@kernel
def _widest_gap(terms: Floats, one: Floats, other: Floats, hurdles: Floats) -> tuple[int, float]:
    """Compare two sets of bin counts. Returns the term that clears its hurdle by most, or -1.

    With it comes the tilt that takes `other` towards `one`: a Newton step, damped by pooling the variance.
    """
    ones = others = 0.0
    for place in range(BINS):
        ones, others = ones + one[place], others + other[place]
    best, most, tilt = -1, 0.0, 0.0
    for term in range(len(hurdles)):
        gap = mean = square = 0.0
        for place in range(BINS) if term < SMOOTH else range(term - SMOOTH, term - SMOOTH + 1):
            value, first, second = _term(terms, term, place), one[place] / ones, other[place] / others
            gap += value * (first - second)
            mean += value * (first + second) / 2
            square += value * value * (first + second) / 2
        variance = square - mean * mean + 1e-9
        merit = gap * gap / variance / (1 / ones + 1 / others) - hurdles[term]
        if merit > most:
            best, most, tilt = term, merit, gap / variance
    return best, tilt


@kernel
def _differ(terms: Floats, one: Floats, other: Floats, hurdles: Floats) -> bool:
    differ = False
    for j in range(len(terms)):
        differ |= _widest_gap(terms[j], one[j], other[j], hurdles)[0] >= 0
    return differ


@kernel
def _rake(terms: Floats, window: Array, size: int, live: Floats, hurdles: Floats) -> tuple[Floats, Floats]:
    """Return the effects, and the weights that they give to the window's rows, which average 1."""
    effects, weights = np.zeros((len(terms), BINS)), np.ones(size)
    held, factor, hurdle = np.empty(BINS), np.empty(BINS), np.empty((len(terms), len(hurdles)))
    for sweep in range(SWEEPS):
        settled = True
        for j in range(len(terms)):
            if sweep == 0:
                for term in range(len(hurdles)):
                    hurdle[j, term] = hurdles[term]
            held[:] = 0.0
            for row in range(size):
                held[window[j, row]] += weights[row]
            term, tilt = _widest_gap(terms[j], live[j], held, hurdle[j])
            if term < 0:
                continue
            # Once a term is in, it is fitted closely, and so is the input's slope.
            hurdle[j, 0] = min(hurdle[j, 0], 1.0)
            settled, hurdle[j, term], total = False, 0.1, 0.0
            for place in range(BINS):
                factor[place] = np.exp(min(max(tilt * _term(terms[j], term, place), -STEEPEST), STEEPEST))
                total += factor[place] * held[place]
            for place in range(BINS):
                factor[place] *= size / total
                effects[j, place] += np.log(factor[place])
            for row in range(size):
                weights[row] *= factor[window[j, row]]
        if settled:
            break
    return effects, weights
