"""Rows that share a timestamp share its shocks, so a large batch is worth few independent rows.

A policy's plugins learn from a sample of each batch. That makes their windows span many batches, and lets them
treat rows as they always do.
"""

from typing import Any

import numpy as np

from cpmon.engine.block import ISSUED_AT, Block
from cpmon.engine.jit import Array, Bools, Direct, Floats, Ints, scan
from cpmon.engine.keys import uniform, uniforms
from cpmon.engine.state import Stateful
from cpmon.labels.selection_bias import UNREPRESENTATIVE

TRAINED_ON = 50
"""About this many labels of a batch are learned from."""
BATCHES = 20
"""A default warm-up spans this many timestamps."""
_LARGEST = 10_000
"""A larger batch is thinned as if it had this size, so that a constant timestamp does not stop all learning."""
FEW, _UNKNOWN, _SIZE_OF_FEW = 5, 0.2, 30
"""Below so many batches, likeness cannot be measured: it is assumed, and so is a batch's effective size."""
_SEED = 0xBA7C4

_RUN = np.dtype([("time", "f8"), ("length", "i8"), ("previous", "i8")])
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
    if not pairs or len(size) < FEW:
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
    if alike is None:
        return min(len(block), _SIZE_OF_FEW * len(size))
    return round(len(block) / (1 + alike * (int(size @ size) / len(block) - 1)))


def in_time(block: Block, score: Floats, seed: int) -> Block:
    """Put calibration rows in an order to learn from: that of their times, or a random one if they come sorted."""
    times = block.columns[:, ISSUED_AT]
    if not np.isnan(times).any() and np.ptp(times) > 0:
        order = np.argsort(times, kind="stable")
    elif any(_is_sorted(values) for values in (block.label, block.outputs[:, -1], score)):
        order = np.argsort(uniforms(seed ^ _SEED, block.row - len(block)))
    else:
        return block
    if (order[1:] > order[:-1]).all():
        return block
    return block.take(order).replace(row=block.row)


def _is_sorted(values: Floats) -> bool:
    """Whether values that differ only rise, or only fall, or stand in one run each as classes may."""
    runs = values[np.concatenate([[True], values[1:] != values[:-1]])]
    monotone = (runs[1:] > runs[:-1]).all() or (runs[1:] < runs[:-1]).all()
    return len(runs) > 1 and bool(
        monotone or (2 * len(runs) < len(values) and len(runs) == len(np.unique(runs)))
    )


def sample(block: Block, seed: int) -> Block:
    """Thin calibration rows as live labels are thinned, but leave about 1,000."""
    batch, size = sizes(block)
    kept = max(TRAINED_ON, 1000 / len(size))
    return block if size.max() <= kept else block.take(uniforms(seed ^ _SEED, block.row) * size[batch] < kept)


@scan
def _size(run: Any, time: float) -> int:
    if time != run["time"]:
        run["time"], run["previous"], run["length"] = time, run["length"], 0
    run["length"] += 1
    return 1 if np.isnan(time) else int(min(max(run["length"], run["previous"]), _LARGEST))


@scan
def _draw(
    runs: Array,
    seed: int,
    detected: float,
    row: Ints,
    label: Floats,
    columns: Floats,
    tags: Array,
    masks: Bools,
) -> tuple[bool, bool]:
    all_train = all_detect = True
    for i in range(len(row)):
        is_label = not np.isnan(label[i])
        size = _size(runs[int(is_label)], columns[i, ISSUED_AT])
        place = uniform(seed ^ _SEED, row[i]) * size if size > 1 else 0.0
        masks[0, i] = trains = not is_label or place < TRAINED_ON
        masks[1, i] = detects = trains and place < detected and tags[i]["bias"] != UNREPRESENTATIVE
        all_train, all_detect = all_train and trains, all_detect and detects
    return all_train, all_detect


_DRAW = Direct(_draw)


class BatchSampler(Stateful):
    """Picks the events of each batch that a policy's plugins learn from, and the fewer that a detector sees."""

    state = {"runs": "_runs", "detected": "_detected"}

    def __init__(self, seed: int, thins: bool) -> None:
        """Unless it `thins`, as for a pinned method, all labels are learned from."""
        self._seed, self._thins, self._runs, self._detected = seed, thins, np.zeros(2, _RUN), 1.0

    def calibrate(self, alike: float | None) -> None:
        """A detector sees as many rows of a batch as are about as good as independent."""
        self._detected = 1 / max(_UNKNOWN if alike is None else alike, 1 / _LARGEST)

    def run(self, block: Block) -> tuple[Bools | None, Bools | None]:
        """Mark the events to learn from, among them every prediction, and which of those a detector sees.

        None stands for all.
        """
        masks = np.empty((2, len(block.slot)), np.bool_)
        all_train, all_detect = _DRAW.call(
            self._runs, self._seed, self._detected, block.row, block.label, block.columns, block.tags, masks
        )
        if self._thins and not all_train:
            return masks[0], masks[1, masks[0]]
        return None, None if all_detect else masks[1]
