"""A network with one hidden layer, trained by a few gradient steps at each label.

An input adds two vectors to the hidden layer: its slope times its value, and that of the bin it falls in.
All vectors are rows of one table: for each input its slope, null and bins, then the bias, then the outputs.
There are two tables. One takes the steps, and its running average makes the predictions.
"""

import numpy as np

from cpmon.plugin import Array, scan
from cpmon_scores.learned.inputs import MIDDLE, NULL
from cpmon_scores.learned.rough import scattered
from cpmon_scores.learned.vectors import Vector, gated, load, store, total

HIDDEN = 32
TRAINED, AVERAGED = range(2)
STEPS = 3
"""The most steps taken at a label: one on its own row, and the rest on remembered ones."""

_OUTPUT_RATE, _SLOPE_RATE, _BIN_RATE = 0.006, 0.04, 0.025
_BIN_DECAY = 3e-4
_AVERAGE_OVER, _AVERAGE_EVERY = 100, 32
_FIRST = np.eye(HIDDEN, dtype=np.float32)[0]
_REST = 1 - _FIRST
"""Masks of the hidden layer."""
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


def memory_size(inputs: int, outputs: int) -> int:
    """Return how many of the latest labelled rows are remembered: about 40 kB of codes and targets."""
    return min(max(40_000 // (inputs + 4 * outputs), 256), 2048)


@scan
def recall(labels: int, step: int, capacity: int) -> int:
    """Return where the row for a step is remembered: the newest first, then others evenly over the past."""
    back = int(scattered(labels * (STEPS - 1) + step) * min(labels, capacity)) if step else 0
    return (labels - 1 - back) % capacity


@scan
def _locate(code: int, stride: int) -> tuple[np.float32, int]:
    """Return a code's value, and how far its bin's row lies after its input's slope."""
    value = np.float32(0 if code == NULL else code - MIDDLE) * np.float32(1 / 32)
    return value, 2 + ((code - 1) * (stride - 2) * 258 >> 16)


@scan
def forward(table: Array, codes: Array, out: Array) -> Vector:
    """Fill `out`, and return the hidden layer, whose first unit is always 1."""
    bias = len(table) - len(out) - 1
    stride = bias // len(codes)
    hidden = load(table[bias], HIDDEN)
    for j in range(len(codes)):
        value, offset = _locate(int(codes[j]), stride)
        slope = j * stride
        hidden = hidden + (load(table[slope], HIDDEN) * value + load(table[slope + offset], HIDDEN))
    hidden = gated(hidden, hidden) * load(_REST, HIDDEN) + load(_FIRST, HIDDEN)
    for k in range(len(out)):
        out[k] = total(load(table[bias + 1 + k], HIDDEN) * hidden)
    return hidden


@scan
def _add(row: Array, step: Vector) -> None:
    store(row, load(row, HIDDEN) + step)


@scan
def backward(table: Array, codes: Array, hidden: Vector, pull: Array) -> None:
    """Take a step that moves each output by its `pull`, after `forward` on the same table."""
    bias = len(table) - len(pull) - 1
    stride = bias // len(codes)
    step, blame = hidden * (_OUTPUT_RATE / (1 + total(hidden * hidden) / 8)), hidden * 0
    for k in range(len(pull)):
        if abs(pull[k]) > 1e-3:
            blame = blame + load(table[bias + 1 + k], HIDDEN) * pull[k]
            _add(table[bias + 1 + k], step * pull[k])
    blame = gated(blame, hidden * load(_REST, HIDDEN)) * min(1.0, np.sqrt(8 / len(codes)))
    slope_step, bin_step = blame * _SLOPE_RATE, blame * _BIN_RATE
    _add(table[bias], slope_step)
    for j in range(len(codes)):
        value, offset = _locate(int(codes[j]), stride)
        slope = j * stride
        _add(table[slope], slope_step * value)
        _add(table[slope + offset], bin_step)


@scan
def average(weights: Array, inputs: int, outputs: int, labels: int, speed: float) -> None:
    """Every so many labels, let the bins decay and move the averaged table towards the trained one."""
    if labels % _AVERAGE_EVERY:
        return
    bias = weights.shape[1] - outputs - 1
    stride, slope = bias // inputs, 0
    rate = speed * min(1.0, _AVERAGE_EVERY / min(_AVERAGE_OVER, labels / 4))
    for row in range(weights.shape[1]):
        keep = 1 - _AVERAGE_EVERY * _BIN_DECAY if row < bias and row != slope else 1.0
        slope += stride * (row == slope)
        trained = load(weights[TRAINED, row], HIDDEN) * keep + TINY
        store(weights[TRAINED, row], trained)
        _add(weights[AVERAGED, row], (trained - load(weights[AVERAGED, row], HIDDEN)) * rate)
