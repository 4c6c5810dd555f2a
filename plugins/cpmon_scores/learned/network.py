"""A network with one hidden layer, trained by a few gradient steps at each label.

An input adds two vectors to the hidden layer: its slope times its value, and that of the bin it falls in.
All vectors are rows of one table: for each input its slope, null and bins, then the bias, then the outputs.
There are two tables. One takes the steps, and its running average makes the predictions.

Loops run to an array's length, not to `HIDDEN`: at a constant the compiler unrolls them without vectorising.
"""

import numpy as np

from cpmon.plugin import Array, inline, kernel, reduction
from cpmon_scores.learned.inputs import MIDDLE, NULL

HIDDEN = 32
TRAINED, AVERAGED = range(2)
STEPS = 3
"""The steps taken at a label: one on its own row, and the rest on remembered ones."""

_OUTPUT_RATE, _SLOPE_RATE, _BIN_RATE = 0.006, 0.04, 0.025
_BIN_DECAY = 3e-4
_AVERAGE_OVER, _AVERAGE_EVERY = 100, 32
_GOLDEN = (5**0.5 - 1) / 2
_ZERO, _ONE = np.float32(0), np.float32(1)
TINY = np.float32(1e-18)
"""Added to whatever decays, which would else end among the subnormal numbers, where arithmetic is slow."""


def bin_count(inputs: int) -> int:
    return min(max(288 // inputs, 6), 32)


def new_weights(inputs: int, outputs: int, seed: int) -> Array:
    random, stride = np.random.default_rng(seed), bin_count(inputs) + 2
    table = np.zeros((inputs * stride + 1 + outputs, HIDDEN), np.float32)
    table[:-outputs:stride] = random.normal(0, 0.5 / (inputs + 1) ** 0.5, (inputs + 1, HIDDEN))
    table[-outputs:] = random.normal(0, 0.1 / HIDDEN**0.5, (outputs, HIDDEN))
    return np.stack([table, table])


def new_memory(inputs: int, target_bytes: int) -> Array:
    """Return room for the codes of the latest labelled rows: about 40 kB, with their targets."""
    return np.zeros((min(max(40_000 // (inputs + target_bytes), 256), 2048), inputs), np.uint8)


@inline
def recall(labels: int, step: int, capacity: int) -> int:
    """Return where the row for a step is remembered: the newest first, then others evenly over the past."""
    back = int((labels * (STEPS - 1) + step) * _GOLDEN % 1 * min(labels, capacity)) if step else 0
    return (labels - 1 - back) % capacity


@inline
def _locate(code: int, stride: int) -> tuple[np.float32, np.uint64]:
    """Return a code's value, and how far its bin's row lies after its input's slope."""
    if code == NULL:
        return _ZERO, np.uint64(1)
    return np.float32(code - MIDDLE) * np.float32(1 / 32), np.uint64(
        2 + ((code - 1) * (stride - 2) * 258 >> 16)
    )


@reduction
def forward(weights: Array, table: int, codes: Array, hidden: Array, out: Array) -> float:
    """Fill `hidden` and `out`, and return the squared length of `hidden`, whose first unit is always 1."""
    bias = weights.shape[1] - len(out) - 1
    stride = bias // len(codes)
    for unit in range(len(hidden)):
        hidden[unit] = weights[table, bias, unit]
    for j in range(len(codes)):
        value, offset = _locate(int(codes[j]), stride)
        slope = np.uint64(j * stride)
        for unit in range(len(hidden)):
            hidden[unit] += value * weights[table, slope, unit] + weights[table, slope + offset, unit]
    hidden[0], length = _ONE, _ZERO
    for unit in range(len(hidden)):
        hidden[unit] = max(hidden[unit], _ZERO)
        length += hidden[unit] * hidden[unit]
    for k in range(len(out)):
        total = _ZERO
        for unit in range(len(hidden)):
            total += weights[table, bias + 1 + k, unit] * hidden[unit]
        out[k] = total
    return float(length)


@kernel
def backward(weights: Array, codes: Array, hidden: Array, length: float, pull: Array, blame: Array) -> None:
    """Take a step that moves each output by its `pull`, after `forward` on the trained table."""
    bias = weights.shape[1] - len(pull) - 1
    stride = bias // len(codes)
    rate = np.float32(_OUTPUT_RATE / (1 + length / 8))
    for unit in range(len(hidden)):
        blame[unit] = _ZERO
    for k in range(len(pull)):
        force = pull[k]
        if abs(force) > 1e-3:
            for unit in range(len(hidden)):
                blame[unit] += force * weights[TRAINED, bias + 1 + k, unit]
                weights[TRAINED, bias + 1 + k, unit] += rate * force * hidden[unit]
    share = min(1.0, np.sqrt(8 / len(codes)))
    slope_rate, bin_rate = np.float32(_SLOPE_RATE * share), np.float32(_BIN_RATE * share)
    hidden[0] = _ZERO
    for unit in range(len(hidden)):
        blame[unit] = blame[unit] if hidden[unit] > 0 else _ZERO
        weights[TRAINED, bias, unit] += slope_rate * blame[unit]
    for j in range(len(codes)):
        value, offset = _locate(int(codes[j]), stride)
        slope = np.uint64(j * stride)
        for unit in range(len(hidden)):
            weights[TRAINED, slope, unit] += slope_rate * value * blame[unit]
        for unit in range(len(hidden)):
            weights[TRAINED, slope + offset, unit] += bin_rate * blame[unit]


@kernel
def average(weights: Array, inputs: int, outputs: int, labels: int) -> None:
    """Every so many labels, let the bins decay and move the averaged table towards the trained one."""
    if labels % _AVERAGE_EVERY:
        return
    bias = weights.shape[1] - outputs - 1
    stride = bias // inputs
    rate = np.float32(min(1.0, _AVERAGE_EVERY / min(_AVERAGE_OVER, labels / 4)))
    for row in range(weights.shape[1]):
        keep = np.float32(1 - _AVERAGE_EVERY * _BIN_DECAY) if row < bias and row % stride else _ONE
        for unit in range(weights.shape[2]):
            trained = weights[TRAINED, row, unit] * keep + TINY
            weights[TRAINED, row, unit] = trained
            weights[AVERAGED, row, unit] += rate * (trained - weights[AVERAGED, row, unit])
