import itertools
import json
import math

import numpy as np
import polars as pl
import pytest

import cpmon
import plain
from cpmon_methods import permanents
from cpmon_methods.policies import query_cap
from traffic import DELAYS, arrivals, events_of, reloaded, send

pytestmark = pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")


def started(policies, versions, scores, items=None, alpha=0.2, method="known_acquisition", **options):
    """Return a monitor calibrated on points that these versions drew, by default the pool's first in
    order."""
    monitor = cpmon.Monitor(method=method, alpha=alpha, options={"policies": policies} | options)
    items = range(len(scores)) if items is None else items
    monitor.calibrate(
        {"policy": versions, "pool_index": items, "prediction": [0] * len(scores), "label": scores}
    )
    return monitor


def threshold(monitor, version, item):
    return monitor.predict_one({"policy": version, "pool_index": item, "prediction": 0}).threshold


def details(monitor):
    return monitor.status()["details"]["known_acquisition"]


def assert_weights(table, versions, weights, **options):
    """The threshold must step from one score to the next just where the weights say. The last point is
    tested."""
    count = len(weights) - 1
    for last, reached in enumerate(np.cumsum(weights[:-1])):
        for nudge in (-1e-9, 1e-9) if weights[last] else ():
            alpha = float(1 - reached + nudge)
            monitor = started(table, versions[:-1], range(count), alpha=alpha, **options)
            expected = plain.weighted_quantile(range(count), weights[:-1], weights[-1], alpha)
            assert threshold(monitor, versions[-1], count) == expected


def enumerated(table, versions):
    """Return each point's weight as the sum of the joint density over the orderings that put it last."""
    weights = np.zeros(len(versions))
    for ordering in itertools.permutations(range(len(versions))):
        weights[ordering[-1]] += table[versions, ordering].prod()
    return weights / weights.sum()


def test_golden_weights_and_thresholds_at_every_depth(golden):
    for case in golden("known_acquisition")["weights"]["cases"]:
        ratios, scores, alpha = (case["inputs"][key] for key in ("ratios", "scores", "alpha"))
        table = [[1] * (len(scores) + 1), *ratios]
        versions = [0] * (len(scores) + 1 - len(ratios)) + list(range(1, len(ratios) + 1))
        *_, exact = by_depth = case["expected"]["by_depth"]
        for expected in [*by_depth, exact | {"depth": None}]:
            monitor = started(table, versions[:-1], scores, alpha=alpha, depth=expected["depth"])
            assert threshold(monitor, versions[-1], len(scores)) == expected["threshold"]
            assert_weights(table, versions, expected["weights"], depth=expected["depth"])


def test_golden_grouped_weights(golden):
    (case,) = golden("known_acquisition")["grouped"]["cases"]
    assert case["inputs"]["calibration_counts"] == [2, 2]
    assert_weights([[1] * 7, *case["inputs"]["ratios"]], [0, 0, 1, 1, 2, 2, 2], case["expected"]["weights"])


def test_golden_caps(golden):
    for case in golden("known_acquisition")["cap"]["cases"]:
        assert query_cap(*case["inputs"].values()) == case["expected"]["cap"]


@pytest.mark.parametrize(
    ("calibration", "pool"), [([1] * 9, [0.1, 0.3, 1]), ([1] * 99, [0, 50]), ([-1], [1])]
)
def test_a_cap_that_does_not_exist_is_reported(calibration, pool):
    with pytest.raises(cpmon.InputError):
        query_cap(calibration, pool, 0.1)


@pytest.mark.parametrize("versions", [[0, 1, 1, 1, 2, 1], [0, 0, 3, 2, 1, 0], [2, 2, 2, 2, 2, 3]])
def test_weights_equal_the_sum_over_orderings_even_with_zeros_and_wild_scales(versions):
    table = np.random.default_rng(0).lognormal(size=(4, 6))
    table[0, 2] = table[1, 0] = table[3, 1] = 0
    scales = np.array([[1e-200], [1e250], [1], [1e-90]])
    assert_weights(table * scales, versions, enumerated(table, versions))


def test_large_counts_do_not_overflow():
    """The chances that each policy drew a point add up to 1 for each point, and to its count for each
    policy."""
    log_density, counts = np.random.default_rng(1).normal(0, 20, (1200, 2)), np.array([500, 700])
    chances = np.exp(permanents.log_shares(log_density, counts) + log_density)
    assert chances.sum(axis=1) == pytest.approx(1)
    assert chances.sum(axis=0) == pytest.approx(counts)


def test_a_log_that_its_policies_cannot_have_drawn_gets_infinite_sets():
    monitor = started([[1, 0], [1, 1]], [0] * 20, range(20), items=[1] * 20)
    assert threshold(monitor, 1, 0) == math.inf


def closed_loop(rounds, seed=0):
    """Return a table of policies, initial rows, and the row that each later policy drew."""
    rng = np.random.default_rng(seed)
    pool, versions = np.linspace(0, 1, 15), np.repeat(np.arange(rounds + 1), [30] + [1] * rounds)
    table = np.exp(np.linspace(0, 2, rounds + 1)[:, None] * pool)
    items = np.array([rng.choice(15, p=table[version] / table[version].sum()) for version in versions])
    columns = {"id": range(len(items)), "policy": versions, "pool_index": items, "x_1": pool[items]}
    rows = pl.DataFrame(columns | {"prediction": 0.0, "label": pool[items] + rng.random(len(items))})
    return table, rows[:30], rows[30:].with_columns(to_calibration=rng.random(rounds) < 0.6)


@pytest.mark.parametrize(("budget", "most"), [(2**22, 20), (33 * 2**3, 3), (1, 0)])
def test_a_closed_loop_uses_the_latest_calibration_rounds_that_stay_exact(budget, most):
    table, initial, rounds = closed_loop(16)
    functions = [lambda rows: np.ones(len(rows))]
    monitor = cpmon.Monitor(
        method="known_acquisition", alpha=0.3, options={"policies": functions, "budget": budget}
    )
    monitor.calibrate(initial)
    for t, row in enumerate(rounds.to_dicts()):
        functions.append(lambda rows, slope=(t + 1) / 8: np.exp(slope * rows["x_1"].to_numpy()))
        joined = rounds[:t].filter("to_calibration").drop("to_calibration")
        kept = pl.concat([initial, joined.tail(most)])
        fresh = started(table, kept["policy"], kept["label"], kept["pool_index"], alpha=0.3)
        assert monitor.predict_one(row).threshold == threshold(fresh, row["policy"], row["pool_index"])
        assert details(monitor)["dropped"] == max(len(joined) - most, 0)
    assert monitor.status()["guarantee"]["promise"] == "Coverage is at least 1 - alpha."


@pytest.mark.slow
@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize("method", ["known_acquisition", "known_acquisition+aci"])
def test_cuts_and_restarts_change_nothing(method, delay):
    rng = np.random.default_rng(2)
    table, items = rng.lognormal(size=(4, 9)), rng.integers(0, 9, 700)
    rows = pl.DataFrame({"id": range(200), "policy": np.repeat([1, 2, 1, 3], 50), "pool_index": items[:200]})
    rows = rows.with_columns(prediction=0, label=rng.random(200), to_calibration=rng.random(200) < 0.5)
    events, scores = events_of(rows, arrivals(200, delay)), rng.random(500)
    options = {"method": method, "budget": 150_000}
    one, other = (started(table, [0] * 500, scores, items[200:], **options) for _ in range(2))
    first = send(other, events[:170], itertools.cycle([40, 3]))
    other = reloaded(other)
    assert send(one, events) == first + send(other, events[170:], itertools.repeat(99))
    assert details(one) == details(other)
    assert details(one)["dropped"] > 0


def test_a_costly_programme_waits_for_several_labels_or_a_new_policy():
    monitor = started(np.ones((3, 1)), [0] * 900 + [1] * 100, range(1000), items=[0] * 1000)
    monitor.predict(
        [{"policy": 1, "pool_index": 0, "prediction": 0, "label": 1, "to_calibration": True}] * 10
    )
    assert (details(monitor)["acquired"], details(monitor)["waiting"]) == (107, 3)
    threshold(monitor, 2, 0)
    assert (details(monitor)["acquired"], details(monitor)["waiting"]) == (110, 0)


def test_calibration_rows_that_went_to_training_are_left_out():
    monitor = cpmon.Monitor(method="known_acquisition", options={"policies": [[1]]})
    row = {"policy": 0, "pool_index": 0, "prediction": 0}
    monitor.calibrate([row | {"label": 99, "to_calibration": False}] * 9)
    assert threshold(monitor, 0, 0) == math.inf
    monitor.predict([row | {"label": k, "to_calibration": k < 20} for k in range(1, 30)])
    assert threshold(monitor, 0, 0) == 18


def test_a_truncated_depth_has_no_guarantee():
    monitor = started([[1] * 9], [0] * 9, range(9), depth=2)
    threshold(monitor, 0, 0)
    assert monitor.status()["guarantee"]["promise"].startswith("None")


def test_an_unknown_policy_changes_nothing_and_a_table_may_grow(tmp_path):
    path = tmp_path / "policies.csv"
    path.write_text("policy_0\n1\n1\n")
    monitor = started(path, [0] * 20, range(20), items=[0, 1] * 10)
    with pytest.raises(cpmon.InputError, match=r"no policy 1\. Add it"):
        threshold(monitor, 1, 0)
    path.write_text("policy_0,Policy_1\n1,1\n1,0\n")
    assert threshold(monitor, 1, 0) == 16
    assert threshold(monitor, 1, 2) is None
    assert (monitor.status()["predictions"], monitor.status()["rejected_reasons"]) == (
        1,
        {"bad_pool_index": 1},
    )


@pytest.mark.parametrize(
    ("policies", "item", "message"),
    [
        (None, 0, "needs the option policies"),
        ({"policy_1": [1]}, 0, "no policy 0"),
        ("absent.csv", 0, "cannot read"),
        ("policies.xlsx", 0, "must end in"),
        ([[1, 1], [1, -1]], 0, "policy 1 must give"),
        ([[1, 1], [1]], 0, "policy 1 must give"),
        ([[1, 1], [1, 1]], 0.5, "whole number"),
        ([len], 0, "nothing to read"),
    ],
)
def test_policies_that_cannot_serve_are_refused(policies, item, message):
    with pytest.raises(cpmon.InputError, match=message):
        threshold(started(policies, [0] * 9, range(9), items=[0] * 9), 1, item)


@pytest.mark.slow
def test_it_runs_from_the_command_line(tmp_path, command):
    table, initial, rounds = closed_loop(10)
    log = pl.concat([initial, rounds], how="diagonal")
    log.write_csv(tmp_path / "log.csv")
    pl.DataFrame({f"policy_{t}": column for t, column in enumerate(table)}).write_csv(tmp_path / "pool.csv")
    words = "replay log.csv --warmup 30 --method known_acquisition --alpha 0.3 --set policies=pool.csv --json"
    summary = json.loads(command(*words.split(), cwd=tmp_path).stdout)
    expected = cpmon.replay(
        log, warmup=30, method="known_acquisition", alpha=0.3, options={"policies": table}
    )
    assert (summary["mean_size"], summary["details"]) == (
        expected.summary["mean_size"],
        expected.summary["details"],
    )


def test_a_segment_without_calibration_rows_starts_from_its_own_acquired_points():
    options = {"policies": [[1]]}
    monitor = cpmon.Monitor(
        method="known_acquisition", options=options, segment="lab", calibrate_per="segment"
    )
    row = {"policy": 0, "pool_index": 0, "prediction": 0, "to_calibration": True}
    monitor.calibrate([row | {"lab": "old", "label": 500}] * 99)
    monitor.predict([row | {"lab": "new", "label": k} for k in range(1, 200)])
    assert monitor.predict_one(row | {"lab": "new"}).threshold == 180
