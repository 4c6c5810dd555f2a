"""What the latest labels of a regression say about the next: quick learners on what the network left over."""

from typing import Any, TypeAlias

import numpy as np

from cpmon.plugin import Array, inline, kernel, reduction
from cpmon_scores.learned.network import HIDDEN, TINY

Record: TypeAlias = Any
"""One item of a structured array."""

BELOW, ABOVE = range(2)
SHIFTS = 6
"""How many signals `read` gives for the centre."""
_START = 15

RECENT = np.dtype(
    [(name, "i8") for name in ("labels", "row", "errors")]
    + [(name, "f8") for name in ("bias", "unit", "size", "label", "residual", "error")]
    + [("first", "f8", _START)]
    + [(name, "f8", 2) for name in ("edge", "ties", "excess", "missed")]
    + [(name, "f4", HIDDEN) for name in ("hidden", "drift", "change")]
)
"""
labels, row, errors  how many labels came, the row of the newest, and how many showed an error
bias, first          the model's mean residual, and the first residuals, whose median it starts from
unit, size           the typical error around that bias (0 until there is one), and that of the network
label, hidden        the newest label, and the hidden layer of its row
residual, error      what the network, and what the issued centre, left of that label
edge, ties           on each side the outermost label, and how often it came
excess, missed       on each side how far, and how often, labels lay beyond the reach of late
drift, change        weights on the hidden layer, and on how it differs from the newest label's
"""

_LEVEL, _NOISE = range(2)
_CELL_BITS = 2
_TIES = 5


def new_tables(inputs: int) -> Array:
    """Return the recent residual, and log size of the error, in each of 64 cells of each input."""
    return np.zeros((inputs, 256 >> _CELL_BITS, 2), np.float32)


@inline
def clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@kernel
def note(recent: Record, row: int, label: float, prediction: float) -> None:
    """Count a label, and follow the outermost labels and the model's bias and typical error."""
    recent["labels"] += 1
    recent["row"] = row
    for side in range(2):
        outwards = label if side == ABOVE else -label
        if outwards > recent["edge"][side] or not recent["ties"][side]:
            recent["edge"][side], recent["ties"][side] = outwards, 0
        recent["ties"][side] += outwards == recent["edge"][side]
    residual = label - prediction
    if recent["labels"] <= _START:
        _start_bias(recent, residual)
    error = abs(residual - recent["bias"])
    if not 1e-200 + 1e-14 * abs(label) < error < 1e200:
        return
    recent["errors"] += 1
    count, unit = recent["errors"], recent["unit"]
    if count <= 2 * _START:
        # It starts as a geometric mean, which one wild label cannot carry off.
        unit = error if count == 1 else unit * np.exp((np.log(error) - np.log(unit)) / count)
        recent["unit"] = recent["size"] = unit
    else:
        recent["unit"] += (min(error, 6 * unit) - unit) / min(count, 1000)
        recent["bias"] += clip(residual - recent["bias"], 2 * unit) / min(count, 2000)


@kernel
def _start_bias(recent: Record, residual: float) -> None:
    """Set the bias to the median of the first residuals, which are kept in order."""
    first, place = recent["first"], recent["labels"] - 1
    while place and first[place - 1] > residual:
        first[place] = first[place - 1]
        place -= 1
    first[place] = residual
    low, high = first[(recent["labels"] - 1) // 2], first[recent["labels"] // 2]
    recent["bias"] = clip(min(max(0.0, low), high), 1e200)


@kernel
def bounded(recent: Record, value: float, prediction: float) -> float:
    """Hold a bound at an edge where labels pile up, such as 0 for counts, unless the model is past it."""
    if recent["ties"][ABOVE] >= _TIES and prediction <= recent["edge"][ABOVE]:
        value = min(value, recent["edge"][ABOVE])
    if recent["ties"][BELOW] >= _TIES and prediction >= -recent["edge"][BELOW]:
        value = max(value, -recent["edge"][BELOW])
    return value


@reduction
def _guesses(recent: Record, tables: Array, codes: Array, hidden: Array) -> tuple[float, ...]:
    """Return what each quick learner makes of a row, and its squared distance from the newest label's."""
    drift = change = level = noise = distance = np.float32(0)
    for unit in range(len(hidden)):
        moved = hidden[unit] - recent["hidden"][unit]
        drift += recent["drift"][unit] * hidden[unit]
        change += recent["change"][unit] * moved
        distance += moved * moved
    for j in range(len(codes)):
        level += tables[j, codes[j] >> _CELL_BITS, _LEVEL]
        noise += tables[j, codes[j] >> _CELL_BITS, _NOISE]
    return float(drift), float(change), float(level), clip(float(noise), 5.0), float(distance)


@kernel
def read(
    recent: Record,
    tables: Array,
    codes: Array,
    hidden: Array,
    prediction: float,
    expected: float,
    size: float,
    shifts: Array,
) -> float:
    """Fill `shifts` with guesses at a row's residual, in units of `size`. Return one at its log error."""
    drift, change, level, noise, _ = _guesses(recent, tables, codes, hidden)
    shifts[0] = expected / size
    shifts[1] = drift * recent["unit"] / size
    shifts[2] = change * recent["unit"] / size
    shifts[3] = level
    shifts[4] = clip(recent["residual"] / size, 1e3)
    # With the signal before it, this one says that the label will be what the newest was.
    shifts[5] = clip((recent["label"] - prediction - expected - recent["residual"]) / size, 6.0)
    return noise


@kernel
def follow(
    recent: Record,
    tables: Array,
    codes: Array,
    hidden: Array,
    length: float,
    residual: float,
    size: float,
    error: float,
) -> None:
    """Take a normalised step in each quick learner. `error` is that of the issued centre, over its usual."""
    drift, change, level, noise, distance = _guesses(recent, tables, codes, hidden)
    typical, limit = recent["unit"], size / recent["unit"]
    drift_step = np.float32(0.1 * clip(residual / typical - drift, 4 * limit) / length)
    surprise = clip((residual - recent["residual"]) / typical - change, 2 * limit)
    change_step = np.float32(0.25 * surprise / (0.05 * length + distance))
    for unit in range(len(hidden)):
        recent["drift"][unit] = np.float32(0.998) * recent["drift"][unit] + drift_step * hidden[unit] + TINY
        recent["change"][unit] += change_step * (hidden[unit] - recent["hidden"][unit])
        recent["hidden"][unit] = hidden[unit]
    level_step = np.float32(0.4 * clip(residual / size - level, 4.0) / len(codes))
    noise_step = np.float32(0.05 * (min(error * np.exp(-noise), 4.0) - 1) / len(codes))
    for j in range(len(codes)):
        cell = codes[j] >> _CELL_BITS
        tables[j, cell, _LEVEL] = np.float32(0.95) * tables[j, cell, _LEVEL] + level_step
        tables[j, cell, _NOISE] = np.float32(0.995) * tables[j, cell, _NOISE] + noise_step
    recent["residual"] = residual
    recent["size"] += (size - recent["size"]) / min(recent["labels"], 1000)
