"""Times this cpmon beside another, such as the last release, and shows how parts scale in each.

    python tests/benchmarks/release.py OTHER_PYTHON [CASE ...]

OTHER_PYTHON is the interpreter of an environment that has the other cpmon. Both run as workers that take turns, and
each time is the least CPU time of several turns.
"""

import os

os.environ.update(POLARS_MAX_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
import polars as pl

import cpmon

DAY = 86_400


def log(rows, features=16, seed=0):
    rng = np.random.default_rng(seed)
    x, prediction = rng.normal(size=(features, rows)), rng.normal(size=rows)
    columns = {f"x_{j}": x[j] for j in range(features)}
    label = prediction + (1 + 0.3 * abs(x[0])) * rng.normal(size=rows)
    return pl.DataFrame({"id": np.arange(rows), "prediction": prediction, "label": label, **columns})


def timed(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def one_event(method, rows=10_000, columns=None, **settings):
    """Microseconds for a prediction and its label."""
    frame = log(1000 + rows, 16 if method == "auto" else 1).with_columns(**columns or {})
    monitor = cpmon.Monitor(method=method, **settings)
    monitor.calibrate(frame[:1000].drop("model_version", strict=False))
    events = list(zip(frame[1000:].drop("label").to_dicts(), frame["label"][1000:], strict=True))

    def send(events):
        for row, label in events:
            monitor.predict_one(row)
            monitor.observe_one(row["id"], label)
        monitor.status()

    send(events[:500])
    return 1e6 * timed(lambda: send(events[500:])) / (rows - 500)


def replay(method, rows=500_000):
    """Microseconds a row."""
    frame = log(rows, 16 if method == "auto" else 1)
    return 1e6 * timed(lambda: cpmon.replay(frame, method=method, warmup=1000)) / rows


def bulk(rows=500_000):
    """Microseconds a row of one call of `predict` under `split`."""
    monitor, frame = cpmon.Monitor(method="split"), log(rows, 1)
    monitor.calibrate(frame[:1000])
    return 1e6 * timed(lambda: monitor.predict(frame.drop("label"))) / rows


def groups(count, features=4):
    """Seconds to replay so many groups of 40 rows."""
    frame = log(40 * count, features).with_columns(shop=pl.col("id") % count)
    return timed(lambda: cpmon.replay(frame, by="shop"))


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def groups_memory(features):
    """Peak MB of a replay of 3,000 groups."""
    groups(3000, features)
    return peak()


def versions_memory(count):
    """Peak MB over 80 days of 20,000 rows, whose labels come two days late, with so many versions in turn."""
    monitor, days = cpmon.Monitor(), {}
    monitor.calibrate(log(2000, 4))
    for day in range(80):
        days[day] = log(20_000, 4, day).with_columns(
            id=pl.col("id") + 20_000 * day,
            timestamp=1.7e9 + DAY * day + 4.0 * pl.col("id"),
            model_version=day * count // 80,
        )
        monitor.record(days[day].drop("label"))
        if day >= 2:
            monitor.observe(days.pop(day - 2)["id", "label"])
    return peak()


ROW = pl.col("id")
CASES = {
    "one event, aci": lambda: one_event("aci", 30_000),
    "one event, auto": lambda: one_event("auto"),
    "one event, auto, timestamps": lambda: one_event("auto", columns={"timestamp": 1.7e9 + ROW}),
    "one event, auto, two versions": lambda: one_event("auto", 3000, {"model_version": ROW % 2}),
    "one event, auto, 20 groups": lambda: one_event("auto", 3000, {"shop": ROW % 20}, by="shop"),
    "one long call, split": bulk,
    "replay, aci": lambda: replay("aci"),
    "replay, auto": lambda: replay("auto", 200_000),
}
ONCE = {
    "300 groups": lambda: groups(300),
    "3,000 groups": lambda: groups(3000),
    "3,000 groups, 1 feature, MB": lambda: groups_memory(1),
    "3,000 groups, 4 features, MB": lambda: groups_memory(4),
    "one version, MB": lambda: versions_memory(1),
    "80 versions, MB": lambda: versions_memory(80),
}
"""These get a fresh worker each, and one turn."""


def work():
    warnings.simplefilter("ignore")
    groups(2)
    for name in sys.stdin:
        print(json.dumps((CASES | ONCE)[name.strip()]()), flush=True)


def compare(pythons, name, turns):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tempfile.gettempdir()}
    workers, best = [subprocess.Popen([python, __file__], **pipes) for python in pythons], [np.inf] * 2
    for _ in range(turns):
        for side, worker in enumerate(workers):
            print(name, file=worker.stdin, flush=True)
            best[side] = min(best[side], json.loads(worker.stdout.readline()))
    for worker in workers:
        worker.communicate()
    print(f"| {name} | {best[1]:.4g} | {best[0]:.4g} | {best[0] / best[1]:.2f} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        work()
    else:
        print("| Case | Other | This | Ratio |\n|---|--:|--:|--:|")
        for case in sys.argv[2:] or [*CASES, *ONCE]:
            compare([sys.executable, sys.argv[1]], case, 9 if case in CASES else 1)
