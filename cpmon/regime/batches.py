"""Rows that share a timestamp share its shocks, so a large batch is worth few independent rows.

A policy's plugins learn from a sample of each batch. That makes their windows span many batches, and lets them
treat rows as they always do.
"""

from typing import Any

import numpy as np

from cpmon.engine.block import CHANCE, ISSUED_AT, Block
from cpmon.engine.jit import Array, Bools, Floats, Ints, scan
from cpmon.engine.keys import uniform, uniforms
from cpmon.engine.picking import NO_EVIDENCE

LESSONS = 50
"""About this many labels of a batch are learned from."""
LESSON, WITNESS = 1, 2
"""The uses of an event: scores and methods see lessons, and the detector sees only witnesses."""
BATCHES = 20
"""A default warm-up spans this many timestamps."""
_LARGEST = 10_000
"""A larger batch is thinned as if it had this size, so that a constant timestamp does not stop all learning."""
_FEW, _UNKNOWN = 5, 0.2
_SEED = 0xBA7C4

RUN = np.dtype([("time", "f8"), ("length", "i8"), ("previous", "i8")])
"""The rows in a run of one timestamp. There is one record for predictions, and one for labels."""


def sizes(block: Block) -> tuple[Ints, Ints]:
    """Return each row's batch and each batch's size. A row without a timestamp is a batch of its own."""
    times = block.columns[:, ISSUED_AT]
    if np.isnan(times).all():
        return np.arange(len(times)), np.ones(len(times), np.int64)
    return np.unique(times, return_inverse=True, return_counts=True, equal_nan=False)[1:]


def correlation(block: Block, score: Floats) -> float | None:
    """Return how alike the errors within a batch are, from 0 to 1, or None if there are too few batches to say."""
    batch, size = sizes(block)
    pairs = float(size @ (size - 1))
    if not pairs or len(size) < _FEW:
        return None if pairs else 0.0
    signs = [score > np.median(score)] + [block.label > block.outputs[:, 0]] * (block.outputs.shape[1] == 1)
    alike = 0.0
    for sign in signs:
        if variance := float(sign.var()):
            sums = np.bincount(batch, sign - sign.mean())
            alike = max(alike, float(sums @ sums - variance * len(sign)) / (variance * pairs))
    return min(alike, 1.0)


def effective_size(block: Block, alike: float | None) -> int:
    """Return how many independent rows these are worth."""
    size = sizes(block)[1]
    return round(len(block) / (1 + (alike or 0.0) * (int(size @ size) / len(block) - 1)))


def witnesses(alike: float | None) -> float:
    """Return how many rows of a batch are about as good as independent."""
    return 1 / max(_UNKNOWN if alike is None else alike, 1 / _LARGEST)


def sample(block: Block, seed: int) -> Block:
    """Thin calibration rows as live labels are thinned, but leave about 1,000."""
    batch, size = sizes(block)
    kept = max(LESSONS, 1000 / len(size))
    return block if size.max() <= kept else block.take(uniforms(seed ^ _SEED, block.row) * size[batch] < kept)


@scan
def _size(run: Any, time: float) -> int:
    if time != run["time"]:
        run["time"], run["previous"], run["length"] = time, run["length"], 0
    run["length"] += 1
    return 1 if np.isnan(time) else int(min(max(run["length"], run["previous"]), _LARGEST))


@scan
def draw(
    runs: Array, seed: int, witnesses: float, is_label: Bools, row: Ints, columns: Floats, uses: Array
) -> int:
    """Write what each event is used for: as `WITNESS` too, as a `LESSON`, or 0 for neither. Returns the least use.

    Every prediction is at least a lesson, since it needs a set.
    """
    least = WITNESS
    for i in range(len(row)):
        size = _size(runs[int(is_label[i])], columns[i, ISSUED_AT])
        place = uniform(seed ^ _SEED, row[i]) * size if size > 1 else 0.0
        if is_label[i] and place >= LESSONS:
            uses[i] = 0
        else:
            uses[i] = LESSON if place >= witnesses or columns[i, CHANCE] == NO_EVIDENCE else WITNESS
        least = min(least, uses[i])
    return least
