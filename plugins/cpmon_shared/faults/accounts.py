"""Weighs odd values against sound ones, to say when a fault begins and when it is over."""

from typing import Any

import numpy as np

from cpmon.plugin import scan
from cpmon_shared.faults.records import FAR, NULL, PILED, SENTINEL, TINY

LASTING = 6 * 3600.0
"""Odd values over so many seconds are no burst, so that fewer of them make a fault."""
HORIZON = 8192
"""The usual share of odd values follows so many rows."""
_REPAIRED = 12.0
_HOLD_ROWS, _HOLD_SECONDS = 300, 2 * 86_400.0
"""A repaired fault ends after either of these. Each time that it comes back, they are four times as long."""
_FIRST_ROWS = 200


@scan
def tolerated(kind: int, usual: float) -> float:
    """Return the share of odd values that is no fault, however long it lasts."""
    least = (
        0.02 if kind in (NULL, SENTINEL) else 0.4 if kind == TINY else 0.08 if kind in (FAR, PILED) else 0.05
    )
    return min(least + 2 * usual, usual + max(least, 0.3) * (1 - usual) + 0.01)


@scan
def begin(account: Any, time: float, position: int, rows: int) -> None:
    account["time"], account["position"], account["began"] = time, position, rows
    account["odd"] = account["seen"] = 0.0
    account["least"], account["most"] = np.inf, -np.inf


@scan
def note(account: Any, odd: bool, value: float) -> None:
    """Count a value for the description of a fault. Old ones fade."""
    if account["seen"] >= HORIZON:
        account["seen"] /= 2
        account["odd"] /= 2
    account["seen"] += 1
    if odd:
        account["odd"] += 1
        account["value"] = value
        account["least"], account["most"] = min(account["least"], value), max(account["most"], value)


@scan
def declare(account: Any) -> None:
    account["open"], account["score"], account["quiet"] = True, 0.0, 0
    account["spells"] = min(account["spells"] + 1, 4)


@scan
def suspect(account: Any, kind: int, odd: bool, weight: float, value: float, clock: Any) -> None:
    """Advance the CUSUM of a fault that single values show, and open it once that is high enough."""
    if account["score"] == 0:
        if not odd:
            return
        begin(account, clock["time"], clock["position"], clock["rows"])
    note(account, odd, value)
    account["score"] = max(account["score"] + weight * (odd - tolerated(kind, account["usual"])), 0.0)
    if account["score"] == 0:
        account["usual"] = min(account["usual"] + account["odd"] / HORIZON, 1.0)
        return
    plain, lasting = kind in (NULL, SENTINEL), clock["time"] - account["time"] >= LASTING
    bar = (4.5 if lasting else 20.0) if plain else (12.0 if lasting else 32.0)
    if odd and account["score"] >= bar + 35 * np.sqrt(account["usual"]):
        # The reference may pool many groups or days, each of which is unlike the whole.
        pooled = kind == PILED or (clock["grouped"] and account["reference"] > 0)
        if pooled and account["began"] < _FIRST_ROWS:
            account["usual"] = account["reference"] = 1.0
            account["score"] = 0.0
        else:
            declare(account)


@scan
def follow(account: Any, odd: bool, value: float, clock: Any) -> None:
    """Weigh whether an open fault has been repaired, and end it once it has stayed so."""
    usual = account["usual"]
    level = usual + max(account["odd"] / account["seen"] - usual, 0.03) / 3
    enough = _REPAIRED + 35 * np.sqrt(usual)
    account["score"] = min(max(account["score"] + level - odd, 0.0), enough + 4)
    if account["score"] < enough:
        account["quiet"] = 0
        if account["score"] < 4:
            note(account, odd, value)
        return
    if account["quiet"] == 0:
        account["repaired"] = clock["time"]
    account["quiet"] += 1
    times = 4 ** (account["spells"] - 1)
    if account["quiet"] >= times * _HOLD_ROWS or clock["time"] - account["repaired"] >= times * _HOLD_SECONDS:
        account["open"], account["score"], account["ended"] = False, 0.0, clock["rows"]
