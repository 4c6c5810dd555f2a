"""The estimated density ratio."""

import itertools

import numpy as np
import polars as pl
import pytest

import cpmon
from regime_logs import CHANGE, WARMUP, covered, make, unlabelled_from
from traffic import TASKS, arrivals, events_of, reloaded, send


def replay(log, method="weighted", alpha=0.1, **options):
    return cpmon.replay(log, warmup=WARMUP, method=method, alpha=alpha, options=options)


def blind_coverage(kind, task, method, seeds=20, **options):
    """Return the coverage from 300 rows after a change at which the labels stop."""
    logs = [make(kind, task, seed) for seed in range(seeds)]
    results = [replay(unlabelled_from(log, CHANGE), method, **options) for log in logs]
    return np.mean([covered(r, log["label"][CHANGE + 300 :]) for r, log in zip(results, logs, strict=True)])


@pytest.mark.parametrize("window", [None, 1000])
@pytest.mark.parametrize("kind", ["two inputs move", "two inputs spread out", "a hard category grows"])
@pytest.mark.slow
def test_it_restores_coverage_without_labels(kind, window):
    assert blind_coverage(kind, "regression", "split", window=window) < 0.85
    assert 0.88 < blind_coverage(kind, "regression", "weighted", window=window) < 0.92


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_auto_moves_to_it_when_inputs_shift_and_labels_stop(task):
    rows = replay(unlabelled_from(make("two inputs move", task), CHANGE), "auto").rows[-1700:]
    assert set(rows["method"]) == {"weighted"}
    assert blind_coverage("two inputs move", task, "auto") >= 0.885


def test_without_a_shift_it_is_nearly_split():
    log = make("no change")
    result = replay(log)
    assert result.summary["details"]["weighted"]["effective_size"] > 950
    assert result.rows["threshold"].mean() == pytest.approx(
        replay(log, "split").rows["threshold"][0], rel=0.02
    )


@pytest.mark.parametrize("alpha", [0.01, 0.1])
def test_finite_keeps_sets_finite_under_a_shift_out_of_support(alpha):
    log = make("no change").with_columns(pl.col("x_0") + 3 * (pl.col("id") >= CHANGE))
    assert replay(log, alpha=alpha).summary["infinite"] > 0.05
    for each in (log, unlabelled_from(log, CHANGE)):
        thresholds = replay(each, alpha=alpha, finite=True, cautious=True, window=1000).rows["threshold"]
        assert thresholds.is_finite().all()


def test_caution_widens_sets_only_while_no_labels_come():
    def widening(log):
        bold, wary = (replay(log, window=1000, cautious=each).rows["threshold"] for each in (False, True))
        return (wary - bold)[-1500:].median()

    log = make("two inputs move")
    assert widening(log) == 0 < widening(unlabelled_from(log, CHANGE))


@pytest.mark.parametrize("form", [lambda rows: rows, pl.DataFrame.to_dicts, lambda rows: rows.to_dict()])
def test_a_target_given_up_front_applies_from_the_first_row(form):
    rng = np.random.default_rng(0)
    kinds = rng.choice(["easy", "hard"], 2000, p=[0.95, 0.05])
    rows = pl.DataFrame(
        {"x_kind": kinds, "prediction": 0.0, "label": rng.random(2000) + 10 * (kinds == "hard")}
    )
    target = pl.DataFrame({"X_Kind": ["easy", "hard"] * 200})
    monitor = cpmon.Monitor(method="weighted", options={"target": form(target)})
    monitor.calibrate(rows)
    assert monitor.predict_one({"x_kind": "easy", "prediction": 0}).threshold == pytest.approx(10.8, abs=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": {"x_b": [1, 2]}}, "lacks x_a"),
        ({"target": {"x_a": ["one", "two"]}}, "give numbers"),
        ({"target": {"x_a": []}}, "two rows"),
        ({"target": 3}, "a frame"),
        ({"target": {"x_a": [1, 2]}, "ratio": "w"}, "drop them"),
    ],
)
def test_a_bad_target_is_refused(options, words):
    rows = {"x_a": range(50), "prediction": [0] * 50, "label": range(50)}
    with pytest.raises(cpmon.InputError, match=words):
        cpmon.replay(rows, warmup=40, method="weighted", options=options)


@pytest.mark.parametrize("window", [None, 300, 600])
def test_neither_cuts_nor_a_restart_matter(window):
    log = make("two inputs move", rows=1200, change=500)
    events = events_of(log[400:], arrivals(800, "bursts"))
    options = {"window": window, "finite": True, "cautious": True}
    whole, cut = (cpmon.Monitor(method="weighted", options=options) for _ in range(2))
    for monitor in (whole, cut):
        monitor.calibrate(log[:400])
    results = send(cut, events[:700])
    results += send(reloaded(cut), events[700:], itertools.cycle([1, 7, 30]))
    assert results == send(whole, events, itertools.repeat(1000))
    assert len({each["threshold"] for each in results}) > 5


@pytest.mark.slow
def test_airfoil_with_the_estimated_ratio(shared):
    """The experiment of Tibshirani et al. (2019), whose estimated weights cover 0.910."""
    table = pl.read_csv(shared / "data" / "papers" / "airfoil.csv").to_numpy()
    x, y, rng = table[:, :5].copy(), table[:, 5], np.random.default_rng(0)
    x[:, [0, 4]] = np.log(x[:, [0, 4]])
    design, features = np.column_stack([np.ones(len(y)), x]), pl.DataFrame(x, [f"x_{j}" for j in range(5)])
    hits = []
    for _ in range(2000):
        train, calibration, test = np.split(rng.permutation(len(y)), [376, 752])
        rows = features.with_columns(prediction=design @ np.linalg.lstsq(design[train], y[train])[0])
        tilt = np.exp(x[test, 4] - x[test, 0])
        test = rng.choice(test, 188, p=tilt / tilt.sum())
        monitor = cpmon.Monitor(method="weighted", options={"target": features[test]})
        monitor.calibrate(rows[calibration].with_columns(label=y[calibration]))
        sets = monitor.predict(rows[test])
        hits.append(((sets["lower"].to_numpy() <= y[test]) & (y[test] <= sets["upper"].to_numpy())).mean())
    assert np.mean(hits) == pytest.approx(0.910, abs=0.005)


def test_a_rare_category_that_takes_over_leaves_the_weights_finite():
    rng = np.random.default_rng(0)
    rows = 9000
    holiday = np.where(np.arange(rows) < 5000, rng.random(rows) < 0.005, np.arange(rows) % 700 < 300)
    log = {"x_holiday": holiday * 1.0, "x_t": np.arange(rows) // 50 * 1.0, "label": rng.normal(size=rows)}
    result = cpmon.replay(log | {"prediction": np.zeros(rows)}, warmup=4000, method="weighted")
    assert result.rows["threshold"].null_count() == 0
    assert result.summary["coverage"] > 0.88
