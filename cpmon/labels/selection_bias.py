"""Notices when rows are picked for labelling by the model's output, with no propensities given to make up for it.

Such labels say nothing of the coverage of all traffic. They still count and teach, but are no evidence against sets
that were made for another kind of row.
"""

from typing import Any

import numpy as np

from cpmon.engine.jit import Floats, scan
from cpmon.engine.sets import SERVED_ALREADY

FAIR, LIKE_CALIBRATION, UNREPRESENTATIVE = range(3)
"""The degrees of bias: labelled rows are like all rows, are picked as the calibration rows were, or are neither."""
_MEMORY = 200
_SURE, _MATTERS = 4.0, 0.3
"""Labelled outputs differ if they do by so many standard errors, and by so many standard deviations."""

FIELDS = [
    ("origin", "f8"),  # outputs are measured from here, which keeps their squares small
    ("reference", "f8", 2),  # the mean and the mean square of the calibration's outputs
    (
        "sums",
        "f8",
        (2, 3),
    ),  # fading count, sum and sum of squares of outputs: of all rows, and of labelled ones
    ("labelled_row", "f8"),
    ("stride", "f8"),  # how far apart labelled rows are
    ("bias", "i8"),  # that of the latest label
]


@scan
def speaks_of(method: int, bias: int) -> bool:
    """Whether labels with this bias say anything of the coverage of one of the watched methods."""
    return bias == FAIR or (bias == LIKE_CALIBRATION and method != SERVED_ALREADY)


@scan
def output(outputs: Floats, i: int) -> float:
    """Return one number for a row's outputs: the prediction, a binary model's probability, or the highest."""
    value = outputs[i, outputs.shape[1] - 1]
    for k in range(outputs.shape[1] - 1 if outputs.shape[1] > 2 else 0):
        value = max(value, outputs[i, k])
    return float(value)


def take_reference(gate: Any, outputs: Floats) -> None:
    """Start afresh from these calibration rows."""
    values = outputs.max(axis=1) if outputs.shape[1] > 2 else outputs[:, -1]
    with np.errstate(over="ignore", invalid="ignore"):
        gate["reference"] = np.mean(values - values[0]), np.mean((values - values[0]) ** 2)
    gate["origin"], gate["sums"], gate["bias"] = values[0], 0.0, FAIR


@scan
def _differs(sums: Floats, mean: float, square: float) -> bool:
    """Whether the labelled outputs have another mean or spread than these moments."""
    variance, labels = square - mean**2, sums[1, 0]
    own_mean, bar = sums[1, 1] / labels, max(_MATTERS, _SURE / np.sqrt(labels))
    spread = (sums[1, 2] / labels - 2 * mean * own_mean + mean**2) / variance
    moved = (own_mean - mean) ** 2 > bar**2 * variance
    return bool(variance > 0 and (moved or not 1 / (1 + 5 * bar) < spread < 1 + 5 * bar))


@scan
def note(gate: Any, value: float, row: int, labelled: bool) -> int:
    """Take in a prediction or a label, by its row's output. Returns a label's bias."""
    if np.isnan(gate["origin"]):
        gate["origin"] = value
    sums, value = gate["sums"], value - gate["origin"]
    for power, term in enumerate((1.0, value, value * value)):
        sums[int(labelled), power] += term
        if labelled:
            sums[0, power] *= 1 - 1 / _MEMORY
            sums[1, power] *= 1 - 1 / _MEMORY
    if not labelled:
        return FAIR

    gap = min(abs(row - gate["labelled_row"]), 100.0)
    gate["stride"] += (gap - gate["stride"]) / min(sums[1, 0] + 1, _MEMORY)
    gate["labelled_row"], gate["bias"] = row, FAIR
    sparse = gate["stride"] > 1.3 and sums[0, 0] > 1.3 * sums[1, 0]
    if sparse and _differs(sums, sums[0, 1] / sums[0, 0], sums[0, 2] / sums[0, 0]):
        unlike = _differs(sums, gate["reference"][0], gate["reference"][1])
        gate["bias"] = UNREPRESENTATIVE if unlike else LIKE_CALIBRATION
    return int(gate["bias"])
