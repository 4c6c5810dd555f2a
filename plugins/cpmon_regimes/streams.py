"""What the detector watches: each event as one bin in each of several streams.

A prediction is read in its inputs, and in the size and sign of error that such inputs had in the reference.
A label is read in its size (the fixed score), its sign (the residual, or whether the top class was wrong),
and in what is left of both once the expected part is taken off. Under covariate shift, what is left keeps
its mean, as far as an additive model can tell.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from cpmon.plugin import Array, Bools, Floats, Stateful, kernel
from cpmon_shared import bins
from cpmon_shared.bins import BINS, bin_of

SIZE, SIGN, SIZE_LEFT, SIGN_LEFT, SIZE_EXPECTED, SIGN_EXPECTED, INPUTS = range(7)
"""The streams. Labels feed those before `SIZE_EXPECTED`, and input j is stream `INPUTS + j`."""
UPPER = ndtr(np.array([-2.3, -1.7, -1.2, -0.8, -0.4, 0.0, 0.4, 0.8, 1.2, 1.6, 2.0, 2.35, 2.7, 4.5]))
"""The ranks that sizes are cut at. The last bin lies beyond the whole reference."""
MOST_TERMS = 24


class Reference(NamedTuple):
    """The calibration rows as the streams see them."""

    found: Array
    """Each row's bin in each stream, in time order."""
    share: Floats
    """The estimated probability of each bin of each stream."""
    values: Floats
    """What each bin stands for, on a standard scale."""


class Streams(Stateful):
    """The bins of every stream, and the additive model of size and sign on the inputs."""

    state = ("edges", "normal", "effects")

    def fit(
        self, inputs: Array, categorical: Bools, size: Floats, sign: Floats, explaining: int | None = None
    ) -> Reference:
        """Learn from the calibration rows."""
        edges = bins.edges_of(inputs, categorical)
        found = bins.binned(edges, inputs)
        terms = bins.terms(bins.normal_scores(bins.shares(edges, bins.totals(found))))

        plain = np.array([bins.number_edges(size, UPPER), bins.number_edges(sign)])
        outcomes = np.array([np.searchsorted(plain[SIZE], size), np.searchsorted(plain[SIGN], sign)])
        outcomes = outcomes.clip(max=bins.NULL)
        self.normal = _exact(bins.normal_scores(bins.shares(plain, bins.totals(outcomes.T))))
        observed = np.take_along_axis(self.normal, outcomes, axis=1)
        self.effects = np.zeros((2, len(edges), BINS))
        for effects, each in zip(self.effects, observed, strict=True):
            effects[:explaining] = _exact(_additive(found[:, :explaining], terms[:explaining], each))

        expected = self.effects[:, np.arange(len(edges)), found].sum(axis=2)
        left = observed - expected
        derived = [bins.number_edges(left[SIZE], UPPER), *map(bins.number_edges, (left[SIGN], *expected))]
        self.edges = np.vstack([plain, *derived, edges])
        reference = self.read(inputs, size, sign)

        share = bins.shares(self.edges, counts := bins.totals(reference))
        values = bins.normal_scores(share)
        for stream, rest in zip((SIZE_LEFT, SIGN_LEFT), left, strict=True):
            # Ranks would not keep the mean.
            held = np.flatnonzero(counts[stream])
            means = np.bincount(reference[:, stream], rest, BINS)[held] / counts[stream, held]
            values[stream] = np.interp(np.arange(BINS), held, (means - rest.mean()) / max(rest.std(), 1e-9))
        return Reference(reference, share, values)

    def read(self, inputs: Array, size: Floats, sign: Floats) -> Array:
        """Return the bins of these events, with shape (events, streams)."""
        return _read(self.edges, self.normal, self.effects, inputs, size, sign)


def _exact(values: Floats) -> Floats:
    """Round so that sums are exact in any order: ties in the reference must be ties in live rows too."""
    return np.round(values * 4096) / 4096


def _additive(found: Array, terms: Floats, target: Floats) -> Floats:
    """Fit the target by forward selection of terms that stand out. Returns each bin's effect."""
    rows, columns = found.shape
    share = bins.totals(found)[:, None] / rows
    terms = terms - (terms * share).sum(axis=2, keepdims=True)
    # A bin of very few rows is judged as if it had five.
    energy = np.maximum(rows * (terms**2 * share).sum(axis=2), 5)
    effects, target = np.zeros((columns, BINS)), target - target.mean()
    residual = target
    picked: list[tuple[np.intp, ...]] = []
    while len(picked) < min(MOST_TERMS, rows // 20) and residual.var() > 1e-9:
        agreement = (terms * bins.totals(found, residual)[:, None]).sum(axis=2)
        merit = agreement**2 / energy / residual.var() - bins.hurdles(columns)
        if merit.max() < 0:
            break
        picked.append(np.unravel_index(merit.argmax(), merit.shape))
        design = np.column_stack([terms[j, k][found[:, j]] for j, k in picked])
        slopes = np.linalg.lstsq(design, target)[0]
        residual, effects[:] = target - design @ slopes, 0.0
        for (j, k), slope in zip(picked, slopes, strict=True):
            effects[j] += slope * terms[j, k]
    return effects


@kernel
def _read(edges: Floats, normal: Floats, effects: Floats, inputs: Array, size: Floats, sign: Floats) -> Array:
    found, values = np.empty((len(inputs), len(edges)), np.uint8), np.empty(INPUTS)
    for i in range(len(inputs)):
        expected_size = expected_sign = 0.0
        # A reference of release 0.1.0 lacks the last inputs.
        for j in range(len(edges) - INPUTS):
            found[i, INPUTS + j] = place = bin_of(edges, INPUTS + j, inputs[i, j])
            expected_size += effects[SIZE, j, place]
            expected_sign += effects[SIGN, j, place]
        values[SIZE], values[SIZE_EXPECTED] = size[i], expected_size
        values[SIGN], values[SIGN_EXPECTED] = sign[i], expected_sign
        for stream in range(INPUTS):
            found[i, stream] = place = bin_of(edges, stream, values[stream])
            if stream <= SIGN:
                values[SIZE_LEFT + stream] = normal[stream, place] - values[SIZE_EXPECTED + stream]
    return found
