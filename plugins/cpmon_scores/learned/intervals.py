"""The scan that recentres and rescales a regression model's intervals.

The network predicts the residual and its size. A stack corrects that centre by what the latest labels showed,
and two more give the reach below and above it. All three work in units of the predicted size.
"""

import numpy as np

from cpmon.plugin import HIGH, LOW, SCALE, Array, Bools, Floats, Ints, inline, kernel
from cpmon_scores.learned.inputs import encode
from cpmon_scores.learned.network import (
    AVERAGED,
    HIDDEN,
    STEPS,
    TINY,
    TRAINED,
    average,
    backward,
    forward,
    recall,
)
from cpmon_scores.learned.stack import AGES, SIGNALS, add_loss, age_group, blend, settle

OUTPUTS = 2
BELOW, ABOVE, CENTRE = range(3)
_REACH_PRIOR = [0.8, -0.3, 0.0, 0.0, 0.3]
PRIORS = (_REACH_PRIOR, _REACH_PRIOR, [0.5])

# What is kept of a pending row: the reach on each side and the centre, then these, then the signals.
_GROUP, _LOG_SIZE, _SHIFTS, _WIDTHS, KEPT = 3, 4, 5, 11, 15

RECENT = np.dtype(
    [("labels", "i8"), ("row", "i8"), ("errors", "i8")]
    + [(name, "f8") for name in ("unit", "size", "label", "residual", "error")]
    + [(name, "f8", 2) for name in ("excess", "missed")]
    + [(name, "f4", HIDDEN) for name in ("hidden", "drift", "change")]
)
"""What the latest labels showed. `unit` is the typical residual, and 0 until one was not 0."""
BY_AGE = np.dtype([("error", "f8", 3), ("run", "f8"), ("run_power", "f8"), ("power", "f8")])
LEVEL_BITS = 6

_TAIL = 0.07
"""The share of labels that each side aims to leave out. The conformal threshold takes it on to alpha."""
_ERROR_RATES = (0.7, 0.15, 0.002)
_RUN_RATE, _BURST_RATE = 0.03, 0.15
_UNKNOWN = 1e100
"""The scale while the model has never erred, which makes any error score about 0."""


def new_by_age() -> Array:
    by_age = np.ones(len(AGES), BY_AGE)
    by_age["run"] = 0
    return by_age


@inline
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@kernel
def scan(
    codebook: Floats,
    weights: Array,
    memory: Array,
    residuals: Floats,
    recents: Array,
    levels: Array,
    stacks: Floats,
    by_age: Array,
    kept: Array,
    is_label: Bools,
    slot: Ints,
    row: Ints,
    label: Floats,
    outputs: Floats,
    features: Array,
) -> Floats:
    recent, fit = recents[0], np.zeros((len(slot), 3))
    codes, signals = np.empty(len(codebook), np.uint8), np.zeros(SIGNALS)
    scratch = np.empty(2 * HIDDEN + OUTPUTS, np.float32)
    hidden, blame, out = scratch[:HIDDEN], scratch[HIDDEN:-OUTPUTS], scratch[-OUTPUTS:]
    for i in range(len(slot)):
        own, prediction = kept[slot[i]], outputs[i, 0]
        if is_label[i]:
            recent["labels"] += 1
            recent["row"] = row[i]
            _measure(recent, abs(label[i] - prediction))
        if recent["unit"] == 0:
            own[_GROUP] = -1
            fit[i, LOW], fit[i, HIGH], fit[i, SCALE] = prediction, prediction, _UNKNOWN
            continue
        encode(codebook, features, outputs, i, recent["labels"] * is_label[i], codes)
        length = forward(weights, AVERAGED, codes, hidden, out)
        expected, size = out[0] * recent["unit"], np.exp(_clip(out[1], 5.0)) * recent["unit"]

        if not is_label[i]:
            own[_GROUP], own[_LOG_SIZE] = age_group(row[i] - recent["row"] - 1), np.log(size)
            _read_shifts(recent, levels, codes, hidden, prediction, expected, size, own)
            _issue(recent, stacks, by_age, size, own, signals)
            below = own[BELOW] * size + recent["excess"][BELOW] * recent["missed"][BELOW]
            above = own[ABOVE] * size + recent["excess"][ABOVE] * recent["missed"][ABOVE]
            centre = prediction + own[CENTRE] * size
            fit[i, LOW], fit[i, HIGH], fit[i, SCALE] = centre - below, centre + above, (below + above) / 2
            continue

        residual = label[i] - prediction
        place = recall(recent["labels"], 0, len(memory))
        residuals[place] = residual
        for j in range(len(codes)):
            memory[place, j] = codes[j]
        if own[_GROUP] >= 0:
            residual = _judge(recent, stacks, by_age, residual, own, signals)
            _follow(recent, levels, codes, hidden, length, residual - expected, size)
            recent["label"] = prediction + residual
        for step in range(STEPS):
            place = recall(recent["labels"], step, len(memory))
            past = memory[place]
            length = forward(weights, TRAINED, past, hidden, out)
            size = np.exp(_clip(out[1], 5.0))
            error = (residuals[place] / recent["unit"] - out[0]) / size
            out[0], out[1] = _clip(error, 2.0) * min(size, 1.0), (min(abs(error), 4.0) - 1) / 2
            backward(weights, past, hidden, length, out, blame)
        average(weights, len(codes), OUTPUTS, recent["labels"])
    return fit


@kernel
def _measure(recent: Array, error: float) -> None:
    """Follow the typical residual. It starts as a geometric mean, which one wild label cannot carry off."""
    if not 1e-200 < error < 1e200:
        return
    recent["errors"] += 1
    if recent["errors"] == 1:
        recent["unit"] = recent["size"] = error
    elif recent["errors"] < 30:
        recent["unit"] *= np.exp((np.log(error) - np.log(recent["unit"])) / recent["errors"])
        recent["size"] = recent["unit"]
    else:
        recent["unit"] += (min(error, 6 * recent["unit"]) - recent["unit"]) / min(recent["errors"], 1000)


@kernel
def _read_shifts(
    recent: Array,
    levels: Array,
    codes: Array,
    hidden: Array,
    prediction: float,
    expected: float,
    size: float,
    own: Array,
) -> None:
    """Write down the six signals for the centre."""
    drift = change = level = np.float32(0)
    for unit in range(HIDDEN):
        drift += recent["drift"][unit] * hidden[unit]
        change += recent["change"][unit] * (hidden[unit] - recent["hidden"][unit])
    for j in range(len(codes)):
        level += levels[j, codes[j] >> (8 - LEVEL_BITS)]
    own[_SHIFTS] = expected / size
    own[_SHIFTS + 1] = drift * recent["unit"] / size
    own[_SHIFTS + 2] = level
    own[_SHIFTS + 3] = _clip(recent["residual"] / size, 1e3)
    own[_SHIFTS + 4] = change * recent["unit"] / size
    own[_SHIFTS + 5] = _clip((recent["label"] - prediction - expected - recent["residual"]) / size, 6.0)


@kernel
def _follow(
    recent: Array, levels: Array, codes: Array, hidden: Array, length: float, residual: float, size: float
) -> None:
    """Let three quick learners chase what the network left unexplained, each by a normalised step."""
    drift = change = level = distance = np.float32(0)
    for unit in range(HIDDEN):
        moved = hidden[unit] - recent["hidden"][unit]
        drift += recent["drift"][unit] * hidden[unit]
        change += recent["change"][unit] * moved
        distance += moved * moved
    for j in range(len(codes)):
        level += levels[j, codes[j] >> (8 - LEVEL_BITS)]
    typical, limit = recent["unit"], size / recent["unit"]
    drift = np.float32(0.1 * _clip(residual / typical - drift, 4 * limit) / length)
    surprise = _clip((residual - recent["residual"]) / typical - change, 2 * limit)
    change = np.float32(0.12 * surprise / (0.1 * length + distance))
    level = np.float32(0.5 * _clip(residual / size - level, 4.0) / len(codes))
    for unit in range(HIDDEN):
        recent["drift"][unit] = np.float32(0.998) * recent["drift"][unit] + drift * hidden[unit] + TINY
        recent["change"][unit] += change * (hidden[unit] - recent["hidden"][unit])
        recent["hidden"][unit] = hidden[unit]
    for j in range(len(codes)):
        cell = codes[j] >> (8 - LEVEL_BITS)
        levels[j, cell] = np.float32(0.95) * levels[j, cell] + level
    recent["residual"] = residual
    recent["size"] += 0.005 * (size - recent["size"])


@kernel
def _centre_signals(own: Array, signals: Floats) -> None:
    for j in range(SIGNALS):
        signals[j] = own[_SHIFTS + j] if _SHIFTS + j < _WIDTHS else 0.0


@kernel
def _reach_signals(own: Array, signals: Floats) -> None:
    correction = own[CENTRE] - own[_SHIFTS]
    signals[0] = 1.0
    for j in range(KEPT - _WIDTHS):
        signals[1 + j] = own[_WIDTHS + j]
    signals[5], signals[6] = np.log(abs(correction) + 0.5) + 0.5, _clip(correction, 2.0) / 2


@kernel
def _issue(recent: Array, stacks: Floats, by_age: Array, size: float, own: Array, signals: Floats) -> None:
    """Blend the centre and the reach on each side of it."""
    group = int(own[_GROUP])
    _centre_signals(own, signals)
    own[CENTRE] = blend(stacks[group, CENTRE], signals)
    error = by_age[group]["error"]
    own[_WIDTHS] = _clip(np.log(size / recent["size"]), 5.0)
    own[_WIDTHS + 1], own[_WIDTHS + 2] = (
        np.log(error[0] / error[2] + 0.05),
        np.log(error[1] / error[2] + 0.05),
    )
    own[_WIDTHS + 3] = np.log(error[2])
    _reach_signals(own, signals)
    for side in range(2):
        own[side] = np.exp(_clip(blend(stacks[group, side], signals), 7.0))


@kernel
def _judge(
    recent: Array, stacks: Floats, by_age: Array, residual: float, own: Array, signals: Floats
) -> float:
    """Train the stacks on a row as it was issued, and return its residual cut to what can be believed."""
    group, size = int(own[_GROUP]), np.exp(float(own[_LOG_SIZE]))
    past, spread = by_age[group], (own[BELOW] + own[ABOVE]) / 4.4
    # A lone wild label is cut short. A run of them is a shift, and is believed five times further each time.
    limit = min(10 * max(spread, 1.0, abs(recent["error"]) / size / 2), 1e3)
    error = _clip(residual / size - own[CENTRE], limit)
    recent["error"] = error * size

    # Errors that come in runs carry less evidence: the label counts as the inverse of their correlation time.
    standard = _clip(error / spread, 2.0)
    past["run"] += _RUN_RATE * (standard - past["run"])
    past["run_power"] += 0.002 * (past["run"] ** 2 * 2 / _RUN_RATE + TINY - past["run_power"])
    past["power"] += 0.002 * (standard**2 + TINY - past["power"])
    share, caution = min(1.0, past["power"] / past["run_power"]), 1 + group / 2

    _centre_signals(own, signals)
    stack = stacks[group, CENTRE]
    gap = _clip(residual / size - blend(stack, signals), 1e6)
    weight = share / spread**2 * min(1.0, 2 * spread / abs(gap))
    add_loss(stack, signals, weight * gap, weight)
    settle(stack, 30 * caution, share)

    _reach_signals(own, signals)
    for side in range(2):
        stack, outwards = stacks[group, side], error if side == ABOVE else -error
        # The slope of a smoothed quantile loss in the logarithm of the reach.
        beyond = outwards * np.exp(-_clip(blend(stack, signals), 7.0)) - 1
        add_loss(stack, signals, 3 * share * (min(max(beyond / 0.6 + 0.5, 0.0), 1.5) - _TAIL), share / 2)
        settle(stack, 20 * caution, share)
        excess = max(outwards - own[side], 0.0) * size
        recent["excess"][side] += _BURST_RATE * (excess - recent["excess"][side])
        recent["missed"][side] += _BURST_RATE * ((excess > 0) + TINY - recent["missed"][side])

    errors = past["error"]
    for j in range(3):
        seen = min(abs(error), 3 * errors[2]) if j == 2 else abs(error)
        errors[j] += _ERROR_RATES[j] * (seen + 1e-4 - errors[j])
    return float((own[CENTRE] + error) * size)
