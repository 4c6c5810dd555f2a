"""Notices when rows are picked for labelling by the model's output, with no chances given to make up for it.

Such labels say nothing of the coverage of all traffic. They are marked in the CHANCE column, and then still count
and teach, but are no evidence against a method that was calibrated on another kind of row.
"""

from typing import Any

import numpy as np

from cpmon.engine.jit import Floats, scan

PICKED, NO_EVIDENCE = 0.0, -1.0
"""The marks, which no chance can be: no evidence against what the model serves, and none at all."""
_MEMORY = 200
_SURE, _MATTERS = 4.0, 0.3
"""Labelled outputs differ if they do by so many standard errors, and by so many standard deviations."""

PICKING = [
    ("origin", "f8"),
    ("reference", "f8", 2),  # the mean and the mean square of the calibration's outputs
    (
        "sums",
        "f8",
        (2, 3),
    ),  # fading count, sum and sum of squares of outputs: of all rows, and of labelled ones
    ("last_row", "f8"),
    ("stride", "f8"),  # how far apart labelled rows are
    ("mark", "f8"),
]


@scan
def output(outputs: Floats, i: int) -> float:
    """Return one number for a row's outputs: the prediction, a binary model's probability, or the highest."""
    value = outputs[i, outputs.shape[1] - 1]
    for k in range(outputs.shape[1] - 1 if outputs.shape[1] > 2 else 0):
        value = max(value, outputs[i, k])
    return float(value)


@scan
def take_reference(book: Any, outputs: Floats) -> None:
    """Start afresh from these calibration rows."""
    book["origin"], book["mark"] = output(outputs, 0), np.nan
    for power in range(3):
        book["sums"][0, power] = book["sums"][1, power] = 0.0
    for power in range(2):
        book["reference"][power] = 0.0
        for i in range(len(outputs)):
            book["reference"][power] += (output(outputs, i) - book["origin"]) ** (power + 1) / len(outputs)


@scan
def _differs(sums: Floats, mean: float, square: float) -> bool:
    """Whether the labelled outputs have another mean or spread than these moments."""
    variance, labels = square - mean**2, sums[1, 0]
    own_mean, bar = sums[1, 1] / labels, max(_MATTERS, _SURE / np.sqrt(labels))
    spread = (sums[1, 2] / labels - 2 * mean * own_mean + mean**2) / variance
    moved = (own_mean - mean) ** 2 > bar**2 * variance
    return bool(variance > 0 and (moved or not 1 / (1 + 5 * bar) < spread < 1 + 5 * bar))


@scan
def note(book: Any, value: float, row: int, labelled: bool) -> float:
    """Take in a prediction or a label, by its row's output. Returns a label's mark, or NaN."""
    if np.isnan(book["origin"]):
        book["origin"] = value
    sums, value = book["sums"], value - book["origin"]
    for power, term in enumerate((1.0, value, value * value)):
        sums[int(labelled), power] += term
        if labelled:
            sums[0, power] *= 1 - 1 / _MEMORY
            sums[1, power] *= 1 - 1 / _MEMORY
    if not labelled:
        return np.nan

    book["stride"] += (min(abs(row - book["last_row"]), 100.0) - book["stride"]) / min(
        sums[1, 0] + 1, _MEMORY
    )
    book["last_row"], book["mark"] = row, np.nan
    sparse = book["stride"] > 1.3 and sums[0, 0] > 1.3 * sums[1, 0]
    if sparse and _differs(sums, sums[0, 1] / sums[0, 0], sums[0, 2] / sums[0, 0]):
        unlike = _differs(sums, book["reference"][0], book["reference"][1])
        book["mark"] = NO_EVIDENCE if unlike else PICKED
    return float(book["mark"])
