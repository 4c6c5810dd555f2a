"""Prints the table of docs/alarms.md: how soon and how well failures are found, and how often none was there."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from days import Traffic, day_of, fails, live_through, monitor_of

KINDS = {  # the traffic, and its healthy and its failing days
    "300 rows a day": (Traffic(300), 60, 10),
    "A nightly batch of 1,000 with a shared shock, and weekly versions": (
        Traffic(1000, batch=True, shock=0.05, delay=(1, 1), version_days=7),
        80,
        20,
    ),
    "Hourly, with errors in runs": (Traffic(24, serial=0.8, delay=(1, 1)), 240, 100),
    "300 rows a day, with labels 20 to 40 days late": (Traffic(300, delay=(20, 40)), 100, 45),
}
RUNS = 20


def run(traffic, healthy, failing, coverage, seed):
    """Return the false incidents, the days from the first failing label to the incident, and the error of `since`."""
    log = traffic.log(healthy + failing, seed, fails(healthy, coverage=coverage))
    summaries = live_through(monitor_of(seed), log)
    false = len(summaries[healthy - 1]["incidents"])
    day = next((day for day, each in enumerate(summaries) if len(each["incidents"]) > false), None)
    if day is None:
        return false, np.inf, np.inf
    return (
        false,
        day - healthy - traffic.delay[0],
        abs(day_of(summaries[-1]["incidents"][false]["since"]) - healthy),
    )


for name, (traffic, healthy, failing) in KINDS.items():
    found = np.array(
        [
            [run(traffic, healthy, failing, coverage, seed + RUNS * k) for seed in range(RUNS)]
            for k, coverage in enumerate((0.7, 0.8))
        ]
    )
    (gross, mild), years = np.median(found, axis=1), 2 * RUNS * healthy / 365
    caught, false = np.isfinite(found[..., 1]).sum(), found[..., 0].sum()
    cells = f"{caught} of {2 * RUNS}", f"{gross[1]:g} / {mild[1]:g}", f"{gross[2]:.1f} / {mild[2]:.1f}"
    print("|", " | ".join([name, *cells, f"{false:.0f} in {years:.0f} years"]), "|", flush=True)
