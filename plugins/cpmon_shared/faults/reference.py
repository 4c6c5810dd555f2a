"""Learns from reference rows what each input is like. What live rows have shown is kept beside it."""

from typing import Any

import numpy as np

from cpmon.plugin import Array, Floats
from cpmon_shared.faults.records import (
    CUT,
    CUTS,
    FAR,
    LEAN,
    MASS,
    NULL,
    PROVEN,
    SHARE,
    STRETCH,
    TICK,
    TINY,
    UNKNOWN,
    WORDS,
)
from cpmon_shared.faults.shapes import step_of

_DISTINCT = 0.8
_TINY_FACTOR = 4


def learn(column: Any, accounts: Array, known: Array, shape: Array, values: Floats) -> None:
    """Take one input's reference values. A run of equal values counts as one."""
    null = np.isnan(values)
    shares, values = np.zeros(len(accounts)), values[~null]
    shares[NULL] = null.mean()
    if null.any():
        starts, lengths = _runs(null)
        column["longest_null"] = max(column["longest_null"], lengths[null[starts]].max())
    if len(values):
        _learn_shape(column, shape, np.sort(values))
        steps = [
            step_of(column, each) for each in values[: len(values) // STRETCH * STRETCH].reshape(-1, STRETCH)
        ]
        column["swing"] = max(map(abs, steps), default=0.0)
        starts, lengths = _runs(values)
        values = values[starts]
        _learn_runs(column, values, lengths)
        ordered = np.sort(values)
        _, counts = _runs(ordered)
        column["distinct"] = len(counts) >= max(_DISTINCT * lengths.sum(), 3 * PROVEN)
        if column["bits"] >= 0:
            places = np.abs(np.fmod(values, 64 * WORDS)).astype(np.uint64)
            np.bitwise_or.at(known[column["bits"], 0], places // 64, np.uint64(1) << places % 64)
            cut = max(len(values) - TICK, len(values) * 3 // 4)
            lately = np.isin(values[cut:], values[:cut], invert=True).mean() if len(values) > PROVEN else 0
            shares[UNKNOWN] = max(np.count_nonzero(counts == 1) / len(values), lately)
        else:
            shares[FAR], shares[TINY] = _learn_range(column, ordered)
    accounts["reference"], accounts["usual"] = shares, np.maximum(accounts["usual"], shares)


def _runs(values: Array) -> tuple[Array, Array]:
    bounds = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    return bounds[:-1], bounds[1:] - bounds[:-1]


def _learn_shape(column: Any, shape: Array, ordered: Floats) -> None:
    starts, counts = _runs(ordered)
    column["common"], column["common_share"] = ordered[starts[counts.argmax()]], counts.max() / len(ordered)
    column["runner_up"] = np.partition(counts, -2)[-2] / len(ordered) if len(counts) > 1 else 0.0
    rounded = ordered.astype(np.float32)
    shape[CUT] = rounded[(2 * np.arange(CUTS) + 1) * len(ordered) // (2 * CUTS)]
    shape[SHARE] = np.searchsorted(rounded, shape[CUT], "right") / len(ordered)
    shape[MASS] = shape[SHARE] - np.searchsorted(rounded, shape[CUT]) / len(ordered)
    shape[LEAN] = 0
    inner = ordered[len(ordered) // 200 : len(ordered) - len(ordered) // 200]
    column["spread"] = inner.std()
    if len(logs := np.log(np.abs(inner[inner != 0]))):
        column["log_size"], column["log_spread"] = logs.mean(), logs.std()


def _learn_runs(column: Any, values: Floats, lengths: Array) -> None:
    column["reference_changes"] = len(values) - 1
    if len(values) <= PROVEN and lengths.max() > 4 * column["longest"]:
        column["changes"] = 0
    if lengths.max() > column["longest"]:
        rest = values[lengths.argmax()]
        column["second"] = column["second"] if rest == column["rest"] else column["longest"]
        column["rest"], column["longest"] = rest, lengths.max()
    column["second"] = lengths[values != column["rest"]].max(initial=column["second"])


def _learn_range(column: Any, ordered: Floats) -> tuple[float, float]:
    """Return the shares of values that are far out, and that are tiny."""
    outer, inner = len(ordered) // 100, len(ordered) // 20
    low, high = ordered[outer], ordered[-1 - outer]
    column["reference_low"], column["reference_high"] = low, high
    column["core_low"], column["core_high"] = ordered[inner], ordered[-1 - inner]
    sizes = np.sort(np.abs(ordered[ordered != 0]))
    small = sizes[len(sizes) // 20] / _TINY_FACTOR if len(sizes) > PROVEN and column["scaled"] else 0.0
    column["small"] = min(column["small"], small) if column["low"] <= column["high"] else small
    column["low"], column["high"] = min(column["low"], low), max(column["high"], high)
    far = np.count_nonzero((ordered < 2 * low - high) | (ordered > 2 * high - low))
    return far / len(ordered), np.count_nonzero(sizes < small) / max(len(sizes), 1)
