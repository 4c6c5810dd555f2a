"""Times randomised APS sets for 100,000 rows of 100 classes, against MAPIE. Both start from probabilities.

Run `python tests/benchmarks/aps_against_mapie.py`, with the extra `bench` installed.
"""

import time
import timeit

import numpy as np
import polars as pl
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

import cpmon

CALIBRATION, ROWS, CLASSES = 5000, 100_000, 100


class Logged(ClassifierMixin, BaseEstimator):
    """A model whose inputs are its outputs, so that it takes no time."""

    def fit(self, inputs, labels):
        self.classes_, self.n_features_in_ = np.arange(CLASSES), CLASSES
        return self

    def predict_proba(self, inputs):
        return inputs

    def predict(self, inputs):
        return inputs.argmax(axis=1)


def main():
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.full(CLASSES, 0.1), CALIBRATION + ROWS)
    labels = rng.multinomial(1, chances[:CALIBRATION]).argmax(axis=1)
    rows = pl.DataFrame({f"p_{k}": chances[:, k] for k in range(CLASSES)})

    def ours():
        monitor = cpmon.Monitor(method="split", score="aps")
        monitor.calibrate(rows[:CALIBRATION].with_columns(label=labels))
        return monitor.predict(rows[CALIBRATION:])["set"].list.len().mean()

    def mapie():
        peer = SplitConformalClassifier(Logged().fit(None, None), conformity_score="aps", random_state=0)
        peer.conformalize(chances[:CALIBRATION], labels)
        _, sets = peer.predict_set(chances[CALIBRATION:], {"include_last_label": "randomized"})
        return np.count_nonzero(sets) / ROWS

    seconds = {}
    for name, run in (("cpmon", ours), ("MAPIE", mapie)):
        size, seconds[name] = run(), min(timeit.repeat(run, timer=time.process_time, number=1, repeat=5))
        print(f"{name}: {seconds[name]:.3f} s of CPU, {size:.1f} classes a set")
    print(f"cpmon is {seconds['MAPIE'] / seconds['cpmon']:.1f} times as fast")


if __name__ == "__main__":
    main()
