"""Finds the faults that no single value shows, by comparing each stretch of rows with the reference.

It judges only inputs that have been steady: stretch after stretch of theirs looked like the whole reference. Those
that follow the hour, the weather or the order of a batch never do.
"""

from typing import Any

import numpy as np

from cpmon.plugin import Array, kernel, scan
from cpmon_shared.faults.accounts import begin, declare
from cpmon_shared.faults.records import (
    CUT,
    CUTS,
    FAR,
    LEAN,
    MASS,
    PILED,
    RESHAPED,
    SENTINEL,
    SHARE,
    STRETCH,
    STUCK,
    TINY,
    UNKNOWN,
)

_UNLIKE, _ALIKE = 0.22, 0.17
"""Distances between distributions. A stretch of independent rows exceeds the first about once in a thousand."""
_STEADY, _TRIES = 4, 4
"""An input is steady after so many stretches, and twice as many for each time that it has moved. A fault must then
show within so many."""
_PILE, _RARE, _SAMPLED = 0.2, 0.05, 4
"""A default takes this share of a stretch, in an input whose values each had at most that. So many are tried."""
_OUTSIDE, _FACTOR, _SPREAD = 0.9, 6.0, 1.4
"""Another unit puts this share outside the range, or changes the size by this factor; and the spread by the last."""
_RESTING, _MOVED, _MEMORY = 0.85, 0.08, 16
"""An input rests at a value that has this share. A long run of it is no fault while a steady input has moved so far,
over so many stretches: the traffic may just lack the rare cases."""


@scan
def _distance(recent: Array, j: int, shapes: Array, k: int, fresh: bool = False) -> float:
    """Return the Kolmogorov distance of input j's stretch from input k's reference, or NaN for too few values.

    A `fresh` stretch enters the input's lean.
    """
    known, most = 0, 0.0
    for i in range(STRETCH):
        known += recent[j, i] == recent[j, i]
    if 2 * known < STRETCH or np.isnan(shapes[k, CUT, 0]):
        return np.nan
    for cut in range(CUTS):
        below, edge = 0, shapes[k, CUT, cut]
        for i in range(STRETCH):
            below += recent[j, i] <= edge
        more = below / known - shapes[k, SHARE, cut]
        most = max(most, abs(more))
        if fresh:
            shapes[k, LEAN, cut] += (more - shapes[k, LEAN, cut]) / _MEMORY
    return most


@scan
def _count(recent: Array, j: int, value: Any) -> int:
    count = 0
    for i in range(STRETCH):
        count += recent[j, i] == value
    return count


@scan
def _pile(column: Any, recent: Array, j: int) -> float:
    """Return a value that used to be rare and now comes all through the stretch, or NaN."""
    # Where nearly all values differ, the scan of single values finds a default.
    if (
        column["distinct"]
        or column["bits"] >= 0
        or column["runner_up"] > _RARE
        or column["common_share"] > 0.5
    ):
        return np.nan
    value, tried = column["pile"], 0
    for place in range(2, STRETCH):
        if place > 2:
            # The candidates are the last stretch's, and those that come again after a row or two.
            value = recent[j, place]
            if value != recent[j, place - 2] and value != recent[j, place - 3]:
                continue
        usual = value == np.float32(column["common"]) and column["common_share"] > _RARE
        if not usual and _count(recent, j, value) >= _PILE * STRETCH:
            runs = 0
            for i in range(1, STRETCH):
                runs += recent[j, i] == value and recent[j, i - 1] != value
            if runs >= _PILE * STRETCH / 2:
                return float(value)
        tried += not usual
        if tried > _SAMPLED:
            break
    return np.nan


@scan
def step_of(column: Any, values: Array) -> float:
    """Return how far the mean logarithm of these magnitudes is above the reference's, or 0 if most have none."""
    sized, logs = 0, 0.0
    for value in values:
        if abs(value) > 0:
            sized, logs = sized + 1, logs + np.log(abs(value))
    return float(logs / sized - column["log_size"]) if 4 * sized >= len(values) else 0.0


@scan
def _is_rescaled(column: Any, recent: Array, j: int, mixed: bool) -> bool:
    """Whether the stretch has another sign, or another spread along with another range or size. A shift has neither.

    Its size says nothing if it may be a `mixed` one of sound values and odd ones.
    """
    low, high = column["reference_low"], column["reference_high"]
    known = outside = flipped = sized = 0
    total = squares = 0.0
    for i in range(STRETCH):
        value = float(recent[j, i])
        if not np.isnan(value):
            known += 1
            outside += not low <= value <= high
            flipped += value < 0 <= low or high <= 0 < value
            total, squares = total + value - low, squares + (value - low) ** 2
            sized += value != 0
    spread = np.sqrt(max(squares / known - (total / known) ** 2, 0.0))
    if spread == 0 or 2 * sized < known or column["common_share"] > 0.5:
        return False
    wider, narrower = spread > _SPREAD * column["spread"], _SPREAD * spread < column["spread"]
    # A batch that is sorted by store has stretches of very different sizes.
    step, far = (
        step_of(column, recent[j]),
        max(np.log(_FACTOR), 1.5 * max(column["log_spread"], column["swing"])),
    )
    return bool(
        flipped >= _OUTSIDE * known
        or (outside >= _OUTSIDE * known and (wider or narrower))
        or (not mixed and ((step > far and wider) or (step < -far and narrower)))
    )


@scan
def _is_steady(column: Any) -> bool:
    """An input that rests at one value looks like its reference whatever the traffic does."""
    return bool(column["steady"] >= _STEADY << column["moves"] and column["common_share"] < _RESTING)


@scan
def _has_turned(column: Any) -> bool:
    """Whether a steady input has just changed. The first unlike stretch may hold rows from before."""
    return bool(2 <= column["unlike"] <= _TRIES and _is_steady(column))


@scan
def _partner(columns: Array, recent: Array, shapes: Array, j: int) -> int:
    """Return the input that has taken this one's distribution, and given it its own, or -1."""
    best, least = -1, 2 * _ALIKE
    for k in range(len(columns) if columns[j]["width"] == 1 else 0):
        other = columns[k]
        if k != j and other["width"] == 1 and other["unlike"] and _is_steady(other):
            there, back = _distance(recent, j, shapes, k), _distance(recent, k, shapes, j)
            if there + back < min(least, (columns[j]["distance"] + other["distance"]) / 2):
                best, least = k, there + back
    return best


@scan
def _describe(account: Any, recent: Array, j: int) -> None:
    account["odd"] = account["seen"] = STRETCH
    for i in range(STRETCH):
        if not np.isnan(recent[j, i]):
            account["least"] = min(account["least"], recent[j, i])
            account["most"] = max(account["most"], recent[j, i])


@scan
def _open(columns: Array, accounts: Array, recent: Array, j: int, partner: int) -> None:
    column, account = columns[j], accounts[j, RESHAPED]
    column["partner"], column["bar"] = partner, max(0.6 * column["distance"], _ALIKE)
    if not account["open"]:
        declare(account)
        _describe(account, recent, j)
        column["busy"] = True


@scan
def _vanished(recent: Array, shapes: Array, j: int) -> float:
    """Return the commonest category that the stretch lacks, if chance would hardly do that, or else NaN."""
    found, most = np.nan, 0.1
    for cut in range(CUTS):
        if shapes[j, MASS, cut] > most and not _count(recent, j, shapes[j, CUT, cut]):
            found, most = shapes[j, CUT, cut], shapes[j, MASS, cut]
    return found


@scan
def _compare(columns: Array, accounts: Array, recent: Array, shapes: Array, j: int, clock: Any) -> bool:
    """Count the stretch as like or unlike the reference. Returns whether it has the same pile as the last."""
    column, before = columns[j], columns[j]["pile"]
    column["distance"], column["pile"] = _distance(recent, j, shapes, j, True), _pile(column, recent, j)
    if column["distance"] > _UNLIKE or not np.isnan(column["pile"]):
        if not column["unlike"] and not accounts[j, RESHAPED]["open"]:
            begin(
                accounts[j, RESHAPED], clock["middle"], clock["middle_position"], clock["rows"] - STRETCH // 2
            )
        column["unlike"] = min(column["unlike"] + 1, _TRIES + 1)
        column["step"] = max(column["step"], abs(step_of(column, recent[j])) if column["scaled"] else 0.0)
    elif not np.isnan(column["distance"]):
        # What has ended soon, or within its batch, may come again.
        if accounts[j, RESHAPED]["time"] == clock["middle"] or column["unlike"] <= _TRIES:
            column["swing"] = max(column["swing"], column["step"])
        column["step"] = 0
        if column["unlike"] > _TRIES:
            column["steady"], column["moves"] = 0, min(column["moves"] + 1, 16)
        column["steady"] = min(column["steady"] + 1, 2**30) - min(column["unlike"], column["steady"] + 1)
        column["unlike"] = 0
    return bool(column["pile"] == before)


@kernel
def judge(columns: Array, accounts: Array, recent: Array, shapes: Array, clock: Any) -> bool:
    """Take the stretch that has just ended. Returns whether a fault has opened."""
    opened = moved = False
    for j in range(len(columns)):
        column, piled, new = columns[j], accounts[j, PILED], accounts[j, UNKNOWN]
        if (
            _compare(columns, accounts, recent, shapes, j, clock)
            and _has_turned(column)
            and not piled["open"]
        ):
            since = accounts[j, RESHAPED]
            begin(piled, since["time"], since["position"], since["began"])
            piled["value"], piled["odd"], piled["seen"] = (
                column["pile"],
                _count(recent, j, column["pile"]),
                STRETCH,
            )
            piled["least"] = piled["most"] = column["pile"]
            declare(piled)
            column["busy"] = opened = True
        if (
            new["open"]
            and new["score"] < 4
            and new["began"] + STRETCH <= clock["rows"]
            and _count(recent, j, np.float32(new["value"]))
        ):
            column["gone"] = _vanished(recent, shapes, j)
        for cut in range(CUTS if column["width"] and _is_steady(column) else 0):
            moved |= abs(shapes[j, LEAN, cut]) > _MOVED
    for j in range(len(columns)):
        column = columns[j]
        if moved and column["common_share"] >= _RESTING and column["last"] == column["common"]:
            column["excused"] |= column["run"] > 2
        if not _has_turned(column) or np.isnan(column["distance"]) or accounts[j, RESHAPED]["open"]:
            continue
        partner, explained = _partner(columns, recent, shapes, j), False
        mixed = accounts[j, FAR]["open"] or accounts[j, TINY]["open"]
        for kind in (SENTINEL, STUCK, PILED):
            explained |= accounts[j, kind]["open"]
        if partner >= 0:
            _open(columns, accounts, recent, j, partner)
            _open(columns, accounts, recent, partner, j)
        elif column["scaled"] and not explained and _is_rescaled(column, recent, j, mixed):
            _open(columns, accounts, recent, j, -1)
        opened |= accounts[j, RESHAPED]["open"]
    return opened


@kernel
def is_like_reference(recent: Array, shapes: Array, j: int) -> bool:
    return bool(_distance(recent, j, shapes, j) <= _UNLIKE)
