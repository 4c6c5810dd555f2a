"""Reads rows one by one, and says of each value whether it is odd, and in which way."""

from typing import Any

import numpy as np

from cpmon.plugin import Array, Bools, Floats, kernel, scan
from cpmon_shared.faults import shapes
from cpmon_shared.faults.accounts import HORIZON, LASTING, begin, declare, follow, suspect
from cpmon_shared.faults.records import (
    FAR,
    NULL,
    PILED,
    PROVEN,
    RESHAPED,
    SENTINEL,
    STRETCH,
    STUCK,
    TICK,
    TINY,
    UNKNOWN,
    WORDS,
)

_MARKED = 31
_SHORTEST_RUN = 64
"""A shorter run is a burst, such as of retries, unless it lasts."""
_FEW_CHANGES, _MANY_CHANGES = 8, 100
_NINES = [10.0**digits - last for digits in range(2, 10) for last in (1, 0.1, 0.01)]
_LARGEST_INTEGERS = [2.0**bits - last for bits in (15, 16, 31, 32, 63, 64) for last in (1, 0)]
_SENTINELS = tuple(np.unique(np.array(_NINES + _LARGEST_INTEGERS, np.float32)).tolist())


@scan
def _value(first: int, width: int, features: Array, outputs: Floats, i: int) -> float:
    """Return an input's value: for a vector a fixed mix of its parts, and for classes the top probability.

    A vector is null if half of its parts are.
    """
    if width == 1:
        return float(features[i, first])
    total, known = 0.0, 0
    if width == 0:
        total = outputs[i, 0]
        for k in range(1, outputs.shape[1]):
            total = max(total, outputs[i, k])
        return min(max(total, -1e30), 1e30)
    for k in range(width):
        if not np.isnan(features[i, first + k]):
            total += features[i, first + k] * ((k * 40503 + 9973 & 0xFFFF) / 0x8000 - 1)
            known += 1
    return total if 2 * known > width else np.nan


@kernel
def values_of(first: int, width: int, features: Array, outputs: Floats) -> Floats:
    values = np.empty(len(features))
    for i in range(len(values)):
        values[i] = _value(first, width, features, outputs, i)
    return values


@scan
def run_limit(column: Any, value: float) -> float:
    """Return the longest run of this value that is no fault. Long runs vary more than short ones."""
    if column["excused"] or (column["changes"] < PROVEN and not column["distinct"]):
        return np.inf
    longest = column["longest"] if value == column["rest"] else column["second"]
    if longest > 24 and longest > 4 * column["second"]:
        return float(30 * longest)
    return float(6 + longest * min(3 + max(longest - 5, 0) / 2, 10))


@scan
def _count_run(column: Any, stuck: Any, value: float, clock: Any, time: float, position: int) -> None:
    """`time` and `position` are those of the row before."""
    if value != column["last"]:
        if column["run"] > column["second"] and not stuck["open"]:
            if column["last"] == column["rest"]:
                column["longest"] = max(column["longest"], column["run"])
            else:
                column["second"] = min(column["longest"], column["run"])
                if column["run"] > column["longest"]:
                    column["rest"], column["longest"] = column["last"], column["run"]
        column["last"], column["run"], column["excused"] = value, 1, False
        column["changes"] += 1
        return
    column["run"] = min(column["run"] + 1, 2**30)
    if stuck["open"]:
        return
    if column["run"] == 2:
        begin(stuck, time, position, clock["rows"] - 1)
    long = column["run"] >= _SHORTEST_RUN or clock["time"] - stuck["time"] >= LASTING
    if long and column["run"] > run_limit(column, value):
        stuck["value"], stuck["odd"], stuck["seen"] = value, column["run"], column["run"]
        declare(stuck)


@scan
def _is_sentinel(column: Any, value: float) -> bool:
    """Whether it is a value that stands for a missing one, and lies apart from the sound values."""
    low, high = column["low"], column["high"]
    if value == 0 or value == -1:
        varied = column["reference_changes"] >= _MANY_CHANGES
        return bool(varied and low >= 0 and (value < low - (high - low) / 10 or value == -1))
    apart = value < low - (high - low) / 2 or value > high + (high - low) / 2
    return bool(apart and float(np.float32(abs(value))) in _SENTINELS)


@scan
def _size_fault(column: Any, value: float, suspected: bool) -> int:
    """Return `FAR`, `TINY` or -1. A value that the input has walked to is sound, and its range follows."""
    low, high, last = column["low"], column["high"], column["last"]
    changes = column["changes"] + column["reference_changes"]
    if low <= value <= high and abs(value) >= column["small"]:
        return -1
    if changes < _FEW_CHANGES or not low < high:
        column["low"], column["high"] = min(low, value), max(high, value)
        return -1
    margin = (high - low) * (1 if changes >= _MANY_CHANGES else 10)
    if not low - margin <= value <= high + margin and (suspected or not abs(value - last) <= margin):
        return FAR
    if 0 < abs(value) < column["small"]:
        if suspected or not 3 * abs(value) >= abs(last):
            return TINY
        column["small"] *= 0.9 if value != last else 1.0
    if not suspected and value != last:
        step = 0.1 if changes >= _MANY_CHANGES else 1.0
        column["low"] += step * min(value - low, 0.0)
        column["high"] += step * max(value - high, 0.0)
    return -1


@scan
def _odd_kind(column: Any, accounts: Array, j: int, known: Array, value: float) -> int:
    """Return the way in which a value is odd by itself, or -1."""
    if column["bits"] >= 0:
        place = int(abs(np.fmod(value, 64 * WORDS)))
        bit = np.uint64(1) << np.uint64(place & 63)
        if known[column["bits"], 0, place >> 6] & bit:
            return -1
        known[column["bits"], 1, place >> 6] |= bit
        return UNKNOWN if column["changes"] + column["reference_changes"] >= PROVEN else -1
    if not column["scaled"]:
        return -1
    if column["low"] <= column["high"] and _is_sentinel(column, value):
        return SENTINEL
    far, tiny = accounts[j, FAR], accounts[j, TINY]
    suspected = far["score"] > 0 or tiny["score"] > 0 or far["open"] or tiny["open"]
    return _size_fault(column, value, column["busy"] and suspected)


@kernel
def _weigh(column: Any, accounts: Array, j: int, found: int, value: float, clock: Any) -> bool:
    """Enter a value, which is odd in the way `found`, in an input's accounts. Returns whether it is broken."""
    broken = busy = False
    repeats = column["run"] > 1
    for kind in range(accounts.shape[1]):
        account, odd = accounts[j, kind], kind == found
        if kind == PILED:
            watched = column["distinct"] or account["open"]
            odd = watched and found < 0 and np.float32(value) == np.float32(account["value"])
        elif kind == RESHAPED:
            odd = account["open"] and column["distance"] > column["bar"]
        elif kind == STUCK:
            odd = column["run"] > 2 and (
                value == account["value"] or column["run"] > run_limit(column, value)
            )
        sized = kind in (FAR, TINY)
        counts = kind == NULL or (found != NULL and not (sized and value == 0))
        if account["open"]:
            if counts:
                # The rest of the stretch in which it was repaired does not describe it.
                follow(account, odd, account["most"] if kind == RESHAPED else value, clock)
            if sized and counts and not odd:
                column["in_core"] += (
                    (column["core_low"] <= value <= column["core_high"]) - column["in_core"]
                ) / 16
            # Where the other values are out of place too, all rows have the other scale.
            broken |= account["quiet"] == 0 and (odd or (sized and column["in_core"] < 0.6))
        elif counts and kind != STUCK and (odd or account["score"] > 0):
            if kind == NULL:
                weight = min(4 / column["longest_null"], 1.0) if column["null_run"] > 1 else 1.0
                suspect(account, kind, odd, weight, value, clock)
            elif not repeats or (kind == SENTINEL and (abs(value) > 1 or not odd)):
                suspect(account, kind, odd, 1.0, value, clock)
            if sized and account["open"]:
                column["in_core"] = 0.0
        busy |= account["open"] or account["score"] > 0
    column["busy"] = busy
    return broken


@scan
def _open_kinds(accounts: Array, j: int) -> int:
    kinds = 0
    for kind in range(accounts.shape[1]):
        kinds |= int(accounts[j, kind]["open"]) << kind
    return kinds


@scan
def _relax(columns: Array, accounts: Array, known: Array) -> None:
    for j in range(len(columns)):
        column = columns[j]
        if column["reference_changes"] >= _MANY_CHANGES and column["bits"] < 0 and not column["busy"]:
            step = (column["high"] - column["low"]) / 256
            column["low"] = max(min(column["low"] + step, column["reference_low"]), column["low"])
            column["high"] = min(max(column["high"] - step, column["reference_high"]), column["high"])
        for kind in range(accounts.shape[1]):
            account = accounts[j, kind]
            if not account["open"]:
                account["usual"] = max(account["usual"] * (1 - TICK / HORIZON), account["reference"])
        # Where new categories come all the time, only a flood of them is held back.
        new = accounts[j, UNKNOWN]
        if column["bits"] >= 0 and not new["open"] and new["score"] < 0.5 + 200 * new["usual"]:
            for word in range(WORDS):
                known[column["bits"], 0, word] |= known[column["bits"], 1, word]
        elif column["bits"] >= 0 and new["open"]:
            for word in range(WORDS):
                known[column["bits"], 1, word] = 0


@scan
def inspect(
    clocks: Array,
    columns: Array,
    accounts: Array,
    known: Array,
    stretches: tuple[Array, Array],
    skipped: Bools,
    features: Array,
    outputs: Floats,
    tags: Array,
    start: int,
    broken: Bools,
) -> int:
    """Mark the broken rows from `start` on. Returns the row at which a fault opened or ended, or the number of rows."""
    clock, (recent, references) = clocks[0], stretches
    for i in range(start, len(skipped)):
        if skipped[i]:
            continue
        time, position, turned = clock["time"], clock["position"], False
        clock["time"], clock["position"] = tags[i]["time"], tags[i]["position"]
        place = clock["rows"] % STRETCH
        for j in range(len(columns)):
            column = columns[j]
            value = _value(column["first"], column["width"], features, outputs, i)
            recent[j, place] = value
            plain = (column["low"] <= value) & (value <= column["high"]) & (abs(value) >= column["small"])
            fresh = (value != column["last"]) & (value != column["mark"])
            if plain & fresh & (column["run"] == 1) & (not column["busy"]):
                column["last"] = value
                column["changes"] += 1
                continue

            before, found = _open_kinds(accounts, j) if column["busy"] else 0, NULL
            if np.isnan(value):
                column["null_run"] = min(column["null_run"] + 1, 2**30)
            else:
                if column["null_run"] > column["longest_null"] and not accounts[j, NULL]["open"]:
                    column["longest_null"] = column["null_run"]
                column["null_run"], piled = 0, accounts[j, PILED]
                found = -1 if plain else _odd_kind(column, accounts, j, known, value)
                _count_run(column, accounts[j, STUCK], value, clock, time, position)
                again = column["run"] == 2 or (column["run"] == 1 and value == column["mark"])
                if again and column["distinct"] and not (piled["open"] or piled["score"] > 0):
                    piled["value"], column["busy"] = value, True
                    suspect(piled, PILED, column["run"] == 2, 1.0, value, clock)
            if found >= 0 or column["busy"] or accounts[j, STUCK]["open"]:
                broken[i] |= _weigh(column, accounts, j, found, value, clock)
                turned |= _open_kinds(accounts, j) != before
        clock["rows"] += 1
        for j in range(len(columns) if clock["rows"] % _MARKED == 0 else 0):
            columns[j]["mark"] = columns[j]["last"] if columns[j]["distinct"] else np.nan
        if place == STRETCH // 2:
            clock["middle"], clock["middle_position"] = clock["time"], clock["position"]
        elif place == STRETCH - 1:
            turned |= shapes.judge(columns, accounts, recent, references, clock)
        if clock["rows"] % TICK == 0:
            _relax(columns, accounts, known)
        if turned:
            return i
    return len(skipped)
