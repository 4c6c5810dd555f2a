"""Deployments that go on day by day, with errors that depend on each other as real ones do."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl
from scipy.signal import lfilter
from scipy.stats import norm

import cpmon

DAY = 86_400
START = 20_458 * DAY
"""A Monday."""


@dataclass(frozen=True)
class Traffic:
    rows: int
    """Predictions a day."""
    batch: bool = False
    shock: float = 0.0
    """The share of the errors' variance that a day's rows have in common."""
    serial: float = 0.0
    delay: tuple[float, float] = (0, 0)
    """The least and the most days until a label."""
    labelled: float = 1.0
    version_days: int = 0

    def log(self, days, seed=0, coverage=lambda day: 0.9, first=0):
        """Return rows of which the bounds ±1.645 cover this share, with a `label_timestamp` and their `day`."""
        rng, row = np.random.default_rng([seed, days]), np.arange(days * self.rows)
        day = first + row // self.rows
        own = lfilter([np.sqrt(1 - self.serial**2)], [1, -self.serial], rng.normal(size=len(row) + 99))[99:]
        error = np.sqrt(self.shock) * rng.normal(size=days)[day - first] + np.sqrt(1 - self.shock) * own
        time = START + DAY * (day + (0.25 if self.batch else row % self.rows / self.rows))
        label = (
            error
            * norm.ppf(0.95)
            / norm.ppf((1 + np.vectorize(coverage)(np.arange(first, first + days))) / 2)[day - first]
        )
        columns = {"id": first * self.rows + row, "day": day, "timestamp": time, "prediction": 0.0}
        columns |= {"label": np.where(rng.random(len(row)) < self.labelled, label, np.nan)}
        columns |= {"label_timestamp": time + DAY * rng.uniform(*self.delay, len(row))}
        if self.version_days:
            columns["model_version"] = np.char.add("v", (day // self.version_days).astype(str))
        return pl.DataFrame(columns).fill_nan(None)


def fails(start, end=np.inf, coverage=0.7):
    return lambda day: coverage if start <= day < end else 0.9


def hold_out(seed=0, by=None):
    rows = {"prediction": np.zeros(2000), "label": np.random.default_rng([seed, 1]).normal(size=2000)}
    return rows | ({by: [None] * 2000} if by else {})


def monitor_of(seed=0, **settings):
    monitor = cpmon.Monitor(**{"method": "split"} | settings)
    monitor.calibrate(hold_out(seed, settings.get("by")))
    return monitor


def live_through(monitor, log, each_day=lambda monitor, day: monitor):
    """Send each day's predictions and the labels that are due, and return each day's summary."""
    predictions = log.drop("label", "label_timestamp").partition_by("day", as_dict=True)
    known = log.drop_nulls("label").sort("label_timestamp")
    due = known.with_columns(day=((pl.col("label_timestamp") - START) // DAY).cast(int))
    labels, summaries = (
        due.select("day", "id", "label", "label_timestamp").partition_by("day", as_dict=True),
        [],
    )
    for day in range(log["day"].min(), log["day"].max() + 1):
        monitor = each_day(monitor, day) or monitor
        if (day,) in predictions:
            monitor.record(predictions[day,])
        if (day,) in labels:
            monitor.observe(labels[day,])
        summaries.append(monitor.status())
    assert not [note for note in summaries[-1]["notes"] if "observer" in note], summaries[-1]["notes"]
    return summaries


def replayed(log, **settings):
    summary = cpmon.replay(
        log, **{"method": "split", "calibration": hold_out(0, settings.get("by"))} | settings
    ).summary
    assert not [note for note in summary["notes"] if "observer" in note], summary["notes"]
    return summary


def day_of(time):
    return (datetime.fromisoformat(time).timestamp() - START) / DAY


def verdicts(summaries):
    """Return a letter for each day: ok, unknown, at risk or failing."""
    return "".join(summary["verdict"][0] for summary in summaries)
