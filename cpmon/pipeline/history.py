"""A watched model's whole life in a fixed number of stretches, for charts. Stretches double as rows come."""

import numpy as np

from cpmon.engine.jit import Array, Ints

STRETCHES = 256

STRETCH = np.dtype(
    [
        # For each watched method.
        *((name, "f8", 3) for name in ("issued", "infinite", "size", "labels", "misses")),
        # Of the stretch's first prediction, and the first whose label came.
        ("time", "f8"),
        ("others", "i8"),  # how many predictions other versions had made before it
        ("example", "f8", 3),  # lower, upper and label
        ("examples", "i8"),
    ]
)


def halve(history: Array) -> None:
    """Merge each two stretches into one."""
    first, second = history[::2].copy(), history[1::2].copy()
    for name in ("issued", "infinite", "size", "labels", "misses"):
        first[name] += second[name]
    lacking = first["examples"] == 0
    first["example"][lacking], first["examples"][lacking] = (
        second["example"][lacking],
        second["examples"][lacking],
    )
    history[: STRETCHES // 2], history[STRETCHES // 2 :] = first, 0


def place(history: Array, sheet: Array, numbers: Ints | range) -> None:
    """Note where the latest predictions stand among their group's, which `numbers` counts from 1."""
    shift, rows = int(sheet["shift"][0]), int(sheet["rows"][0])
    before = rows - len(numbers)
    for row in range(-(-before >> shift) << shift, rows, 1 << shift):
        history["others"][row >> shift] = numbers[row - before] - 1 - row
