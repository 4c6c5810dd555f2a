"""The scan that recentres and rescales a regression model's intervals.

The network predicts the residual and its size. A stack corrects that centre by what the latest labels showed,
and two more give the reach below and above it. All three work in units of the predicted size.
"""

import numpy as np

from cpmon.plugin import HIGH, LOW, SCALE, Array, Bools, Floats, Ints, kernel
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
from cpmon_scores.learned.recent import ABOVE, BELOW, SHIFTS, Record, bounded, clip, follow, note, read
from cpmon_scores.learned.stack import AGES, SIGNALS, add_loss, age_group, blend, count_label, settle, trusted

OUTPUTS = 2
CENTRE = 2
_REACH_PRIOR = [1.0, -0.3, 0.1, 0.0, 0.1]
PRIORS = (_REACH_PRIOR, _REACH_PRIOR, [0.5, 0.4])
"""The weights that the stacks BELOW, ABOVE and CENTRE start from."""

# What is kept of a pending row: what the three stacks gave, its age group and size, and the stacks' signals.
_GROUP, _LOG_SIZE, _SHIFTS = 3, 4, 5
_WIDTHS = _SHIFTS + SHIFTS
KEPT = _WIDTHS + 4

_BY_AGE = np.dtype([("error", "f8", 3), ("run", "f8"), ("run_power", "f8"), ("power", "f8")])
"""Running means of the error's size at three rates, of the signed error (`run`), and of the squares of
that mean and of the error itself."""
_ERROR_RATES = (0.6, 0.12, 0.001)
_RUN_RATE, _POWER_RATE, _BURST_RATE = 0.03, 0.002, 0.15
_LOG_REACH = 4.0
_TAIL = 0.07
"""About the share of labels that each side leaves out. The conformal threshold takes it on to alpha."""
_UNKNOWN = 1e100
"""The scale while the model has never erred, which makes any error score about 0."""


def new_by_age() -> Array:
    by_age = np.ones(len(AGES), _BY_AGE)
    by_age["run"] = 0
    return by_age


@kernel
def scan(
    codebook: Floats,
    weights: Array,
    memory: Array,
    residuals: Floats,
    recents: Array,
    tables: Array,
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
            note(recent, row[i], label[i], prediction)
        unbiased = prediction + recent["bias"]
        encode(codebook, features, outputs, i, recent["labels"] * is_label[i], codes)
        length = forward(weights, AVERAGED, codes, hidden, out)
        expected, size = out[0] * recent["unit"], np.exp(clip(out[1], 5.0)) * recent["unit"]

        if not is_label[i] and not size:
            own[_GROUP] = -1
            fit[i, LOW], fit[i, HIGH], fit[i, SCALE] = unbiased, unbiased, _UNKNOWN
        elif not is_label[i]:
            own[_GROUP], own[_LOG_SIZE] = age_group(row[i] - recent["row"] - 1), np.log(size)
            own[_WIDTHS] = clip(np.log(size / recent["size"]), 5.0)
            own[_WIDTHS + 3] = read(recent, tables, codes, hidden, unbiased, expected, size, own[_SHIFTS:])
            _issue(stacks, by_age, own, signals)
            # After a run of misses on one side, that side moves out at once, by about their excess.
            below = own[BELOW] * size + recent["excess"][BELOW] * recent["missed"][BELOW]
            above = own[ABOVE] * size + recent["excess"][ABOVE] * recent["missed"][ABOVE]
            centre = unbiased + own[CENTRE] * size
            fit[i, LOW] = bounded(recent, centre - below, prediction)
            fit[i, HIGH] = bounded(recent, centre + above, prediction)
            fit[i, SCALE] = (below + above) / 2
        else:
            place = recall(recent["labels"], 0, len(memory))
            residuals[place] = label[i] - unbiased
            for j in range(len(codes)):
                memory[place, j] = codes[j]
            if own[_GROUP] >= 0:
                residual = _judge(recent, stacks, by_age, residuals[place], own, signals)
                error = abs(recent["error"]) / size / by_age[int(own[_GROUP])]["error"][2]
                follow(recent, tables, codes, hidden, length, residual - expected, size, error)
                recent["label"] = unbiased + residual
                _train(recent, weights, memory, residuals, hidden, blame, out)
    return fit


@kernel
def _train(
    recent: Record, weights: Array, memory: Array, residuals: Floats, hidden: Array, blame: Array, out: Array
) -> None:
    """Step towards the centre and the log size of residuals. No label can pull harder than a few sizes."""
    for step in range(STEPS):
        place = recall(recent["labels"], step, len(memory))
        codes = memory[place]
        length = forward(weights, TRAINED, codes, hidden, out)
        size = np.exp(clip(out[1], 5.0))
        error = (residuals[place] / recent["unit"] - out[0]) / size
        grow = (min(abs(error), 4.0) - 1) / 2
        out[0] = clip(error, 2.0) * min(size, 1.0)
        out[1] = 0.0 if abs(out[1]) > 5 and grow * out[1] > 0 else grow
        backward(weights, codes, hidden, length, out, blame)
    average(weights, memory.shape[1], OUTPUTS, recent["labels"])


@kernel
def _centre_signals(own: Array, signals: Floats) -> None:
    for j in range(SIGNALS):
        signals[j] = own[_SHIFTS + j] if j < SHIFTS else 0.0


@kernel
def _reach_signals(own: Array, signals: Floats) -> None:
    """Give 1, the four that are kept, and how far and which way the stack moved the network's centre."""
    correction = own[CENTRE] - own[_SHIFTS]
    signals[0] = 1.0
    for j in range(KEPT - _WIDTHS):
        signals[1 + j] = own[_WIDTHS + j]
    signals[5], signals[6] = np.log(abs(correction) + 0.5) + 0.5, clip(correction, 2.0) / 2


@kernel
def _issue(stacks: Floats, by_age: Array, own: Array, signals: Floats) -> None:
    """Blend the centre, and the reach on each side of it."""
    group = trusted(stacks, int(own[_GROUP]))
    _centre_signals(own, signals)
    own[CENTRE] = blend(stacks[group, CENTRE], signals)
    errors = by_age[group]["error"]
    for j in range(2):
        own[_WIDTHS + 1 + j] = np.log(errors[j] / errors[2] + 0.05)
    _reach_signals(own, signals)
    for side in range(2):
        own[side] = np.exp(clip(blend(stacks[group, side], signals), _LOG_REACH))


@kernel
def _judge(
    recent: Record, stacks: Floats, by_age: Array, residual: float, own: Array, signals: Floats
) -> float:
    """Train the stacks on a row as it was issued, and return its residual cut to what can be believed."""
    group, size = int(own[_GROUP]), np.exp(np.float64(own[_LOG_SIZE]))
    count_label(stacks, group)
    past, spread = by_age[group], (own[BELOW] + own[ABOVE]) / 4.4
    # A lone wild label is cut short. A run of them is a shift, and is believed five times further each time.
    limit = min(10 * max(spread, 1.0, abs(recent["error"]) / size / 2), 1e3)
    error = clip(residual / size - own[CENTRE], limit)
    recent["error"] = error * size
    errors = past["error"]
    for j in range(3):
        seen = min(abs(error), 3 * errors[2]) if j == 2 else abs(error)
        errors[j] += _ERROR_RATES[j] * (seen + 1e-4 - errors[j])
    # A run of errors is one mistake repeated, but only for as long as the labels could not have mended it.
    share = max(_evidence(past, clip(error / spread, 2.0)), 1 / (1 + AGES[group]))
    caution = 1 + group / 2

    _centre_signals(own, signals)
    stack, leverage = stacks[group, CENTRE], 0.0
    for j in range(1, SHIFTS):
        leverage += signals[j] ** 2 / 80
    gap = clip(residual / size - blend(stack, signals), 1e6)
    weight = share / spread**2 * min(1.0, 3 * spread / abs(gap)) / (1 + leverage**2)
    add_loss(stack, signals, weight * gap, weight)
    # Late rows show the signals before they had caught up with a shift. A weight above 1 would overshoot it.
    settle(stack, 25 * caution, share, 0.0 if group else -1.0, 1.0)

    _reach_signals(own, signals)
    for side in range(2):
        stack, outwards = stacks[group, side], error if side == ABOVE else -error
        # The slope of a smoothed quantile loss, in the logarithm of the reach.
        log_reach = blend(stack, signals)
        beyond = outwards * np.exp(-clip(log_reach, _LOG_REACH)) - 1
        pull = min(max(beyond / 0.6 + 0.5, 0.0), 1.5) - _TAIL
        if abs(log_reach) < _LOG_REACH or pull * log_reach < 0:
            add_loss(stack, signals, 3 * share * pull, share / 2)
        settle(stack, 20 * caution, share, -np.inf, np.inf)
        excess = max(outwards - own[side], 0.0) * size
        recent["excess"][side] += _BURST_RATE * (excess + TINY * size - recent["excess"][side])
        recent["missed"][side] += _BURST_RATE * ((excess > 0) + TINY - recent["missed"][side])
    return float((own[CENTRE] + error) * size)


@kernel
def _evidence(past: Record, error: float) -> float:
    """Return what a label counts for: 1 if errors are independent, and less the longer they run together."""
    past["run"] += _RUN_RATE * (error - past["run"])
    past["run_power"] += _POWER_RATE * (past["run"] ** 2 * 2 / _RUN_RATE + TINY - past["run_power"])
    past["power"] += _POWER_RATE * (error**2 + TINY - past["power"])
    return float(min(1.0, past["power"] / past["run_power"]))
