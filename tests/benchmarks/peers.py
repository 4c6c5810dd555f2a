"""Times cpmon beside its peers on the same work, in one run and on one thread.

    python tests/benchmarks/peers.py [WORD ...]

It needs the extra `bench`. Words pick rows by name. The two sides take turns, and each figure is the best of five.
"""

import os

os.environ.update(POLARS_MAX_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import contextlib
import io
import sys
import time
import warnings
from functools import cache, partial

import crepes
import crepes_weighted
import numpy as np
import polars as pl
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor, TimeSeriesRegressor
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

import cpmon

WINDOW, MILLION = 1000, 1_000_000


class Identity(RegressorMixin, BaseEstimator):
    """A model whose input is its output, so that it takes no time."""

    def fit(self, inputs=None, labels=None):
        self.fitted_ = True
        return self

    def predict(self, inputs):
        return inputs[:, 0]


class Probabilities(ClassifierMixin, BaseEstimator):
    def fit(self, inputs, labels=None):
        self.classes_, self.n_features_in_ = np.arange(inputs.shape[1]), inputs.shape[1]
        return self

    def predict_proba(self, inputs):
        return inputs

    def predict(self, inputs):
        return inputs.argmax(axis=1)


@cache
def log(rows, features=0):
    rng = np.random.default_rng(rows + features)
    x = rng.normal(size=(max(features, 2), WINDOW + rows))
    label = x[0] + np.exp(0.3 * x[1]) * rng.normal(size=WINDOW + rows)
    return pl.DataFrame({**{f"x_{j}": x[j] for j in range(features)}, "prediction": x[0], "label": label})


def arrays(rows):
    return log(rows).select("prediction").to_numpy(), log(rows)["label"].to_numpy()


@cache
def classes(rows=100_000, count=100, known=5000):
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.full(count, 0.1), known + rows)
    return chances[:known], rng.multinomial(1, chances[:known]).argmax(axis=1), chances[known:]


@contextlib.contextmanager
def timed(times, rows):
    start = time.perf_counter()
    yield
    times.append((time.perf_counter() - start) / rows)


# Each of these prepares some work, does it, and adds the seconds that a row took to `times`.


def mapie_aci(times, rows=500):
    x, y = arrays(rows)
    peer = TimeSeriesRegressor(Identity().fit(), method="aci", cv="prefit").fit(x[:WINDOW], y[:WINDOW])
    with timed(times, rows):
        for i in range(WINDOW, WINDOW + rows):
            peer.predict(x[i : i + 1], confidence_level=0.9, allow_infinite_bounds=True)
            peer.adapt_conformal_inference(x[i : i + 1], y[i : i + 1], gamma=0.005, confidence_level=0.9)
            peer.update(x[i : i + 1], y[i : i + 1])


def one_by_one(method, features, times, rows=10_000):
    monitor, live = cpmon.Monitor(method=method), log(rows, features)[WINDOW:]
    monitor.calibrate(log(rows, features)[:WINDOW])
    named = live.drop("label").with_columns(id="r" + pl.int_range(rows).cast(pl.String))
    events = list(zip(named.to_dicts(), live["label"], strict=True))
    with timed(times, rows):
        for row, label in events:
            monitor.predict_one(row)
            monitor.observe_one(row["id"], label)


def replay(method, features, times):
    rows = log(MILLION, features)
    with timed(times, MILLION):
        cpmon.replay(rows, warmup=WINDOW, method=method)


def crepes_online(times, rows=10_000):
    x, y = arrays(rows)
    peer = crepes.ConformalRegressor().fit(y[:WINDOW] - x[:WINDOW, 0])
    with timed(times, rows):
        peer.predict_int_online(x[WINDOW:, 0], y[WINDOW:], confidence=0.9)


def durable_service(times):
    import service

    with contextlib.redirect_stdout(io.StringIO()):
        times.append(service.throughput(batches=200))


def aps(times):
    known, labels, live = classes()
    known, live = (pl.DataFrame(each, [f"p_{k}" for k in range(each.shape[1])]) for each in (known, live))
    with timed(times, len(live)):
        monitor = cpmon.Monitor(method="split", score="aps")
        monitor.calibrate(known.with_columns(label=labels))
        monitor.predict(live)


def mapie_aps(times):
    known, labels, live = classes()
    with timed(times, len(live)):
        peer = SplitConformalClassifier(Probabilities().fit(known), conformity_score="aps", random_state=0)
        peer.conformalize(known, labels).predict_set(live, {"include_last_label": "randomized"})


def shifted(rows):
    return log(2 * rows, 2).select("prediction", "label", ratio=(0.5 * pl.col("x_1")).exp())


def weighted(times, rows=10_000):
    known, live = shifted(rows)[:rows], shifted(rows)[-rows:].drop("label")
    with timed(times, rows):
        monitor = cpmon.Monitor(method="weighted", options={"ratio": "ratio"})
        monitor.calibrate(known)
        monitor.predict(live)


def crepes_weighted_intervals(times, rows=10_000):
    x, y, ratio = shifted(rows).to_numpy().T
    with timed(times, rows):
        peer = crepes_weighted.ConformalRegressor().fit(y[:rows] - x[:rows], likelihood_ratios=ratio[:rows])
        peer.predict(x[-rows:], likelihood_ratios=ratio[-rows:], confidence=0.9)


def split(times):
    monitor, live = cpmon.Monitor(method="split"), log(MILLION)[WINDOW:].drop("label")
    monitor.calibrate(log(MILLION)[:WINDOW])
    with timed(times, MILLION):
        monitor.predict(live)


def mapie_split(times):
    x, y = arrays(MILLION)
    peer = SplitConformalRegressor(Identity().fit(), confidence_level=0.9).conformalize(
        x[:WINDOW], y[:WINDOW]
    )
    with timed(times, MILLION):
        peer.predict_interval(x[WINDOW:])


TABLE = [
    ("`predict_one` + `observe_one`, `aci`", partial(one_by_one, "aci", 0), "MAPIE", mapie_aci, 20),
    ("`predict_one` + `observe_one`, `auto`", partial(one_by_one, "auto", 16), "MAPIE", mapie_aci, 5),
    ("`replay`, `aci`", partial(replay, "aci", 0), "MAPIE", mapie_aci, 400),
    ("`replay`, `aci`", partial(replay, "aci", 0), "crepes", crepes_online, 2),
    ("`replay`, `auto`", partial(replay, "auto", 16), "MAPIE", mapie_aci, 100),
    ("Durable service, `auto`", durable_service, "MAPIE", mapie_aci, 30),
    ("`aps`, 100 classes", aps, "MAPIE", mapie_aps, 2),
    ("`weighted`, 10,000 by 10,000", weighted, "crepes-weighted", crepes_weighted_intervals, 100),
    ("`split`, no ids", split, "MAPIE", mapie_split, 0.5),
]


def main(words):
    warnings.simplefilter("ignore")
    print("| Work | µs a row | Peer | µs a row | Ratio | Target |\n|---|--:|---|--:|--:|--:|")
    for name, ours, peer, theirs, target in TABLE:
        if words and not any(word in name for word in words):
            continue
        own, other = [], []
        for _ in range(5):
            ours(own)
            theirs(other)
        mine, peers = min(own) * 1e6, min(other) * 1e6
        print(f"| {name} | {mine:.3g} | {peer} | {peers:.3g} | {peers / mine:.3g}× | {target}× |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
