import itertools
import json

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon_regimes.bets import NAT, Bets
from cpmon_regimes.streams import Streams
from cpmon_shared import bins
from regime_logs import CHANGE, REGIME_OF, WARMUP, detect, judge, make
from traffic import TASKS, arrivals, events_of, reloaded, send

pytestmark = pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")


def changes(log, **settings):
    return detect(log, **settings).summary["regime_changes"]


def story(log, **settings):
    return [(change["row"], change["regime"]) for change in changes(log, **settings)]


def plain(rows, seed=0, **columns):
    rng = np.random.default_rng(seed)
    base = {"x_a": rng.normal(size=rows), "prediction": rng.normal(size=rows)}
    return pl.DataFrame(base | {"label": base["prediction"] + rng.normal(size=rows)} | columns)


def shifted(log, row, **amounts):
    after = pl.int_range(len(log)) >= row
    return log.with_columns(pl.col(name) + after * amount for name, amount in amounts.items())


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", REGIME_OF)
@pytest.mark.slow
def test_each_kind_is_named_and_none_early(kind, task):
    named, _, early = zip(*(judge(detect(make(kind, task, seed))) for seed in range(6)), strict=True)
    assert named.count(REGIME_OF[kind]) >= 5
    assert not any(early)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rows"), [("two inputs move", 70), ("noise doubles", 100), ("8% are attacked, one way", 110)]
)
def test_a_change_is_found_soon(kind, rows):
    assert np.median([judge(detect(make(kind, seed=seed)))[1] for seed in range(7)]) <= rows


@pytest.mark.parametrize("delay", [0, 500])
@pytest.mark.parametrize("kind", ["two inputs move", "labels lean", "15% are attacked"])
def test_it_returns_to_stationary_once_the_change_is_over(kind, delay):
    *early, (_, regime), (row, last) = story(make(kind, rows=6000, end=4000), label_delay=delay)
    # An attack on the outputs shows in them before its labels come.
    assert [name for _, name in early] in ([], ["covariate_shift"] * ("attacked" in kind))
    assert (regime, last) == (REGIME_OF[kind], "stationary")
    assert 3000 < row < 3400 + delay


def test_a_shift_that_keeps_coming_back_stops_flapping():
    pulses = np.arange(31_000) % 1000 < 300
    log = plain(31_000).with_columns(pl.col("x_a") + 2 * pulses * (np.arange(31_000) >= WARMUP))
    assert len(story(log)) <= 5


def test_one_nan_does_not_hide_a_shift():
    log = shifted(plain(2000), 1500, x_a=5)
    log[1501, "x_a"] = log[10, "x_a"] = np.nan
    [(row, regime)] = story(log)
    assert regime == "covariate_shift"
    assert 500 <= row < 520


@pytest.mark.parametrize("column", ["x_a", "label"])
def test_a_long_quiet_does_not_make_it_deaf(column):
    start, quiet, moved = plain(WARMUP), plain(100_000, 1), shifted(plain(500, 2), 0, **{column: 1})
    delays = [story(pl.concat([start, quiet[:rows], moved]))[-1][0] - rows for rows in (2000, 100_000)]
    assert 0 <= delays[0] < 100
    assert abs(delays[1] - delays[0]) <= 15


def test_a_trifling_shift_is_no_change_however_long_it_lasts():
    assert story(shifted(plain(200_000), WARMUP, x_a=0.1, label=0.05)) == []


@pytest.mark.parametrize("unit", [2.0**-20, 2.0**30])
def test_units_play_no_part(unit):
    log = make("inputs move and noise doubles")
    assert story(log.with_columns(pl.col("prediction", "label", "x_0") * unit)) == story(log) != []


@pytest.mark.parametrize("warmup", [1, 9, 100, 20_000])
def test_any_size_of_calibration_set_is_quiet_on_the_same_traffic(warmup):
    assert story(plain(warmup + 3000), warmup=warmup) == []


@pytest.mark.parametrize("warmup", [100, 20_000])
def test_small_and_large_calibration_sets_find_drift(warmup):
    [(row, regime)] = story(shifted(plain(warmup + 1000), warmup + 500, label=2), warmup=warmup)
    assert regime == "drift"
    assert 500 <= row < 600


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ([3.0], [2.0], "x_b is lower"),
        ([3.0], [4.0], "x_b is higher"),
        ([0.0, 0.0, 1.0], [0.0, 1.0, 1.0, 1.0], "x_b is higher"),
        ([1.0, 2.0], [1.0, None], "x_b is null or infinite more often"),
        ([1.0, None, None], [1.0], "x_b is null or infinite less often"),
        (range(100), [50], "x_b is less spread out"),
        (["red", "blue"], ["red", "blue", "green"], "x_b has another mix of values"),
        ([f"shop {k}" for k in range(500)], ["shop 7", "shop 8"], "x_b has another mix of values"),
    ],
)
def test_the_input_that_moved_is_named(before, after, words):
    rng = np.random.default_rng(0)
    values = [pool[k] for pool, rows in ((before, 3000), (after, 500)) for k in rng.choice(len(pool), rows)]
    summary = detect(plain(3500, x_b=values)).summary
    [change] = summary["regime_changes"]
    assert (change["regime"], change["features"]) == ("covariate_shift", ["x_b"])
    assert change["row"] >= 2000
    assert words in change["evidence"]
    assert list(summary["details"]["evidence"]["shifted_features"]) == ["x_b"]


def test_without_features_the_output_is_watched():
    [change] = changes(shifted(plain(3000).drop("x_a"), 2000, prediction=2, label=2))
    assert (change["regime"], change["features"]) == ("covariate_shift", ["the prediction"])


@pytest.mark.parametrize(("kind", "words"), [("labels lean", "above"), ("15% are attacked", "far out")])
def test_a_change_in_the_scores_is_explained_with_its_caveat(kind, words):
    [change] = json.loads(json.dumps(changes(make(kind)), allow_nan=False))
    assert words in change["evidence"]
    assert "small attack on every request" in change["caveat"]
    assert change["e_value"] > 1e5


def test_inputs_that_wander_in_the_calibration_data_too_are_no_change():
    rng, x = np.random.default_rng(0), np.zeros(11_000)
    for row in range(1, len(x)):
        x[row] = 0.9 * x[row - 1] + 0.44 * rng.normal()
    hours = np.arange(len(x)) % 24
    log = plain(len(x), x_a=x, x_hour=hours, prediction=0 * x, label=np.exp(x / 2) * rng.normal(size=len(x)))
    assert story(log) == []


def test_no_bet_wins_on_average_within_its_tolerance():
    rng = np.random.default_rng(0)
    x, residual = rng.normal(size=(1000, 2)).astype(np.float32), rng.normal(size=1000)
    bets = Bets(0.2, falls=True)
    bets.fit(Streams().fit(x, np.zeros(2, bool), abs(residual), residual))
    payoff, share = np.exp(bets.gains / NAT), bets.share[..., None]
    mean = (share * payoff).sum(axis=1)
    spread = np.sqrt((share * (payoff - mean[:, None]) ** 2).sum(axis=1))
    assert (mean + 0.03 * spread <= 1 + 1e-4).all()
    assert (mean + 0.08 * spread <= 1 + 1e-4)[1:].all()
    assert (payoff.max(axis=(1, 2)) > 2)[[0, 1, -2, -1]].all()


@pytest.mark.parametrize("ones", [0.003, 0.3, 0.42, 0.58, 0.997])
def test_the_two_values_of_a_flag_never_share_a_bin(ones):
    edges = bins.number_edges((np.arange(1000) < 1000 * ones).astype(float))
    assert len(set(np.searchsorted(edges, [-1, 0, 1, 2])[1:3])) == 2


def noised(rows, start, end, seed=0):
    """Return a log in which every request between two rows is nudged to where the model is steep."""
    rng, row = np.random.default_rng(seed), np.arange(rows)
    attacked = (row >= start) & (row < end)
    log = plain(rows, seed + 1)
    wobble = np.where(attacked, 0.3, 0.1) * rng.normal(size=rows)
    wobble[rng.random(rows) < 0.1] = np.nan
    log = log.with_columns(pl.col("label") + 1.5 * attacked, noised_prediction=pl.col("prediction") + wobble)
    return log.fill_nan(None).with_row_index("id")


def test_noised_outputs_tell_a_small_attack_on_every_request_from_drift():
    log = noised(5000, CHANGE, 4000)
    assert judge(detect(log.drop("noised_prediction")))[0] == "drift"
    assert judge(detect(log))[0] == "adversarial"
    assert any("noise" in change["evidence"] for change in changes(log))
    assert story(log)[-1][1] == "stationary"


def test_outputs_that_turn_steadier_are_no_attack():
    assert story(noised(4000, 0, 2000).with_columns(label=plain(4000, 1)["label"])) == []


def test_noised_outputs_that_the_calibration_rows_lack_are_passed_over():
    late = pl.when(pl.col("id") >= WARMUP).then("noised_prediction")
    assert story(noised(3000, 0, 0).with_columns(noised_prediction=late)) == []


@pytest.mark.parametrize("source", ["noised", *TASKS])
def test_neither_cuts_nor_a_restart_matter(source):
    kind = "inputs move and noise doubles"
    log = noised(2000, 1100, 1400) if source == "noised" else make(kind, source, 0, 2000, 1100, 1400)
    events = events_of(log[WARMUP:], arrivals(1000, "bursts"))
    whole, cut = (cpmon.Monitor(method="split", detect=True) for _ in range(2))
    for monitor in (whole, cut):
        monitor.calibrate(log[:WARMUP])
    results = send(cut, events[:500])
    results += send(cut := reloaded(cut), events[500:], itertools.cycle([1, 7, 30]))
    assert results == send(whole, events, itertools.repeat(1000))
    assert cut.status()["regime_changes"] == whole.status()["regime_changes"] != []


@pytest.mark.slow
def test_real_logs_do_not_flap_and_the_shuffled_one_is_stationary(shared):
    for path in sorted((shared / "data" / "logs").glob("*.parquet")):
        count = len(story(pl.read_parquet(path)))
        assert count == 0 if path.stem.startswith("control") else 1 <= count <= 12, path.stem
