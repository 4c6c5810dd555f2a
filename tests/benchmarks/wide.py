"""Times every method, score, shape of input and interface, to find the worst gap.

    python tests/benchmarks/wide.py [methods] [shapes] [files] [scaling] [start]

Figures are CPU time on one thread. Each is also given as a ratio to a plain `aci` replay in the same run.
"""

import os

os.environ.update(POLARS_MAX_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import cpmon

sys.path.insert(0, str(Path(__file__).parents[1]))
import logger_traffic

ROWS = 200_000


def regression(rows=ROWS, features=16, changes=0):
    """With `changes`, the inputs, the errors and a share of outliers take turns to shift."""
    rng = np.random.default_rng(rows)
    phase = np.arange(rows) * changes // rows % 4
    x = rng.normal(size=(max(features, 2), rows)).astype(np.float32) + (phase == 1)
    error = (
        np.exp(0.3 * x[1]) * rng.normal(size=rows)
        + 2 * (phase == 3)
        + 20 * (phase == 2) * (rng.random(rows) < 0.06)
    )
    columns = {"prediction": x[0], "label": x[0] + error, "scale": 1.0}
    return pl.DataFrame({f"x_{j}": x[j] for j in range(features)}).with_columns(**columns)


def classification(classes, rows=ROWS):
    rng = np.random.default_rng(classes)
    chances = rng.dirichlet(np.full(classes, 2 / classes), rows)
    label = (chances.cumsum(axis=1) < rng.random((rows, 1))).sum(axis=1)
    return pl.DataFrame(chances, [f"p_{k}" for k in range(classes)]).with_columns(
        label=label, x_0=rng.normal(size=rows)
    )


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def replayed(log, **settings):
    """Return microseconds a row."""
    settings = {"warmup": 1000} | settings
    cpmon.replay(log[: settings["warmup"] + 5000], **settings)
    return seconds(lambda: cpmon.replay(log, **settings)) / len(log) * 1e6


def one_by_one(log, **settings):
    """Return microseconds for a prediction and its label."""
    warmup = settings.pop("warmup", 1000)
    settings.pop("label_delay", None)
    monitor, live = (
        cpmon.Monitor(**settings),
        log[warmup : warmup + 2100].drop("id", strict=False).with_row_index("id"),
    )
    monitor.calibrate(log[:warmup])
    events = list(zip(live.drop("label").to_dicts(), live["label"], strict=True))

    def work(events):
        for row, label in events:
            monitor.predict_one(row)
            monitor.observe_one(row["id"], label)

    work(events[:100])
    return seconds(lambda: work(events[100:])) / 2000 * 1e6


def table(cases):
    plain = min(replayed(regression(), method="aci") for _ in range(3))
    print("\n| Case | Replay, µs a row | Against `aci` | One by one, µs |\n|---|--:|--:|--:|")
    for name, log, settings in cases:
        bulk = replayed(log, **settings)
        print(
            f"| {name} | {bulk:.3g} | {bulk / plain:.1f}× | {one_by_one(log, **settings):.0f} |", flush=True
        )


def methods():
    log, classes = regression(), classification(10)
    named = [
        "split",
        "aci",
        "dtaci",
        "nexcp",
        "pid",
        "gcaci",
        "lp_robust",
        "weighted",
        "weighted+aci",
        "auto",
    ]
    rng = np.random.default_rng(0)
    pool = log.with_columns(pool_index=rng.integers(0, 50, ROWS), policy=np.arange(ROWS) >= 1000).cast(
        {"policy": int}
    )
    policies = {"method": "known_acquisition", "options": {"policies": rng.uniform(1, 2, (2, 50))}}
    bounds = log.with_columns(lower=pl.col("prediction") - 1, upper=pl.col("prediction") + 1)
    table(
        [(f"`{name}`", log, {"method": name}) for name in named]
        + [
            (
                "`rscp`",
                log.with_columns(noised_prediction="prediction"),
                {"method": "rscp", "options": {"delta": 0.1}},
            ),
            ("`known_acquisition`", pool[:20_000], policies),
        ]
        + [
            (f"`aci`, `{score}`", bounds, {"method": "aci", "score": score})
            for score in ("cqr", "normalized", "relative")
        ]
        + [
            (f"`aci`, `{s}`, 10 classes", classes, {"method": "aci", "score": s})
            for s in ("lac", "aps", "raps", "saps")
        ]
    )


def shapes():
    log, index = regression(), pl.int_range(ROWS)
    timed = log.with_columns(
        timestamp=1.7e9 + index, label_timestamp=1.7e9 + index + 600 * pl.col("label").abs()
    )
    table(
        [
            ("`auto`, 1 feature", regression(features=1), {}),
            ("`auto`, 500 features", regression(20_000, 500), {}),
            ("`auto`, 4 text features", log.with_columns(pl.col("^x_[2-5]$").round(0).cast(str) + "c"), {}),
            ("`auto`, 2 classes", classification(2), {}),
            ("`auto`, 1,000 classes", classification(1000, 10_000), {}),
            ("`split`, 1,000 classes", classification(1000, 10_000), {"method": "split"}),
            ("`auto`, 100 changes of regime", regression(changes=100), {}),
            ("`auto`, labels 50,000 rows late", log, {"label_delay": 50_000}),
            ("`auto`, slow outcomes later", timed, {}),
            ("`auto`, one version", log.with_columns(model_version=pl.lit("v1")), {}),
            ("`auto`, two versions", log.with_columns(model_version=index % 2), {}),
            ("`auto`, two alphas", log, {"alpha": [0.1, 0.05]}),
            ("`auto`, 20 groups", log.with_columns(shop=index % 20), {"by": "shop", "warmup": 200}),
            ("`aci`, text ids", log.with_columns(id="order-" + index.hash().cast(str)), {"method": "aci"}),
            ("`aci`, window 100", log, {"method": "aci", "options": {"window": 100}}),
            (
                "`aci`, window 100,000",
                log,
                {"method": "aci", "options": {"window": 100_000}, "warmup": 100_000},
            ),
            (
                "`aci`, per 20 segments",
                log.with_columns(shop=index % 20),
                {"method": "aci", "segment": "shop", "calibrate_per": "segment"},
            ),
        ]
    )


def files():
    print("\n| Format | Read and replayed, µs a row |\n|---|--:|")
    log, made = regression().with_row_index("id"), logger_traffic.requests(20_000)
    with tempfile.TemporaryDirectory() as folder:
        for name, write in (
            ("parquet", log.write_parquet),
            ("csv", log.write_csv),
            ("jsonl", log.write_ndjson),
        ):
            write(path := Path(folder, f"log.{name}"))
            spent = seconds(lambda path=path: cpmon.replay(path, method="aci"))
            print(f"| {name}, 20 columns | {spent / ROWS * 1e6:.3g} |", flush=True)
        labels = pl.DataFrame(logger_traffic.table(made)).select("id", "label")
        mapping = {"labels": labels, "prediction": "point", "reading": {"inputs": "a,b"}, "method": "aci"}
        for writer in logger_traffic.WRITERS:
            logger_traffic.write(
                path := Path(folder, f"{writer.__name__}.jsonl"), logger_traffic.records(writer, made)
            )
            start, name = time.process_time(), logger_traffic.format_of(writer)
            rows = cpmon.replay(path, format=name, **mapping).summary["predictions"]
            print(f"| {writer.__name__} | {(time.process_time() - start) / rows * 1e6:.3g} |", flush=True)


def command(*words, **environment):
    """Return the CPU seconds and the peak megabytes of one run."""
    line = [sys.executable, "-m", "cpmon", *map(str, words)]
    process = subprocess.Popen(
        line, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def scaling():
    print("\n| `cpmon replay --out`, `auto` | Seconds | Peak MB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for millions in (1, 10):
            path = Path(folder, f"{millions}.parquet")
            pl.concat([regression(1_000_000).lazy()] * millions).sink_parquet(path)
            spent, peak = command("replay", path, "--out", Path(folder, "out.parquet"))
            print(f"| {millions} million rows | {spent:.1f} | {peak:.0f} |", flush=True)


def start():
    print("\n| Start | Seconds |\n|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        regression(3000).write_csv(path := Path(folder, "small.csv"))
        for name, words in [("`cpmon --help`", ["--help"])] + [
            (f"A small replay, {run}", ["replay", path]) for run in ("first run", "then")
        ]:
            print(f"| {name} | {command(*words, NUMBA_CACHE_DIR=folder)[0]:.2f} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("start", "scaling", "methods", "shapes", "files"):
        globals()[part]()
