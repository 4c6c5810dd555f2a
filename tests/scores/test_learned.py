import numba
import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon.plugin import Block, Options, Setup
from cpmon_scores.learned import Learned, rough, vectors

ROWS = 5000
IDEAL = 4.125
"""The mean interval score of the best 90% interval around standard normal noise."""


def noisy(rows=ROWS, features=3, seed=0):
    """Return a log whose model is right, up to standard normal noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(features + 1, rows))
    log = {f"x_{j}": x[j] for j in range(features)}
    return log | {"prediction": 3 * x[-1], "label": 3 * x[-1] + rng.normal(size=rows)}


def classified(logits, truth, seed=0, **features):
    chances = np.exp(logits - logits.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    label = (truth + np.random.default_rng(seed).gumbel(size=truth.shape)).argmax(axis=1)
    return {f"p_{k}": column for k, column in enumerate(chances.T)} | features | {"label": label.astype(str)}


def replay(log, score="learned", warmup=1000, delay=0):
    settings = {"method": "split", "score": score, "options": {"window": 1000}}
    return cpmon.replay(log, warmup=warmup, label_delay=delay, **settings).rows


def loss(log, last=2000, **settings):
    """Return the mean interval score, or set size, of the last rows, which must be covered well."""
    rows = replay(log, **settings)[-last:]
    assert rows["covered"].mean() > 0.87
    if "set" in rows.columns:
        return rows["set"].list.len().mean()
    lower, upper, label = rows["lower"].to_numpy(), rows["upper"].to_numpy(), log["label"][-last:]
    return (upper - lower + 20 * (np.maximum(lower - label, 0) + np.maximum(label - upper, 0))).mean()


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 100])
@pytest.mark.parametrize("features", [0, 16, 500])
def test_it_costs_little_where_there_is_nothing_to_learn(features, delay):
    logs = [noisy(features=features, seed=seed) for seed in range(2)]
    learned, plain = (
        sum(loss(log, score=score, delay=delay) for log in logs) for score in ("learned", "absolute")
    )
    assert learned < 1.03 * plain


@pytest.mark.parametrize(
    "error",
    [
        lambda log: 1e4,
        lambda log: 2 * log["x_0"] - log["x_1"],
        lambda log: 2 * np.abs(log["x_0"]),
        lambda log: 0.5 * log["prediction"],
    ],
    ids=["bias", "slopes", "bend", "output"],
)
@pytest.mark.parametrize("delay", [0, 100])
def test_it_recentres(error, delay):
    log = noisy()
    log["label"] += error(log)
    assert loss(log, delay=delay) < 1.1 * IDEAL


def test_it_rescales():
    log = noisy()
    size = np.exp(0.8 * log["x_0"])
    log["label"] = log["prediction"] + size * (log["label"] - log["prediction"])
    assert loss(log) < 1.1 * IDEAL * size[-2000:].mean() < loss(log, score="absolute")


def test_it_learns_from_categories_and_nulls():
    log, rng = noisy(), np.random.default_rng(1)
    shop, missing = rng.integers(0, 8, ROWS), rng.random(ROWS) < 0.3
    log["label"] += 2 * rng.normal(size=8)[shop] + 4 * missing
    log["x_shop"], log["x_0"] = [f"shop {k}" for k in shop], np.where(missing, np.nan, log["x_0"])
    log["x_empty"], log["x_same"], log["x_unique"] = (
        np.full(ROWS, np.nan),
        np.ones(ROWS),
        log["x_1"].astype(str),
    )
    assert loss(log) < 1.15 * IDEAL


def test_it_follows_the_latest_labels_only_while_they_are_fresh():
    log = noisy(features=0)
    error = log["label"] - log["prediction"]
    for row in range(1, ROWS):
        error[row] += 0.9 * error[row - 1]
    log["label"] = log["prediction"] + error
    assert loss(log) < 1.1 * IDEAL
    assert loss(log, delay=100) < 1.1 * loss(log, score="absolute", delay=100)


def test_it_changes_little_within_a_long_delay():
    rows = replay(noisy(60_000), delay=5000)[20_000:]
    reach = (rows["upper"] - rows["lower"]) / 2
    # Take off what the threshold added, which leaves the score's own reach.
    own = (reach / (1 + rows["threshold"])).to_numpy().reshape(-1, 1000).mean(axis=1)
    assert np.abs(own[5:] / own[:-5] - 1).mean() < 0.015


def test_a_straggler_does_not_slow_it():
    log = noisy(12_000)
    log["label"][10_000:] += 3 * log["x_0"][10_000:]
    arrival = np.arange(12_000.0)
    prompt = log | {"timestamp": 2 * arrival, "label_timestamp": 2 * arrival + 1}
    arrival[1500] = 9990
    assert loss(prompt | {"label_timestamp": 2 * arrival + 1}, delay=None) < 1.02 * loss(prompt, delay=None)


def test_bounds_keep_near_an_edge_where_labels_pile_up():
    rng = np.random.default_rng(0)
    rate = np.exp(rng.normal(size=ROWS) - 1)
    rows = replay({"prediction": rate, "label": rng.poisson(rate)})
    assert rows["lower"].median() == pytest.approx(0, abs=0.02)
    assert rows["covered"].mean() > 0.89


@pytest.mark.parametrize("unit", [1e-100, 1e-6, 1e9, 1e100])
def test_units_play_no_part(unit):
    log = noisy()
    scaled = {name: column * (unit if name[0] != "x" else 1e-6) for name, column in log.items()}
    assert loss(scaled) / unit == pytest.approx(loss(log), rel=0.01)


@pytest.mark.parametrize("delay", [0, 100])
@pytest.mark.parametrize(
    ("column", "where", "value"),
    [
        ("label", slice(1), 1e12),
        ("label", slice(0, 2500, 50), 1e12),
        ("label", slice(2480, 2500), -1e9),
        ("prediction", slice(2480, 2500), 1e300),
        ("x_0", slice(0, 2500, 15), 1e30),
    ],
)
def test_far_out_rows_do_not_corrupt_it(column, where, value, delay):
    log = noisy()
    log["label"] += 2 * log["x_0"]
    clean = loss(log, delay=delay)
    log[column][where] = value
    assert loss(log, delay=delay) < 1.05 * clean


@pytest.mark.parametrize("prediction", [5.0, 3.0])
def test_constant_labels_get_a_point(prediction):
    rows = replay({"prediction": np.full(2000, prediction), "label": np.full(2000, 5.0)})
    assert rows["lower"].to_list() == rows["upper"].to_list() == [5.0] * 1000


def test_it_starts_to_learn_when_an_exact_model_starts_to_err():
    log = noisy()
    log["label"][:1500] = log["prediction"][:1500]
    assert loss(log) < 1.1 * IDEAL


@pytest.mark.parametrize("warmup", [1, 9, 50])
def test_a_tiny_calibration_set_is_enough(warmup):
    log = noisy()
    log["label"] += 2 * log["x_0"]
    assert loss(log, warmup=warmup) < 1.1 * IDEAL


@pytest.mark.parametrize(("classes", "rows"), [(2, ROWS), (10, ROWS), (1000, 2000)])
def test_right_probabilities_stay_about_as_sharp(classes, rows):
    logits = np.random.default_rng(0).normal(size=(rows, classes)) * np.log(classes)
    log = classified(logits, logits, seed=1, x_0=noisy(rows)["x_0"])
    assert loss(log, last=1000) < 1.1 * loss(log, last=1000, score="lac")


@pytest.mark.parametrize("delay", [0, 100])
def test_it_learns_what_a_classifier_missed(delay):
    rng = np.random.default_rng(0)
    logits, x = rng.normal(size=(ROWS, 6)), rng.normal(size=ROWS)
    log = classified(logits, logits + np.outer(x, np.arange(6)), x_0=x)
    assert loss(log, delay=delay) < 0.65 * loss(log, score="lac", delay=delay)


def test_it_learns_that_labels_come_in_runs_and_of_a_class_the_model_rules_out():
    logits = np.tile([0.0, 0.0, 0.0, -np.inf], (ROWS, 1))
    assert loss(classified(logits, 50 * np.eye(4)[np.arange(ROWS) // 25 % 4])) < 1.1


def test_a_label_of_no_class_is_a_miss_that_teaches_nothing():
    logits = np.random.default_rng(0).normal(size=(3000, 3))
    log = pl.DataFrame(classified(logits, logits))
    odd = (pl.int_range(pl.len()) % 50 == 49) & (pl.int_range(pl.len()) > 1000)
    rows = replay(log.with_columns(label=pl.when(odd).then(pl.lit("other")).otherwise("label")))
    assert not rows["covered"][49::50].any()
    assert np.delete(rows["covered"].to_numpy(), slice(49, None, 50)).mean() == pytest.approx(0.9, abs=0.02)


def calibrated(label, outputs, features):
    rows, classes = np.arange(len(label)), tuple("ab") * (outputs.shape[1] > 1)
    names = tuple(f"x_{j}" for j in range(features.shape[1]))
    setup = Setup(0.1, 0, bool(classes), classes, names, np.zeros(len(names), bool))
    score = Learned(setup, Options())
    block = Block(
        rows >= 0, rows, rows - len(rows), label, outputs, features.astype("f4"), outputs[:, :0], rows
    )
    return score, score.calibrate(block)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("row", [0, 3, 1200])
def test_a_calibration_fit_depends_on_earlier_labels_alone(outputs, row):
    rng = np.random.default_rng(0)
    label, x = rng.integers(0, 2, 1500) * 1.0, rng.normal(size=(1500, 2))
    model = rng.dirichlet([1, 1], 1500)[:, :outputs].copy()
    before = calibrated(label, model, x)[1]
    label[row:] = 1 - label[row:]
    after = calibrated(label, model, x)[1]
    assert (before[: row + 1] == after[: row + 1]).all()
    assert (before[row + 1 :] != after[row + 1 :]).any()


def test_it_stays_small():
    log = noisy(100)
    score, _ = calibrated(log["label"], log["prediction"][:, None].copy(), np.ones((100, 16)))
    assert sum(array.nbytes for arrays in score.export().values() for array in arrays) < 150_000
    assert sum(column[0].nbytes for column in score.setup.pending.export().values()) <= 23


def test_rough_arithmetic_keeps_the_digits_that_it_claims():
    for power in np.linspace(-700, 700, 1001):
        value = np.exp(power)
        assert rough.exp(power) == pytest.approx(value, rel=1e-4, abs=0)
        assert rough.log(value) == pytest.approx(power, abs=1e-4)
        assert rough.from_magnitude(np.uint16(rough.to_magnitude(value))) == pytest.approx(
            value, rel=0.016, abs=0
        )
        for signed in (value, -value):
            held = np.copysign(np.clip(value, 2**-16, 2**16), signed)
            assert rough.from_short(np.int16(rough.to_short(signed))) == pytest.approx(
                held, rel=1e-3, abs=2**-16
            )
    assert rough.from_short(rough.to_short(0.0)) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vectors_compute_as_arrays_do(dtype):
    def mix(rows):
        first, second = vectors.load(rows[0], 8), vectors.load(rows[1], 8)
        vectors.store(rows[2], vectors.gated(first * second - first, second) * 3 + 0.5)
        return vectors.total(first + second)

    rows = np.random.default_rng(0).integers(-9, 9, (3, 9)).astype(dtype)
    first, second, last = rows[0, :8], rows[1, :8], rows[2, 8]
    assert numba.njit(mix)(rows) == (first + second).sum()
    assert rows[2].tolist() == [*(np.where(second > 0, first * second - first, 0) * 3 + 0.5), last]
