"""The scan that recentres and rescales a regression model's intervals.

The network predicts the residual and its size. A stack corrects that centre by what the latest labels showed,
and two more give the half-width below and above it. All three work in units of the predicted size.
"""

from typing import NamedTuple

import numpy as np

from cpmon.plugin import HIGH, LOW, SCALE, Array, Floats, scan
from cpmon_scores.learned.inputs import encode, learn
from cpmon_scores.learned.network import AVERAGED, STEPS, TINY, TRAINED, average, backward, forward, recall
from cpmon_scores.learned.pace import Record, labelled, predicted
from cpmon_scores.learned.recent import (
    ABOVE,
    BELOW,
    RUNS,
    SHIFTS,
    bounded,
    evidence,
    follow,
    note,
    read,
    worth_recalling,
)
from cpmon_scores.learned.records import Events, Learners
from cpmon_scores.learned.rough import clip, exp, from_magnitude, from_short, log, to_magnitude, to_short
from cpmon_scores.learned.stack import AGES, SIGNALS, add_loss, age_group, blend, count_label, settle, trusted
from cpmon_shared.kernels import Packed

OUTPUTS = 2
CENTRE = 2
_REACH_PRIOR = [1.0, -0.3, 0.1, 0.0, 0.1]
PRIORS = (_REACH_PRIOR, _REACH_PRIOR, [0.5, 0.4])
"""The weights that the stacks BELOW, ABOVE and CENTRE start from."""

KEPT = np.dtype(
    [("group", "i1"), ("size", "u2"), ("centre", "i2"), ("shifts", "i2", SHIFTS), ("logs", "i1", 6)]
)
"""A pending row, in few digits: its age group and size, and what the stacks read and gave. `logs` holds the
half-width on each side and then four signals of it, in steps of `_LOG_STEP`."""
_LOG_STEP = 1 / 25

_BY_AGE = np.dtype([("error", "f8", 3), *RUNS])
"""Running means of the error's size at three rates, and how errors run together."""
_ERROR_RATES = (0.6, 0.12, 0.001)
_BURST_RATE = 0.15
_LOG_WIDTH = 4.0
_TAIL = 0.07
"""About the share of labels that each side leaves out. The conformal threshold takes it on to alpha."""
CEILING = 0.1
"""Over alpha, a threshold that is seldom needed, since the half-width moves out by itself after a run of misses."""
_UNKNOWN = 1e100
"""The scale while the model has never erred, which makes any error score about 0."""


def new_by_age() -> Array:
    by_age = np.ones(len(AGES), _BY_AGE)
    by_age["run"] = 0
    return by_age


class Scratch(NamedTuple):
    """Room for what is worked out for one row."""

    codes: Array
    out: Array
    """The network's outputs."""
    shifts: Floats
    """The signals of the centre."""
    widths: Floats
    """The signals of the half-width."""


def new_scratch(inputs: int) -> Scratch:
    return Scratch(
        np.zeros(inputs, np.uint8), np.zeros(OUTPUTS, np.float32), np.zeros(SIGNALS), np.zeros(SIGNALS)
    )


@scan
def run(
    packed_learners: Packed,
    trust: Packed,
    packed_scratch: Packed,
    kept: Array,
    packed_events: Packed,
    fit: Floats,
) -> None:
    """Write the fit of each prediction, and learn from each label. `trust` holds the stacks and `by_age`."""
    learners, scratch, events = Learners(*packed_learners), Scratch(*packed_scratch), Events(*packed_events)
    stacks, by_age = trust
    recent, memory, residuals = learners.recent[0], learners.memory, learners.targets
    codes, out, shifts, widths = scratch.codes, scratch.out, scratch.shifts, scratch.widths
    for i in range(len(fit)):
        own, prediction = kept[events.slot[i]], events.outputs[i, 0]
        if events.is_label[i]:
            labelled(recent, events.row[i])
            note(recent, events.label[i], prediction)
            learn(learners.codebook, events.features[i], prediction, recent["labels"], recent["speed"])
        unbiased = prediction + recent["bias"]
        encode(learners.codebook, events.features[i], prediction, codes)
        hidden = forward(learners.weights[AVERAGED], codes, out)
        expected, size = out[0] * recent["unit"], exp(clip(out[1], 5.0)) * recent["unit"]

        if events.is_label[i]:
            place = recall(recent["labels"], 0, len(memory))
            residuals[place] = events.label[i] - unbiased
            for j in range(len(codes)):
                memory[place, j] = codes[j]
            if own["group"] >= 0:
                residual = _judge(recent, stacks, by_age, residuals[place], own, shifts, widths)
                error = abs(recent["error"]) / size / by_age[own["group"]]["error"][2]
                follow(recent, learners.tables, codes, hidden, residual - expected, size, error)
                recent["label"] = unbiased + residual
                steps = STEPS if worth_recalling(recent, expected / size, residual / size) else 1
                _train(recent, learners.weights, memory, residuals, out, steps)
            continue

        age, heed = predicted(recent, events.row[i])
        if not size:
            own["group"] = -1
            fit[i, LOW], fit[i, HIGH], fit[i, SCALE] = unbiased, unbiased, _UNKNOWN
            continue
        own["group"] = age_group(age)
        group = trusted(stacks, own["group"])
        noise = read(recent, learners.tables, codes, hidden, unbiased, expected, size, shifts)
        errors = by_age[group]["error"]
        widths[1], widths[4] = clip(log(size / recent["size"]), 5.0), heed * noise
        for j in range(2):
            widths[2 + j] = heed * log(errors[j] / errors[2] + 0.05)
        for j in range(1, SHIFTS):
            shifts[j] *= heed
        centre = blend(stacks[group, CENTRE], shifts)
        _complete(widths, centre - shifts[0])
        below = clip(blend(stacks[group, BELOW], widths), _LOG_WIDTH)
        above = clip(blend(stacks[group, ABOVE], widths), _LOG_WIDTH)
        _keep(own, size, centre, below, above, shifts, widths)

        # After a run of misses on one side, that side moves out at once, by about their excess.
        below = exp(below) * size + recent["excess"][BELOW] * recent["missed"][BELOW]
        above = exp(above) * size + recent["excess"][ABOVE] * recent["missed"][ABOVE]
        fit[i, LOW] = bounded(recent, unbiased + centre * size - below, prediction)
        fit[i, HIGH] = bounded(recent, unbiased + centre * size + above, prediction)
        fit[i, SCALE] = (below + above) / 2


@scan
def _train(recent: Record, weights: Array, memory: Array, residuals: Floats, out: Array, steps: int) -> None:
    """Step towards the centre and the log size of residuals. No label can pull harder than a few sizes."""
    for step in range(steps):
        place = recall(recent["labels"], step, len(memory))
        hidden = forward(weights[TRAINED], memory[place], out)
        size = exp(clip(out[1], 5.0))
        error = (residuals[place] / recent["unit"] - out[0]) / size
        grow = (min(abs(error), 4.0) - 1) / 2
        out[0] = clip(error, 2.0) * min(size, 1.0)
        out[1] = 0.0 if abs(out[1]) > 5 and grow * out[1] > 0 else grow
        backward(weights[TRAINED], memory[place], hidden, out)
    average(weights, memory.shape[1], OUTPUTS, recent["labels"], recent["speed"])


@scan
def _complete(widths: Floats, correction: float) -> None:
    """Add the signals that are not kept: 1, and how far and which way the stack moved the network's centre."""
    widths[0], widths[5], widths[6] = 1.0, log(abs(correction) + 0.5) + 0.5, clip(correction, 2.0) / 2


@scan
def _keep(
    own: Record, size: float, centre: float, below: float, above: float, shifts: Floats, widths: Floats
) -> None:
    own["size"] = to_magnitude(size)
    rescale = size / from_magnitude(own["size"])
    own["centre"] = to_short(centre * rescale)
    for j in range(SHIFTS):
        own["shifts"][j] = to_short(shifts[j] * rescale)
    for j, value in enumerate((below, above, widths[1], widths[2], widths[3], widths[4])):
        own["logs"][j] = np.rint(clip(value * (1 / _LOG_STEP), 127.0))


@scan
def _judge(
    recent: Record,
    stacks: Floats,
    by_age: Array,
    residual: float,
    own: Record,
    shifts: Floats,
    widths: Floats,
) -> float:
    """Train the stacks on a row as it was issued, and return its residual cut to what can be believed."""
    group, size, centre = own["group"], from_magnitude(own["size"]), from_short(own["centre"])
    half_widths = exp(own["logs"][BELOW] * _LOG_STEP), exp(own["logs"][ABOVE] * _LOG_STEP)
    for j in range(SHIFTS):
        shifts[j] = from_short(own["shifts"][j])
    for j in range(4):
        widths[1 + j] = own["logs"][2 + j] * _LOG_STEP
    _complete(widths, centre - shifts[0])

    count_label(stacks, group)
    past, spread = by_age[group], (half_widths[BELOW] + half_widths[ABOVE]) / 4.4
    # A lone wild label is cut short. A run of them is a shift, and is believed five times further each time.
    limit = min(10 * max(spread, 1.0, abs(recent["error"]) / size / 2), 1e3)
    error = clip(residual / size - centre, limit)
    recent["error"] = error * size
    errors = past["error"]
    for j in range(2):
        errors[j] += _ERROR_RATES[j] * (abs(error) + 1e-4 - errors[j])
    errors[2] += _ERROR_RATES[2] * recent["speed"] * (min(abs(error), 3 * errors[2]) + 1e-4 - errors[2])
    # A run of errors is one mistake repeated, but only for as long as the labels could not have mended it.
    share = recent["speed"] * max(evidence(past, clip(error / spread, 2.0)), 1 / (1 + AGES[group]))
    caution = 1 + group / 2

    stack, leverage = stacks[group, CENTRE], 0.0
    for j in range(1, SHIFTS):
        leverage += shifts[j] ** 2 * (1 / 80)
    gap = clip(residual / size - blend(stack, shifts), 1e6)
    weight = share / spread**2 * min(1.0, 3 * spread / abs(gap)) / (1 + leverage**2)
    add_loss(stack, shifts, weight * gap, weight)
    # Late rows show the signals before they had caught up with a shift. A weight above 1 would overshoot it.
    settle(stack, 25 * caution, share, 0.0 if group else -1.0, 1.0)

    for side in range(2):
        stack, outwards = stacks[group, side], error if side == ABOVE else -error
        # The slope of a smoothed quantile loss, in the logarithm of the half-width.
        log_width = blend(stack, widths)
        beyond = outwards * exp(-clip(log_width, _LOG_WIDTH)) - 1
        pull = min(max(beyond * (1 / 0.6) + 0.5, 0.0), 1.5) - _TAIL
        if abs(log_width) < _LOG_WIDTH or pull * log_width < 0:
            add_loss(stack, widths, 3 * share * pull, share / 2)
        settle(stack, 20 * caution, share, -np.inf, np.inf)
        excess = max(outwards - half_widths[side], 0.0) * size
        recent["excess"][side] += _BURST_RATE * (excess + TINY * size - recent["excess"][side])
        recent["missed"][side] += _BURST_RATE * ((excess > 0) + TINY - recent["missed"][side])
    return float((centre + error) * size)
