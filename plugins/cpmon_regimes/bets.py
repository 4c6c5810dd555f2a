"""The bets against the reference, each a CUSUM e-detector (Shin, Ramdas and Rinaldo, 2024).

A bet pays L(bin) / (1 + r sd(L)), where L is the likelihood ratio of one kind of shift. By Cauchy-Schwarz its
mean payoff is at most 1 under every distribution within a chi-square distance r of the reference, so r allows
for both the reference's sampling error and shifts too small to matter. An account holds the logarithm of its
wealth as a whole number, and restarts when that falls below 0, so no quiet period leaves it in debt.
"""

from typing import NamedTuple

import numpy as np

from cpmon.plugin import Array, Floats, Stateful, inline, kernel
from cpmon_regimes.streams import SIGN_LEFT, SIZE, SIZE_EXPECTED, SIZE_LEFT, Reference
from cpmon_shared import bins
from cpmon_shared.bins import BINS, NULL
from cpmon_shared.kernels import Packed

NAT = 1024
"""One nat of evidence, in the units of an account."""
BETS, TAIL = 32, 16
"""Accounts per stream. Those from `TAIL` on bet on single bins, or for sizes on the far tail."""
FAINT, WEAK, STRONG = 0.05, 0.09, 0.45
"""The sizes of shift that are bet on, as Kullback-Leibler divergences. A normal mean that moves 1 has 0.5."""
INPUT_RUN, LABEL_RUN = 1e5, 1e4
"""The alarm level is this many events times the number of accounts."""


class Accounts(NamedTuple):
    """What a kernel needs of `Bets`. Each array has one entry per stream."""

    gains: Array
    """What each bin pays each account."""
    wealth: Array
    bar: Array
    """The wealth that raises an alarm."""
    pace: Floats
    """How much of an independent row's evidence each row holds."""


class Bets(Stateful):
    """The accounts of every stream, what each bin pays them, and the wealth that raises an alarm."""

    state = ("share", "gains", "wealth", "bar", "pace")

    def __init__(self, model_error: float, falls: bool) -> None:
        """What the additive model leaves gets `model_error` more tolerance. `falls` bets on less size too."""
        self._model_error, self._falls = model_error, falls

    def fit(self, reference: Reference) -> None:
        found, self.share, values = reference
        rows, streams = found.shape
        memory = _memory(values[np.arange(streams), found])
        payoff = _tilts(self.share, *_shifts(self.share, values, self._falls))

        error = np.sqrt(memory / rows)[:, None]
        tolerance = np.tile(np.maximum(2.1 * error + 15 / rows, 0.08), BETS)
        tolerance[SIZE, TAIL:] = np.maximum(error[SIZE], max(15 / rows, 0.03))
        tolerance[[SIZE_LEFT, SIGN_LEFT], :TAIL] += self._model_error
        tolerance[SIZE_LEFT, TAIL:] += self._model_error / 8
        spread = np.sqrt(_mean(self.share, (payoff - 1) ** 2))
        # With few rows the estimated shares are far from the counted ones, and neither may look like a shift.
        price = np.maximum(_mean(bins.totals(found) / rows, payoff), 1) + tolerance[..., None] * spread
        gains = np.floor(NAT * np.log(np.maximum(payoff / price, 1e-9)))
        self.gains = np.ascontiguousarray(gains.transpose(0, 2, 1), np.int16)

        # Rows that depend on one another hold less evidence. A payoff to a power below 1 is still fair.
        peak = _peaks(self.gains, found) / NAT
        self.pace = np.minimum(1 / memory, 9 / np.maximum(peak, 9))
        fed_by_labels = np.arange(streams) < SIZE_EXPECTED
        level = np.where(fed_by_labels, LABEL_RUN * BETS, INPUT_RUN * BETS * (streams - SIZE_EXPECTED))
        self.bar = np.ceil(NAT * np.log(level) / self.pace).astype(np.int32)
        self.wealth = np.zeros((streams, BETS), np.int32)

    def accounts(self) -> Packed:
        """Return the fields of `Accounts`."""
        return self.gains, self.wealth, self.bar, self.pace

    def levels(self) -> Floats:
        """Return how far each stream is on its way to an alarm, from 0 to 1."""
        return np.asarray(self.wealth.max(axis=1) / self.bar)

    def e_value(self, stream: int) -> float:
        return float(np.exp(self.wealth[stream].max() * self.pace[stream] / NAT))


def _mean(share: Floats, values: Floats) -> Floats:
    return np.asarray((share[:, None] * values).sum(axis=2, keepdims=True))


def _memory(series: Floats) -> Floats:
    """Return how many rows of each column are worth one independent row, from its first autocorrelations."""
    series, noise = series - series.mean(axis=0), len(series) ** -0.5
    products = np.array([(series[lag:] * series[:-lag]).sum(axis=0) for lag in range(1, 13)])
    correlation = products / np.maximum((series**2).sum(axis=0), 1e-9)
    clear = np.cumprod(correlation > noise, axis=0) * (correlation[0] > 2 * noise)
    return np.asarray(1 + 2 * (correlation * clear).sum(axis=0))


def _shifts(share: Floats, z: Floats, falls: bool) -> tuple[Floats, Floats]:
    """Return the direction of each bet as a function of the bin, and its size. A direction of 0 is no bet."""
    moves = [z, -z, z.clip(0), (-z).clip(0), z.clip(1), (-z).clip(1), z**2, -abs(z)]
    single = np.broadcast_to(np.eye(BINS), (len(z), BINS, BINS))
    direction = np.concatenate([np.stack(moves * 2, axis=1), single], axis=1)
    size = np.tile(np.repeat([WEAK, STRONG, WEAK, WEAK], len(moves)), (len(z), 1))

    # Labels that crowd into single bins, or into the middle, do no harm.
    direction[:SIZE_EXPECTED, TAIL - 1 :] = direction[:SIZE_EXPECTED, len(moves) - 1] = 0.0
    for stream in (SIZE, SIZE_LEFT):
        top = np.flatnonzero(share[stream, :NULL])[-1]
        tails = np.arange(BINS) >= top - np.arange(4)[:, None]
        direction[stream, TAIL : TAIL + 8], size[stream, TAIL + 4 :] = np.tile(tails, (2, 1)), STRONG
    # Larger scores cost coverage, so a fainter rise matters.
    size[[[SIZE], [SIZE_LEFT]], [0, 2, 4]] = FAINT
    # The additive model speaks of means alone.
    direction[SIZE_LEFT : SIGN_LEFT + 1, np.flatnonzero(np.arange(TAIL) % len(moves) > 1)] = 0.0
    direction[[[SIZE], [SIZE_LEFT]], np.arange(1, TAIL, 2)] *= falls
    direction[SIZE, len(moves) - 2 : TAIL : len(moves)] *= falls
    return direction, size


def _tilts(share: Floats, direction: Floats, size: Floats) -> Floats:
    """Return the likelihood ratios exp(slope * direction) / mean whose slopes reach the given sizes."""
    centred = (direction - _mean(share, direction)) * (share > 0)[:, None]
    scaled = centred / np.maximum(np.sqrt(_mean(share, centred**2)), 1e-6)
    scaled -= scaled.max(axis=2, keepdims=True)
    slope = np.ones_like(size[..., None])
    for step in 0.5 ** np.arange(1, 13):
        ratio = np.exp(slope * scaled)
        ratio /= _mean(share, ratio)
        slope += step * np.sign(size[..., None] - _mean(share, ratio * np.log(ratio + 1e-300)))
    return np.asarray(ratio)


@inline
def settle(gains: Array, wealth: Array, stream: int, place: int, bar: int) -> int:
    """Pay a stream's accounts for one bin, and return the richest. None holds more than the bar."""
    richest, nothing = np.int32(0), np.int32(0)
    for k in range(wealth.shape[1]):
        held = min(max(np.int32(wealth[stream, k] + gains[stream, place, k]), nothing), np.int32(bar))
        wealth[stream, k], richest = held, max(richest, held)
    return int(richest)


@kernel
def _peaks(gains: Array, reference: Array) -> Floats:
    """Return the most that each stream would have won on the reference itself."""
    wealth, peak = np.zeros((len(gains), BETS), np.int32), np.zeros(len(gains))
    for i in range(len(reference)):
        for stream in range(len(gains)):
            peak[stream] = max(peak[stream], settle(gains, wealth, stream, reference[i, stream], 2**30))
    return peak
