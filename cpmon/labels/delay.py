"""How late labels are: on average, at the most, and whether that depends on their outcome.

A label's *lag* is the time by which labels of later predictions have overtaken it. The *horizon* lies beyond
nearly all lags, so a cohort of predictions that is older has all the labels that it will get.
"""

from typing import Any

import numpy as np

from cpmon.engine.jit import Floats, scan

_MEAN_MEMORY = 200
_SHORTEST, _BUCKETS, _LAG_MEMORY = 1e-3, 160, 4000
"""Lags are counted in buckets, four to a doubling from a millisecond on. The counts are halved when they are
this many more than ten times the predictions that await their cohort."""
_QUANTILE, _MARGIN = 0.99, 1.5
_OUTCOMES = 4

FIELDS = [
    ("joined", "i8"),
    ("delay_rows", "f8"),
    ("delay_seconds", "f8"),
    ("last_label", "f8"),
    ("timed_predictions", "i8"),
    ("tied_predictions", "i8"),  # those with the timestamp of the one before
    ("timed_labels", "i8"),
    ("horizon", "f8"),
    ("lag_count", "f8"),
    ("lags", "f8", _BUCKETS),
    ("means", "f8", _OUTCOMES + 1),  # of the lag, and of the outcomes in `relate`
    (
        "moments",
        "f8",
        (2, _OUTCOMES + 1),
    ),  # the variance of each, and its covariance with the lag, times the count
]


@scan
def count_delay(gate: Any, rows: int, stamp: float, arrived: float, clock: float) -> None:
    """Keep running means of how many rows, and how many seconds, labels come after their predictions."""
    gate["joined"] += 1
    step = 1 / min(gate["joined"], _MEAN_MEMORY)
    gate["last_label"] = arrived if np.isnan(clock) else clock
    gate["delay_rows"] += step * (rows - gate["delay_rows"])
    seconds = (clock if np.isnan(arrived) else arrived) - stamp
    if seconds >= 0:
        before = seconds if np.isnan(gate["delay_seconds"]) else gate["delay_seconds"]
        gate["delay_seconds"] = before + step * (seconds - before)


@scan
def count_lag(gate: Any, lag: float, behind: int, weight: float) -> None:
    """Count a label's lag, and move the horizon. `behind` predictions await their cohort."""
    lags = gate["lags"]
    lags[min(int(4 * np.log2(lag / _SHORTEST)) + 1, _BUCKETS - 1) if lag >= _SHORTEST else 0] += weight
    gate["lag_count"] += weight
    if gate["lag_count"] >= _LAG_MEMORY + 10 * behind:
        gate["lag_count"] /= 2
        for bucket in range(_BUCKETS):
            lags[bucket] /= 2
    if lag * _MARGIN > gate["horizon"] or (gate["horizon"] and gate["timed_labels"] % 64 == 0):
        bucket, beyond = _BUCKETS, 0.0
        while bucket and beyond <= (1 - _QUANTILE) * gate["lag_count"]:
            bucket -= 1
            beyond += lags[bucket]
        gate["horizon"] = _MARGIN * _SHORTEST * 2 ** (bucket / 4) if bucket else 0.0


@scan
def relate(gate: Any, lag: float, label: float, propensity: float, outputs: Floats, i: int) -> None:
    """Update the covariances of the lag with the label, its propensity, and the side and size of the model's error."""
    if outputs.shape[1] > 1:
        error = 1 - outputs[i, int(label)] if label >= 0 else 1.0
    else:
        error = label - outputs[i, 0] if outputs.shape[1] else 0.0
    means, moments = gate["means"], gate["moments"]
    gate["timed_labels"] += 1
    lag_gap = np.sqrt(lag) - means[0]
    picked = propensity if propensity > 0 else 1.0
    for j, value in enumerate((np.sqrt(lag), np.arcsinh(label), picked, np.sign(error), np.sqrt(abs(error)))):
        gap = value - means[j]
        means[j] += gap / gate["timed_labels"]
        moments[0, j] += gap * (value - means[j])
        moments[1, j] += lag_gap * (value - means[j])


@scan
def horizon(gate: Any, given: float) -> float:
    """Return how many seconds a label is held at the most: as `given`, or 0 if lags prove unrelated to outcomes."""
    if not np.isnan(given):
        return given
    # Rows that share a timestamp are one unit of evidence, so their labels must be let go together.
    mostly_tied = 2 * gate["tied_predictions"] >= gate["timed_predictions"]
    if gate["horizon"] and gate["timed_labels"] >= 200 and not mostly_tied:
        moments, noise = gate["moments"], 0.05 + 2.5 / np.sqrt(gate["timed_labels"])
        related = False
        for j in range(1, _OUTCOMES + 1):
            related |= moments[1, j] ** 2 > noise**2 * moments[0, 0] * moments[0, j]
        return float(gate["horizon"]) if related else 0.0
    return float(gate["horizon"])
