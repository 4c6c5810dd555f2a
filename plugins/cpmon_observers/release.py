"""Takes over from the alarms of release 0.1.0, which kept no timeline of their own.

The timelines are made from the counts that the release kept for its charts. Its alarms go on as episodes.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from cpmon.plugin import OWN, Array, Calibration, kernel
from cpmon_observers.counting import ALL, NONE
from cpmon_observers.episodes import Episodes
from cpmon_observers.evidence import RECENT
from cpmon_observers.series import Timelines
from cpmon_observers.timeline import (
    BUCKET,
    QUIET_ROWS,
    RARE,
    ROWS_A_DAY,
    TRACKS,
    add_prediction,
    coarsen,
    locate,
)


def take_over(parts: list[dict[str, Any]], timelines: Timelines, episodes: Episodes) -> None:
    histories = defaultdict[int, list[Array]](list)
    for number, old in enumerate(parts):
        timelines.restart(number, Calibration(0, 0, group=old["group"], version=old["version"]), 0)
        record, history = timelines.parts[number], _history(old)
        record["tolerated"], record["rare"], record["labels"] = old["tolerated"], old["rare"], old["labelled"]
        for each in (each for each in record["series"].tolist() if each != NONE and len(history)):
            series = timelines.series[each]
            histories[each].append(history)
            if old["position"] > series["position"]:
                series["part"], series["position"] = number, old["position"]
            series["changed"] = 2**TRACKS - 1

    for number, found in histories.items():
        history = np.concatenate(found)
        history = history[np.lexsort((history["position"], history["first"]))]
        if episodes.pools(number):
            history["position"] = np.cumsum(history["rows"]) - history["rows"]
            history["last_position"] = history["position"] + history["rows"] - 1
            timelines.series["position"][ALL] = history["rows"].sum()
        timelines.reserve(number, len(history) + 1)
        timelines.series["length"][number] = _fill(history, timelines.buckets.of(number))

    alarms = [(alarm, number) for number, old in enumerate(parts) for alarm in old["alarms"]]
    for alarm, number in sorted(alarms, key=lambda each: (each[0]["cleared"] is None, each[0]["row"])):
        _go_on(alarm, timelines.own(number), timelines, episodes)


def _history(old: dict[str, Any]) -> Array:
    """Return a part's counts as buckets. Those before the end of its last alarm can begin no other."""
    counts = old["history"][old["history"]["issued"].max(axis=1) > 0]
    buckets, rows = np.zeros(len(counts), BUCKET), counts["issued"].max(axis=1)
    first = np.cumsum(rows) - rows
    buckets["rows"], buckets["stamps"] = rows, np.ceil(rows * old["distinct"])
    buckets["first"], buckets["tolerated"] = counts["time"], rows * old["tolerated"]
    buckets["position"] = first + counts["others"]
    buckets["last_position"] = buckets["position"] + rows - 1
    # The release counted each label by its weight.
    for name in ("labels", "misses"):
        buckets[name][:, :RARE] = np.round(counts[name] / old["weight"])
    buckets["arrived"] = buckets["labels"].max(axis=1)
    buckets["fair"] = buckets["arrived"][:, None] * old["fair"]
    for alarm in (each for each in old["alarms"] if each["cleared"] is not None):
        over = (buckets["last_position"] < max(alarm["row"], alarm["cleared"] - RECENT)) | (
            first < old["since"]
        )
        buckets["flags"][over] |= 1 << alarm["method"]
    return buckets


@kernel
def _fill(history: Array, buckets: Array) -> int:
    length = 0
    for old in history:
        length = coarsen(buckets) if length == len(buckets) else length
        time, others = old["first"], old["rows"] - 1
        stamped, rate = not np.isnan(time), old["tolerated"] / old["rows"]
        length = add_prediction(buckets, length, time, old["position"], stamped, rate, old["position"])
        bucket = buckets[locate(buckets[:length], time, old["position"], stamped)]
        bucket["last_position"] = max(bucket["last_position"], old["last_position"])
        bucket["rows"] += others
        bucket["stamps"] += max(old["stamps"], 1) - 1
        bucket["tolerated"] += others * rate
        bucket["days"] += 0 if stamped else others / ROWS_A_DAY
        bucket["stake"] += 0 if stamped else others / QUIET_ROWS
        bucket["labelled_until"] = time if old["arrived"] else bucket["labelled_until"]
        bucket["arrived"] += old["arrived"]
        bucket["flags"] |= old["flags"]
        for track in range(RARE):
            bucket["labels"][track] += old["labels"][track]
            bucket["misses"][track] += old["misses"][track]
            bucket["fair"][track // 2] += old["fair"][track // 2] * (track != OWN)
    return length


def _go_on(alarm: dict[str, Any], number: int, timelines: Timelines, episodes: Episodes) -> None:
    """List an alarm that has cleared. One that is up stays so until later labels show that it is over."""
    home, track, buckets = timelines.home(number), alarm["method"], timelines.of(number)
    if alarm["cleared"] is not None:
        episode = episodes.begin(home, track, alarm["row"])
        episode["narrowed"], episode["names"], episode["incident"] = (
            number != home,
            [timelines.names[number]],
            0,
        )
        episodes.end(episode, alarm["cleared"])
        return
    state = timelines.series["tracks"][number, track]
    raised = buckets[max(locate(buckets, np.nan, alarm["row"] - 1, False), 0)]
    for name, bucket in {"since": raised, "latest": raised, "until": buckets[-1]}.items():
        state[name] = bucket["first"], bucket["position"]
    state["alarm"] = 1
    episode = episodes.flip(number, track)
    episode["row"] = min(episode["row"], alarm["row"])
