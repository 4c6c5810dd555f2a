"""The order of a replay: when each prediction is made, and when each label becomes known."""

import math
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import polars as pl

from cpmon.config import seconds
from cpmon.engine.jit import Floats, Ints, kernel
from cpmon.errors import InputError


class Delay(NamedTuple):
    """How long after its prediction a label is revealed at the earliest."""

    rows: int = 0
    seconds: float = math.nan

    def __str__(self) -> str:
        return str(self.rows) if math.isnan(self.seconds) else f"{self.seconds:f}s"

    @classmethod
    def read(cls, given: int | str | timedelta | None) -> "Delay":
        """Read a number of predictions, or a duration such as `3d`."""
        rows = int(given) if isinstance(given, str) and given.strip().isdecimal() else given or 0
        if isinstance(rows, int | np.integer) and rows >= 0:
            return cls(rows=min(int(rows), 2**60))
        try:
            if isinstance(given, str | timedelta) and isinstance(span := seconds(given), float) and span >= 0:
                return cls(seconds=span)
        except ValueError:
            pass
        raise InputError(
            f"label_delay must be a number of predictions, or a time such as 90m, 12h or 3d; got {given!r}"
        )


def clock(times: Floats) -> Floats | None:
    """Return times to order by, or None if there are none. A row without one keeps its place in the file."""
    missing = np.isnan(times)
    if missing.all():
        return None
    if not missing.any():
        return times
    return pl.Series(times, nan_to_null=True).forward_fill().backward_fill().to_numpy()


def time_order(times: Floats | None) -> Ints | None:
    """Return the order of the rows, ties in file order, or None if they are in it already."""
    return None if times is None or (times[1:] >= times[:-1]).all() else np.argsort(times, kind="stable")


def arrivals(after: Ints, moment: Floats, times: Floats | None) -> Ints:
    """Return how many of the predictions come before each label: `after` of them, and all up to its `moment`."""
    if times is None:
        return np.maximum(after, 0)
    return np.maximum(after, np.searchsorted(times, np.nan_to_num(moment, nan=-np.inf), side="right"))


@kernel
def merge(start: int, stop: int, labels: Ints, arrival: Ints) -> Ints:
    """Return the rows `start` to `stop`, with each label after `arrival` of them, as `events.gather` takes it."""
    order = np.empty(stop - start + len(labels), np.int64)
    row, label = start, 0
    for i in range(len(order)):
        if label < len(labels) and start + arrival[label] <= row:
            order[i] = labels[label]
            label += 1
        else:
            order[i] = row
            row += 1
    return order
