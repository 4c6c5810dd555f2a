"""Counts each event in the timelines that it belongs to, and says when one is due for a look."""

from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import (
    ISSUED_AT,
    OWN,
    SERVED_ALREADY,
    Array,
    Bools,
    Floats,
    Ints,
    scan,
)
from cpmon_observers.evidence import DOUBT, RECENT, SURE, TRACK, with_odds
from cpmon_observers.timeline import (
    DAY,
    RARE,
    TRACKS,
    add_prediction,
    drop_misdated,
    locate,
)

ALL, NONE = 0, -1
SOONEST, _SELDOM = 16, 4096
"""The fewest and the most labels between two looks."""
_JUMP = 2 * DAY
_SUSPECT = 6.0
"""A track with so many nats of `excess` gets a look."""

SERIES = np.dtype(
    [
        ("parent", "i8"),  # a version's group, a group's `ALL`, or `NONE`
        ("is_version", "i8"),
        ("length", "i8"),  # of the timeline
        ("part", "i8"),  # that of its latest prediction
        ("position", "i8"),  # the one after that prediction's
        ("longest_gap", "i8"),  # the most predictions that other versions have made between two of its own
        ("ended", "i8"),  # its position when it was found to have failed and to serve no more
        ("unseen", "i8"),  # how many labels have come since the last look
        ("changed", "i8"),  # a bit for each track that they belong to
        ("pause", "i8"),  # how many come between two looks while it is troubled
        ("troubled", "i8"),
        ("due", "i8"),
        ("looked_at", "f8"),
        ("previous", "f8"),  # the time of its last prediction
        ("longest_pause", "f8"),
        ("behind", "i8"),  # how many predictions in a run have been far behind the last bucket
        ("tracks", TRACK, TRACKS),
    ],
    align=True,
)
PART = np.dtype(
    [
        (
            "series",
            "i8",
            3,
        ),  # `ALL`, then its group's and its own, each `NONE` if it would be the same as the last
        ("tolerated", "f8"),  # the miss rate that its calibration explains, or 0 during a warm-up
        ("labels", "i8"),
        ("rare", "i8"),  # the class that has a track of its own, or -1
        ("calibration", "f8"),  # tells its rows from others
        ("size", "f8", RARE),  # the recent mean size of each method's sets
    ],
    align=True,
)
HEAD = np.dtype([("due", "i8"), ("full", "i8"), ("time", "f8"), ("grouped", "i8"), ("strays", "i8", 2)])
"""How many series are due, one that needs room, the last prediction's time, and the labels of no class:
how many there have been of late, and the position of the last."""


class Tables(NamedTuple):
    head: Array
    series: Array
    parts: Array
    due: Ints
    buckets: Array
    spans: Ints


class Events(NamedTuple):
    part: Ints
    made_at: Ints
    time: Floats
    arrives: Bools
    sampled: Bools
    label: Floats
    columns: Floats
    size: Floats
    missed: Bools
    evidence: Bools
    clock: float


@scan
def tolerated_of(part: Any, alpha: float) -> float:
    """During a warm-up, sets are made from the labels so far."""
    luck = SURE * np.sqrt(alpha * (1 - alpha) / max(part["labels"], 1 / alpha))
    return float(part["tolerated"] or min(max(alpha + luck, 1.1 * alpha), (1 + alpha) / 2))


@scan
def _believed(series: Any, buckets: Array, time: float, clock: float) -> float:
    """A row that is dated far ahead would be the newest for long. So a jump takes a second row, and the clock."""
    previous, series["previous"] = series["previous"], time
    newest = buckets[len(buckets) - 1]["last"] if len(buckets) else -np.inf
    series["longest_pause"] = np.fmax(series["longest_pause"], time - max(newest, previous or time))
    series["behind"] = series["behind"] + 1 if time < newest - _JUMP else 0
    if series["behind"] >= 64 and drop_misdated(buckets, series["behind"]):
        series["length"] -= 1
    if time > clock + _JUMP:
        return clock
    return newest if time - _JUMP > newest > -np.inf and not previous - _JUMP > newest else time


@scan
def schedule(series: Any, flipped: int, time: float) -> None:
    """While there is trouble, looks come soon at first and then ever more seldom."""
    series["troubled"] = False
    for track in series["tracks"]:
        series["troubled"] |= track["alarm"] > 0 or track["excess"] >= _SUSPECT or track["evidence"] >= DOUBT
    longer = min(series["pause"] + series["pause"] // 8, _SELDOM)
    series["pause"] = longer if series["troubled"] and not flipped else SOONEST
    series["unseen"], series["changed"], series["looked_at"] = 0, 0, time


@scan
def _count_label(
    series: Any, bucket: Any, events: Events, i: int, rare: bool, steps: tuple[float, float]
) -> None:
    if events.arrives[i]:
        bucket["arrived"] += 1
        bucket["labelled_until"] = np.fmax(bucket["labelled_until"], min(events.time[i], bucket["last"]))
    bucket["fair"][0] += events.evidence[i, OWN]
    bucket["fair"][1] += events.evidence[i, SERVED_ALREADY]
    series["unseen"] += 1
    for track in range(RARE + rare):
        method = OWN if track == RARE else track
        if np.isnan(events.size[i, method]):
            continue
        series["changed"] |= 1 << track
        bucket["labels"][track] += events.sampled[i]
        bucket["misses"][track] += events.sampled[i] & events.missed[i, method]
        if events.evidence[i, method]:
            state = series["tracks"][track]
            excess = state["excess"] + steps[1] + events.missed[i, method] * steps[0]
            state["excess"] = min(max(excess, 0.0), 2 * _SUSPECT)
            series["troubled"] |= excess >= _SUSPECT


@scan
def count_events(tables: Tables, events: Events, first: int, alpha: float, classify: bool) -> int:
    """Series are looked at before a prediction with a new time, so that a batch or a dump of labels is seen whole."""
    head, least = tables.head[0], min(1.1 * alpha, (1 + alpha) / 2)
    steps = np.log(2.0), np.log((1 - with_odds(least, 2.0)) / (1 - least))
    for i in range(first, len(events.part)):
        part, time, label = tables.parts[events.part[i]], events.time[i], events.label[i]
        stamped, predicts = not np.isnan(events.columns[i, ISSUED_AT]), np.isnan(label)
        if predicts:
            if head["due"] and not (stamped and time == head["time"]):
                return i
            for number in part["series"]:
                if number != NONE and tables.series[number]["length"] == tables.spans[number, 1]:
                    head["full"] = number
                    return i
            head["time"] = time
            for method in range(RARE):
                size, mean = min(events.size[i, method], 1e30), part["size"][method]
                part["size"][method] = mean + (size - mean) / 200 if mean < 1e27 else size
        part["labels"] += events.sampled[i]
        if classify and events.arrives[i] and label < 0:
            strays, position = head["strays"], events.made_at[i]
            strays[0], strays[1] = 1 + strays[0] * (position - strays[1] < RECENT), max(position, strays[1])

        for level in range(3):
            number = part["series"][level]
            if number == NONE:
                continue
            series, start = tables.series[number], tables.spans[number, 0]
            buckets = tables.buckets[start : start + tables.spans[number, 1]]
            # Each group counts its own positions, so among all groups a label without a time is the newest row's.
            position = series["position"] if head["grouped"] and not level else events.made_at[i]
            if predicts:
                time = _believed(series, buckets[: series["length"]], events.time[i], events.clock)
                tolerated, length = tolerated_of(part, alpha), series["length"]
                series["length"] = add_prediction(
                    buckets, length, time, position, stamped, tolerated, position
                )
                gap = position - series["position"] if series["position"] else 0
                series["longest_gap"] = max(series["longest_gap"], gap)
                series["part"], series["position"] = events.part[i], position + 1
                continue
            place = locate(buckets[: series["length"]], events.time[i], position, stamped)
            if place < 0 or buckets[place]["position"] < 0:
                continue
            _count_label(series, buckets[place], events, i, label == part["rare"] >= 0, steps)
            soon = series["unseen"] >= series["pause"] or abs(head["time"] - series["looked_at"]) >= DAY
            if not series["due"] and (series["unseen"] >= _SELDOM or (series["troubled"] and soon)):
                series["due"], tables.due[head["due"]] = True, number
                head["due"] += 1
    return len(events.part)
