import itertools

import numpy as np
import pytest

import cpmon
from cpmon_methods import transport
from regime_logs import CHANGE, WARMUP, make
from traffic import TASKS, arrivals, calibrated, events_of, reloaded, send

pytestmark = pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")


def threshold(n, alpha=0.1, **options):
    monitor = calibrated(range(1, n + 1), "lp_robust", alpha=alpha, options=options)
    return monitor.predict_one({"prediction": 0}).threshold


def test_golden_thresholds(golden):
    for case in golden("lp_robust")["thresholds"]["cases"]:
        assert threshold(**case["inputs"]) == case["expected"]["threshold"], case


def test_golden_distances(golden):
    for case in golden("lp_robust")["transport"]["cases"]:
        given = case["inputs"]
        samples = (np.sort(np.array(given[name], float)) for name in ("reference_scores", "recent_scores"))
        arguments = *samples, float(given["epsilon"])
        found = {"rho": transport.distance(*arguments, False), "rho_up": transport.distance(*arguments, True)}
        assert found == pytest.approx(case["expected"], abs=1e-9), case


def test_rho_is_subtracted_exactly():
    assert threshold(999, rho=0.05) == 950


def test_a_parameter_that_is_not_given_beside_the_other_is_zero():
    assert threshold(99, epsilon=0.5) == 90.5


@pytest.mark.parametrize("seed", range(10))
def test_the_estimated_ball_holds_the_recent_scores_and_its_threshold_covers_them(seed):
    rng = np.random.default_rng(seed)
    reference, recent = rng.exponential(size=300), rng.exponential(size=170) + 0.1 * seed
    recent[: 3 * seed] = 1e9 if seed > 4 else np.inf
    reference, recent = np.sort(reference.round(1 + seed % 2 * 9)), np.sort(recent)
    epsilon, rho = transport.tightest(reference, recent, 0.1)
    assert transport.distance(reference, recent, epsilon * (1 + 1e-12), True) <= rho + 1e-9 < 0.1
    quantile = reference[int(np.ceil(301 * (0.9 + rho) - 1e-9)) - 1]
    assert np.mean(recent <= (quantile + epsilon) * (1 + 1e-12)) >= 0.9


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
def test_the_estimate_mends_a_local_shift_with_outliers(unit):
    rng = np.random.default_rng(0)
    uniform = rng.random(20_000)
    scores = unit * np.r_[rng.random(WARMUP), np.where(uniform < 0.05, 10, uniform + 0.1)]
    log = {"prediction": 0 * scores, "label": scores}
    robust, split = (cpmon.replay(log, warmup=WARMUP, method=name) for name in ("lp_robust", "split"))
    assert split.summary["coverage"] < 0.78
    assert 0.895 < robust.summary["coverage"] < 0.93
    assert robust.rows["threshold"].max() < 1.2 * unit


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", ["8% are attacked, one way", "15% are attacked"])
def test_auto_covers_under_attack_with_finite_sets(kind, task):
    runs = [
        cpmon.replay(make(kind, task, seed), warmup=WARMUP).rows[CHANGE - WARMUP + 300 :] for seed in range(4)
    ]
    # Outputs that are far out of range count as broken, which leaves little for `lp_robust` to do.
    assert all(rows["method"].mode()[0] == "lp_robust" or "spread" in rows["method"] for rows in runs)
    assert all(rows["regime"].mode()[0] == "adversarial" or "spread" in rows["method"] for rows in runs)
    assert np.mean([rows["covered"].mean() for rows in runs]) >= 0.885
    assert np.mean([rows["threshold"].is_infinite().mean() for rows in runs]) <= 0.005


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 300])
def test_neither_cuts_nor_a_restart_matter(window):
    log = make("15% are attacked", rows=1200, change=500)
    events = events_of(log[400:], arrivals(800, "random"))
    whole, cut = (cpmon.Monitor(method="lp_robust", options={"window": window}) for _ in range(2))
    for monitor in (whole, cut):
        monitor.calibrate(log[:400])
    results = send(cut, events[:700])
    results += send(reloaded(cut), events[700:], itertools.cycle([1, 7, 30]))
    assert results == send(whole, events, itertools.repeat(1000))
    assert results[-1]["threshold"] > results[0]["threshold"]
