"""How soon and how well failing slices are found, and how often healthy traffic opens an incident for one.

python tests/benchmarks/slices.py [RUNS]
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import cpmon

sys.path.insert(0, str(Path(__file__).parents[1]))
from days import day_of, live_through
from sliced import YOUNG_IN_OSLO, broken, dependent, overlap, traffic

ONSET, FIRST_SEED = 25, 1000
SLICES = {
    "A city: 12%": pl.col("x_city") == "Oslo",
    "A city and a range of ages: 5%": YOUNG_IN_OSLO,
    "Two ranges: 2%": (pl.col("x_load") > 3) & (pl.col("x_noise") > 1),
}
HEALTHY = {
    "independent": "Independent rows",
    "runs": "Hourly, with errors in runs",
    "city days": "Nightly, with a shock for each city and day",
    "series": "100 series whose errors last for weeks",
    "bursts": "Bursts of requests that all miss",
}


def placed(log):
    """Return the incidents that name a slice, after a summary a day."""
    audit = log.drop("prediction").with_columns(lower=-1.645, upper=1.645)
    found = live_through(cpmon.Monitor(), audit)[-1]["incidents"]
    return [each for each in found if each["where"] and each["kind"] != "data"]


def main(runs):
    seeds = range(FIRST_SEED, FIRST_SEED + runs)
    print(
        "| Slice, and its share | Found | Days | Error of `since`, in days | Overlap |\n|---|---|---|---|---|"
    )
    for name, truth in SLICES.items():
        figures = []
        for seed in seeds:
            log = broken(traffic(45, seed), truth, ONSET, shift=2.2)
            for each in placed(log)[:1]:
                days = int(day_of(each["raised"])) - ONSET, abs(day_of(each["since"]) - ONSET)
                figures.append((*days, overlap(log, each["where"], truth)))
        days, error, shared = np.median(figures, axis=0)
        print(f"| {name} | {len(figures)} of {runs} | {days:g} | {error:.1f} | {shared:.2f} |", flush=True)

    print("\n| Healthy traffic | False incidents | Years |\n|---|---|---|")
    for kind, name in HEALTHY.items():
        logs = (traffic(120, seed) if kind == "independent" else dependent(kind, seed) for seed in seeds)
        false, days = np.sum([(len(placed(log)), log["day"].n_unique()) for log in logs], axis=0)
        print(f"| {name} | {false} | {days / 365:.1f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
