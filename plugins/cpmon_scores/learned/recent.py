"""What the latest labels of a regression say about the next: quick learners on what the network left over."""

import numpy as np

from cpmon.plugin import Array, scan
from cpmon_scores.learned.network import HIDDEN, TINY
from cpmon_scores.learned.pace import PACE, Record
from cpmon_scores.learned.rough import clip, exp
from cpmon_scores.learned.vectors import Vector, load, store, total

BELOW, ABOVE = range(2)
SHIFTS = 6
"""How many signals `read` gives for the centre."""
_START = 15

RUNS = [(name, "f8") for name in ("run", "run_power", "power")]
"""Running means of an error, of the square of that mean, and of the error's own square."""
_RUN_RATE, _POWER_RATE = 0.03, 0.002

RECENT = np.dtype(
    [*PACE, *RUNS, ("errors", "i8")]
    + [(name, "f8") for name in ("bias", "unit", "size", "label", "residual", "error", "explained")]
    + [("first", "f8", _START)]
    + [(name, "f8", 2) for name in ("edge", "ties", "excess", "missed")]
    + [(name, "f4", HIDDEN) for name in ("hidden", "drift", "change")]
)
"""
run, ..., power      how the network's own errors run together
explained            the mean product of the network's centre and the residual, in units of its size
errors               how many labels showed an error
bias, first          the model's mean residual, and the first residuals, whose median it starts from
unit, size           the typical error around that bias (0 until there is one), and that of the network
label, hidden        the newest label, and the hidden layer of its row
residual, error      what the network, and what the issued centre, left of that label
edge, ties           on each side the outermost label, and how often it came
excess, missed       on each side how far, and how often, labels lay beyond the half-width of late
drift, change        weights on the hidden layer, and on how it differs from the newest label's
"""

_LEVEL, _NOISE = range(2)
_CELL_BITS = 2
_TIES = 5
_YOUNG, _INDEPENDENT, _NOISE_ALONE = 4000, 0.5, 0.05


def new_tables(inputs: int) -> Array:
    """Return the recent residual, and log size of the error, in each of 64 cells of each input."""
    return np.zeros((inputs, 256 >> _CELL_BITS, 2), np.float32)


@scan
def evidence(runs: Record, error: float) -> float:
    """Return what a label counts for: 1 if errors are independent, and less the longer they run together."""
    runs["run"] += _RUN_RATE * (error - runs["run"])
    runs["run_power"] += _POWER_RATE * (runs["run"] ** 2 * (2 / _RUN_RATE) + TINY - runs["run_power"])
    runs["power"] += _POWER_RATE * (error**2 + TINY - runs["power"])
    return float(min(1.0, runs["power"] / runs["run_power"]))


@scan
def worth_recalling(recent: Record, expected: float, residual: float) -> bool:
    """Whether the network gains by old rows: it is young, has found a pattern, or meets runs of errors."""
    recent["explained"] += _POWER_RATE * (clip(expected * residual, 4.0) + TINY - recent["explained"])
    runs = evidence(recent, clip(residual - expected, 2.0)) < _INDEPENDENT
    return bool(runs or recent["labels"] <= _YOUNG or recent["explained"] > _NOISE_ALONE)


@scan
def note(recent: Record, label: float, prediction: float) -> None:
    """Follow the outermost labels, and the model's bias and typical error."""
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
        recent["unit"] += (min(error, 6 * unit) - unit) / min(count, 1000) * recent["speed"]
        recent["bias"] += clip(residual - recent["bias"], 2 * unit) / min(count, 2000) * recent["speed"]


@scan
def _start_bias(recent: Record, residual: float) -> None:
    """Set the bias to the median of the first residuals, which are kept in order."""
    first, place = recent["first"], recent["labels"] - 1
    while place and first[place - 1] > residual:
        first[place] = first[place - 1]
        place -= 1
    first[place] = residual
    low, high = first[(recent["labels"] - 1) // 2], first[recent["labels"] // 2]
    recent["bias"] = clip(min(max(0.0, low), high), 1e200)


@scan
def bounded(recent: Record, value: float, prediction: float) -> float:
    """Hold a bound at an edge where labels pile up, such as 0 for counts, unless the model is past it."""
    if recent["ties"][ABOVE] >= _TIES and prediction <= recent["edge"][ABOVE]:
        value = min(value, recent["edge"][ABOVE])
    if recent["ties"][BELOW] >= _TIES and prediction >= -recent["edge"][BELOW]:
        value = max(value, -recent["edge"][BELOW])
    return value


@scan
def _guesses(recent: Record, tables: Array, codes: Array, hidden: Vector) -> tuple[float, ...]:
    """Return what each quick learner makes of a row, and its squared distance from the newest label's."""
    moved = hidden - load(recent["hidden"], HIDDEN)
    drift, change = (
        total(load(recent["drift"], HIDDEN) * hidden),
        total(load(recent["change"], HIDDEN) * moved),
    )
    level = noise = np.float32(0)
    for j in range(len(codes)):
        level += tables[j, codes[j] >> _CELL_BITS, _LEVEL]
        noise += tables[j, codes[j] >> _CELL_BITS, _NOISE]
    return float(drift), float(change), float(level), clip(float(noise), 5.0), float(total(moved * moved))


@scan
def read(
    recent: Record,
    tables: Array,
    codes: Array,
    hidden: Vector,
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


@scan
def follow(
    recent: Record,
    tables: Array,
    codes: Array,
    hidden: Vector,
    residual: float,
    size: float,
    error: float,
) -> None:
    """Take a normalised step in each quick learner. `error` is that of the issued centre, over its usual."""
    drift, change, level, noise, distance = _guesses(recent, tables, codes, hidden)
    typical, limit = recent["unit"], size / recent["unit"]
    length = total(hidden * hidden)
    drift_step = 0.1 * clip(residual / typical - drift, 4 * limit) / length
    surprise = clip((residual - recent["residual"]) / typical - change, 2 * limit)
    change_step = (hidden - load(recent["hidden"], HIDDEN)) * (0.25 * surprise / (0.05 * length + distance))
    store(recent["drift"], load(recent["drift"], HIDDEN) * 0.998 + hidden * drift_step + TINY)
    store(recent["change"], load(recent["change"], HIDDEN) + change_step)
    store(recent["hidden"], hidden)
    level_step = np.float32(0.4 * clip(residual / size - level, 4.0) / len(codes))
    noise_step = np.float32(0.05 * (min(error * exp(-noise), 4.0) - 1) / len(codes))
    for j in range(len(codes)):
        cell = tables[j, codes[j] >> _CELL_BITS]
        cell[_LEVEL] = np.float32(0.95) * cell[_LEVEL] + level_step
        cell[_NOISE] = np.float32(0.995) * cell[_NOISE] + noise_step
    recent["residual"] = residual
    recent["size"] += (size - recent["size"]) / min(recent["labels"], 1000) * recent["speed"]
