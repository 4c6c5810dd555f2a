"""The order of a replay: when each prediction is made, and when each label becomes known."""

import numpy as np
import polars as pl

from cpmon.engine.events import FAULT, KEY, LABEL, LABEL_TIME, TIME
from cpmon.engine.jit import Floats, Ints, kernel


def clock(times: Floats) -> Floats | None:
    """Return times to order by, or None if there are none. A row without one keeps its place in the file."""
    missing = np.isnan(times)
    if missing.all():
        return None
    if not missing.any():
        return times
    return pl.Series(times, nan_to_null=True).forward_fill().backward_fill().to_numpy()


def time_order(fields: Floats) -> Ints | None:
    """Return the order of the rows by timestamp, ties in file order, or None if they are in it already."""
    times = clock(fields[TIME])
    return None if times is None or (times[1:] >= times[:-1]).all() else np.argsort(times, kind="stable")


def owners(predictions: Floats, labels: Floats) -> Ints:
    """Return the first row of `predictions` that has each label's id, or -1."""

    def keyed(fields: Floats) -> pl.DataFrame:
        return pl.DataFrame({"first": fields[KEY], "second": fields[KEY + 1]}).fill_nan(None)

    rows = keyed(predictions).with_row_index().unique(["first", "second"], keep="first")
    joined = keyed(labels).join(rows, on=["first", "second"], how="left", maintain_order="left")
    return joined["index"].cast(pl.Int64).fill_null(-1).to_numpy()


def is_event(labels: Floats) -> Ints:
    """Return the labels that are not null: those that are known, and those that could not be read."""
    return np.flatnonzero(~np.isnan(labels[LABEL]) | (labels[FAULT] > 0))


def event_order(fields: Floats, start: int, stop: int, owner: Ints, delay: int) -> Ints:
    """Return the order of all events, as `events.gather` takes it.

    Rows `start` to `stop` of `fields` are predictions in time order. Later rows are lone labels, and `owner`
    has the prediction of each. A label follows `delay` further predictions, and all predictions up to its own
    time and that of its prediction. What is still unknown then comes at the end.
    """
    own = start + np.flatnonzero(~np.isnan(fields[LABEL, start:stop]))
    lone = stop + np.arange(len(owner))
    rows, owner = np.concatenate([own, lone]), np.concatenate([own, owner])
    arrival = np.where(owner < 0, stop, np.minimum(owner + min(delay, stop) + 1, stop))

    known_at = fields[LABEL_TIME][rows]
    if (times := clock(fields[TIME, start:stop])) is not None:
        moment = np.fmax(known_at, times[np.maximum(owner - start, 0)])
        arrival = np.maximum(arrival, start + np.searchsorted(times, moment, side="right"))
    labels = np.concatenate([~own, lone])
    if (arrival[1:] < arrival[:-1]).any() or not np.isnan(known_at).all():
        order = np.lexsort((owner, known_at, arrival))
        arrival, labels = arrival[order], labels[order]
    return _merge(start, stop, labels, arrival)


@kernel
def _merge(start: int, stop: int, labels: Ints, arrival: Ints) -> Ints:
    order = np.empty(stop - start + len(labels), np.int64)
    row, label = start, 0
    for i in range(len(order)):
        if label < len(labels) and arrival[label] <= row:
            order[i] = labels[label]
            label += 1
        else:
            order[i] = row
            row += 1
    return order
