import itertools
import math

import numpy as np
import polars as pl
import pytest

import cpmon
import plain
from traffic import DELAYS, arrivals, calibrated, events_of, reloaded, send

ALPHA = 0.1


def definition(scores, start, order, eta=0.1, k_i=None, c_sat=1, patience=10, decay=None, window=1000):
    """Return the thresholds of the controller, one event at a time."""
    seen, spread = list(scores[:start]), np.ptp(scores[:start])
    offset, excess, t, issued, result = 0.0, 0.0, 0, {}, []
    for is_label, row in order:
        if not is_label:
            angle = excess * math.log(t) / (c_sat * t) if t and decay is None else 0
            integral = math.tan(angle) if abs(angle) < math.pi / 2 else math.copysign(math.inf, angle)
            forecast = plain.quantile(seen[-window:] if window else scores[:start], ALPHA)
            result.append(forecast + offset + (k_i or spread) * integral)
            issued[row] = result[-1], t
            continue
        threshold, then = issued[row]
        error, lag, t = (scores[start + row] > threshold) - ALPHA, t - then, t + 1
        step = (
            np.ptp(seen[-100:]) / (1 + lag / (patience or math.inf)) if decay is None else spread / t**decay
        )
        offset, excess = offset + eta * step * error, excess + error
        seen.append(scores[start + row])
    return result


def stream(scores, order):
    rows = pl.DataFrame({"id": range(len(scores)), "prediction": [0.0] * len(scores), "label": scores})
    return events_of(rows, order)


def replayed(scores, warmup=200, delay=0, **options):
    log = {"prediction": np.zeros(len(scores)), "label": scores}
    return cpmon.replay(log, warmup=warmup, label_delay=delay, method="pid", options=options).rows


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize(
    "options",
    [{}, {"eta": 0.3, "k_i": 2, "c_sat": 0.05, "patience": None, "window": 30}, {"decay": 0.6}, {"decay": 0}],
)
def test_it_equals_its_definition_across_cuts_and_a_restart(options, delay):
    scores = np.random.default_rng(0).exponential(size=450) * np.repeat([1, 5, 0.2], 150)
    order = arrivals(400, delay)
    events, monitor = stream(scores[50:], order), calibrated(scores[:50], "pid", options=options)
    answers = send(monitor, events[:300]) + send(reloaded(monitor), events[300:], itertools.cycle([9, 2]))
    expected = definition(scores, 50, order, **options, **{"window": None} if "decay" in options else {})
    assert [answer["threshold"] for answer in answers] == pytest.approx(expected)


@pytest.mark.parametrize("delay", [0, 40])
@pytest.mark.parametrize("growth", [1.02, 0.98])
def test_the_integrator_keeps_its_bound_when_scores_outrun_every_step(growth, delay):
    scores = growth ** np.arange(5000.0)
    rows = replayed(scores, delay=delay, c_sat=0.1, eta=0, window=None, k_i=1e-60)
    t = np.arange(1, len(rows) + 1)
    gap = np.abs((~rows["covered"].to_numpy()).cumsum() / t - ALPHA)
    assert (gap[3:] <= math.pi * 0.1 / (2 * np.log(t[3:])) + (delay + 2) / t[3:]).all()
    assert rows["threshold"].is_infinite().any()


@pytest.mark.parametrize("delay", [0, 40])
def test_tracking_keeps_its_bound_with_finite_sets(delay):
    scores = np.random.default_rng(1).random(8200) * np.repeat([0.1, 1, 0.3, 0.9], 2050)
    rows = replayed(scores, delay=delay, decay=0.3, score_range=1)
    t = np.arange(1, len(rows) + 1)
    gap = np.abs((~rows["covered"].to_numpy()).cumsum() / t - ALPHA)
    assert (gap <= (1 + 0.1 * (delay + 1)) / (0.1 * t**-0.3 * t)).all()
    assert rows["threshold"].is_finite().all()


def test_a_decaying_step_converges_to_the_true_quantile():
    scores = np.random.default_rng(2).random(30_000) * np.repeat([2, 1], [200, 29_800])
    decaying, constant = (replayed(scores, decay=decay)["threshold"][-5000:] for decay in (0.6, 0))
    assert decaying.mean() == pytest.approx(0.9, abs=0.01)
    assert decaying.std() < constant.std() / 10


def test_late_labels_take_smaller_steps_and_so_do_not_oscillate():
    scores = np.abs(np.random.default_rng(3).normal(size=10_000))
    calm, full = (replayed(scores, delay=200, **options)[2000:] for options in ({}, {"patience": None}))
    assert calm["covered"].mean() == pytest.approx(0.9, abs=0.01)
    assert calm["threshold"].std() < 0.3 < 2 < full["threshold"].std()


def test_a_scorecast_column_takes_the_place_of_the_quantile():
    monitor = cpmon.Monitor(method="pid", options={"scorecast": "expected"})
    monitor.calibrate({"prediction": [0] * 19, "expected": [0] * 19, "label": range(1, 20)})
    rows = {"prediction": [0, 0], "expected": [3, 7], "label": [4, None]}
    assert monitor.predict(rows)["threshold"].to_list() == pytest.approx([3, 7 + 0.1 * 18 * 0.9])


@pytest.mark.parametrize("options", [{}, {"decay": 0.6}])
def test_equal_calibration_scores_do_not_stall_it(options):
    rows = replayed(np.repeat([0.0, 0.5], [200, 3000]), **options)
    assert rows["covered"][1000:].mean() == pytest.approx(0.9, abs=0.03)


def test_a_label_that_is_no_class_takes_no_step():
    monitor = cpmon.Monitor(method="pid")
    row = {"p_a": 0.75, "p_b": 0.25}
    monitor.calibrate([row | {"label": label} for label in "ab" * 20 + "z"])
    monitor.predict([row | {"label": label} for label in "za"])
    assert monitor.status()["details"]["pid"]["offset"] == pytest.approx(0.1 * 0.5 * -0.1)


@pytest.mark.parametrize(
    "options", [{"decay": 1}, {"decay": 0.6, "k_i": 1}, {"decay": 0.6, "eta": 0}, {"c_sat": 0}, {"eta": -1}]
)
def test_options_that_cannot_serve_are_refused(options):
    with pytest.raises(cpmon.InputError, match="pid: "):
        cpmon.Monitor(method="pid", options=options)


def test_each_variant_states_its_own_bound():
    for options, term in (({}, "c_sat"), ({"decay": 0.6}, "last step")):
        monitor = calibrated(method="pid", options=options)
        monitor.predict_one({"prediction": 0})
        assert term in monitor.status()["guarantee"]["promise"]
