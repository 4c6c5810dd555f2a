"""How often `Tallies.risen` names a healthy value, and how soon a broken one: `python tests/benchmarks/rises.py`."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from tallied import nights

PANELS = {
    "10,000 series, independent": (10, {"values": 10_000, "rows": 1}),
    "10,000 series, AR(0.6)": (30, {"values": 10_000, "rows": 1, "memory": 0.6}),
    "10,000 series, AR(0.9)": (200, {"values": 10_000, "rows": 1, "memory": 0.9}),
    "10,000 series, AR(0.9), skewed": (30, {"values": 10_000, "rows": 1, "memory": 0.9, "skew": 0.5}),
    "2,000 values of 5 rows, daily shocks": (20, {"values": 2000, "rows": 5, "shock": 0.5}),
    "30 stores of 100 rows, daily shocks": (100, {"values": 30, "rows": 100, "shock": 0.5}),
    "30 stores of 100 rows, AR(0.7) shocks": (60, {"values": 30, "rows": 100, "shock": 0.3, "lasting": 0.7}),
    "30 series, AR(0.9)": (200, {"values": 30, "rows": 1, "memory": 0.9}),
}
ONSET, WAIT = 100, 100


def broken(night, codes, errors):
    return errors + 10.0 * (codes == 0) * (night >= ONSET)


def delay(seed, panel):
    """Return after how many nights a value that misses every label is named."""
    found = nights(seed, count=ONSET + WAIT, fault=broken, **panel)
    return next((night + 1 - ONSET for night, risen in found if 0 in [x.code for x in risen]), np.inf)


if __name__ == "__main__":
    for name, (years, panel) in PANELS.items():
        false = sum(
            len({each.code for _, risen in nights(seed, count=365, **panel) for each in risen})
            for seed in range(1000, 1000 + years)
        )
        print(
            f"{name}: {false} false in {years} years; nights to catch: {[delay(s, panel) for s in range(5)]}"
        )
