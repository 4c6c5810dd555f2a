"""Seeded rows and arrival orders, and ways to send them to a monitor."""

import io
from itertools import groupby

import numpy as np
import polars as pl

import cpmon
from cpmon.testing import example_rows

TASKS = ("regression", "classification")
DELAYS = ("none", "fixed", "random")
RESULTS = ("id", "lower", "upper", "set", "threshold", "method", "regime")

log = example_rows


def calibrated(scores=range(1, 20), method="split", **settings):
    """Return a regression monitor whose calibration scores are these."""
    monitor = cpmon.Monitor(method=method, **settings)
    monitor.calibrate({"prediction": [0.0] * len(scores), "label": list(scores)})
    return monitor


def reloaded(monitor, **given):
    file = io.BytesIO()
    monitor.save(file)
    file.seek(0)
    return cpmon.Monitor.load(file, **given)


def figures(monitor, *keys):
    status = monitor.status()
    return tuple(status[key] for key in keys)


def uncut(summary):
    """Return what the cuts between runs cannot change. More summaries may raise and close an incident sooner."""
    if isinstance(summary, list):
        return sorted((uncut(each) for each in summary), key=repr)
    if not isinstance(summary, dict):
        return summary
    timed = ("row", "cleared") if "cleared" in summary else ("raised", "closed", "what", "advice", "examples")
    found = {
        key: uncut(value)
        for key, value in summary.items()
        if key not in ("notes", "best_case", "verified_until", *timed)
    }
    return found | {"open": not (summary.get("cleared") or summary.get("closed"))}


def without_examples(summary):
    """Which rows show an incident depends on the call in which it opened."""
    parts = {"parts": [without_examples(part) for part in summary["parts"]]} if "parts" in summary else {}
    return summary | parts | {"incidents": [each | {"examples": []} for each in summary["incidents"]]}


def arrivals(rows, delay, seed=0):
    """Return pairs of whether an event is a label, and its row, in arrival order."""
    rng = np.random.default_rng(seed)
    waits = {
        "none": np.zeros(rows),
        "fixed": np.full(rows, 7),
        "random": np.where(rng.random(rows) < 0.1, np.inf, rng.geometric(0.04, rows) - 1),
        "bursts": 59 - np.arange(rows) % 60 + 60 * rng.integers(0, 2, rows),
        "stragglers": np.where(np.arange(rows) % 100 < 3, 6000, 49 - np.arange(rows) % 50),
    }[delay]
    times = [(row, 0, row) for row in range(rows)]
    times += [(row + wait, 1, row) for row, wait in enumerate(waits) if wait < np.inf]
    return [(bool(is_label), row) for _, is_label, row in sorted(times)]


def events_of(frame, order):
    """Return the events as pairs of whether it is a label, and the row to send."""
    rows, labels = frame.drop("label").to_dicts(), frame.select("id", "label").to_dicts()
    return [(is_label, (labels if is_label else rows)[row]) for is_label, row in order]


def send(monitor, events, sizes=None):
    """Send events singly, or in calls whose greatest sizes come from an iterator. Returns the results."""
    results = []
    for is_label, run in groupby(events, key=lambda event: event[0]):
        rows = [row for _, row in run]
        while rows:
            size = 1 if sizes is None else next(sizes)
            call, rows = rows[:size], rows[size:]
            if is_label and len(call) == 1:
                monitor.observe_one(call[0]["id"], call[0]["label"])
            elif is_label:
                monitor.observe(call)
            elif len(call) == 1:
                one = monitor.predict_one(call[0])
                results.append({name: getattr(one, name) for name in RESULTS})
            else:
                results += answers(monitor.predict(call))
    return results


def answers(frame):
    return [{name: row.get(name) for name in RESULTS} for row in frame.to_dicts()]


def holds(answer, label):
    if answer["set"] is not None:
        return label in answer["set"]
    return answer["lower"] <= label <= answer["upper"]


def hostile_scores(rows, seed=0):
    """Return scores with ties, jumps, a steady rise and a flat stretch, which drive a level out of 0 to 1."""
    rng = np.random.default_rng(seed)
    scores = np.round(rng.exponential(size=rows) * rng.choice([1, 1, 5], 12).repeat(rows // 12 + 1)[:rows], 1)
    scores[rows // 2 : rows // 2 + 40] = 50 + np.arange(40)
    scores[-rows // 5 : -rows // 5 + 60] = 0
    return scores.tolist()


def live_thresholds(scores, calibration, order, ratios=None, sizes=None, **settings):
    """Return what a monitor issues where `plain.thresholds` is given the same."""
    frame = pl.DataFrame({"id": range(len(scores)), "prediction": 0.0, "label": scores})
    frame = frame if ratios is None else frame.with_columns(w=pl.Series(ratios))
    monitor = cpmon.Monitor(**settings)
    monitor.calibrate(frame[:calibration])
    return [each["threshold"] for each in send(monitor, events_of(frame[calibration:], order), sizes)]


def from_p_values(p_values, method, size=9999, **settings):
    """Send labels with these p-values in a frozen window. Returns all levels and the misses."""
    settings["options"] = settings["options"] | {"window": None}
    monitor = calibrated(range(1, size + 1), method, **settings)
    levels, misses = [settings["alpha"]], []
    for p_value in p_values:
        label = size + 2 - round(p_value * (size + 1)) - 0.5
        misses.append(int(not monitor.predict_one({"prediction": 0, "label": label}).upper >= label))
        levels.append(monitor.status()["details"][method]["level"])
    return levels, misses
