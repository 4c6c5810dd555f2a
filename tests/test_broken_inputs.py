"""`data` incidents, and the sets of rows whose inputs are broken."""

import numpy as np
import polars as pl
import pytest

import cpmon
from panel import Panel

START, ROWS, BREAKS = 1.7e9, 4000, 2000
ROW = pl.int_range(pl.len())
SOME = ROW * 7919 % 101 < 30


def traffic(rows=ROWS, seed=0, pace=60.0):
    rng = np.random.default_rng(seed)
    columns = {
        "x_age": rng.integers(18, 80, rows).astype(float),
        "x_income": rng.lognormal(10, 0.7, rows),
        "x_gap": rng.normal(size=rows),
        "x_city": rng.choice(["Oslo", "Rome", "Lima", "Kyiv"], rows, p=[0.4, 0.3, 0.2, 0.1]),
        "timestamp": START + pace * np.arange(rows),
    }
    log = modelled(pl.DataFrame(columns))
    return log.with_columns(label=pl.col("prediction") + rng.normal(size=rows))


def modelled(log):
    return log.with_columns(prediction=pl.col("x_age").fill_nan(0).fill_null(0).clip(0, 99) / 3)


def changed(log, values, start=BREAKS, stop=None):
    """Give columns other values in some rows. The model reads them, and the labels stay."""
    during = ROW.is_between(start, stop or len(log), closed="left")
    columns = {name: pl.when(during).then(value).otherwise(name) for name, value in values.items()}
    return log.with_columns(**columns) if "prediction" in values else modelled(log.with_columns(**columns))


def calibrated(rows=None, **settings):
    monitor = cpmon.Monitor(**settings)
    monitor.calibrate(traffic(1000, seed=9).drop("timestamp") if rows is None else rows)
    return monitor


def incidents(monitor):
    status = monitor.status()
    assert not [note for note in status["notes"] if "observer" in note]
    return [each | {"id": None} for each in status["incidents"] if each["kind"] == "data"]


def watched(log, rows=None, **settings):
    monitor = calibrated(rows, **settings)
    monitor.predict(log.drop("label"))
    return incidents(monitor)


FAULTS = {
    "stuck": ({"x_age": 40}, "x_age is stuck at 40, where it ranged from 18 to 79"),
    "null": ({"x_age": pl.when(~SOME).then("x_age")}, "x_age is null or infinite in 30% of the rows"),
    "infinite": ({"x_gap": np.inf}, "x_gap is null or infinite in 100%"),
    "months": ({"x_age": pl.col("x_age") * 12}, "x_age ranges from 216 to 948"),
    "thousands": ({"x_income": pl.col("x_income") / 1000}, "its unit or scale"),
    "larger around 0": ({"x_gap": pl.col("x_gap") * 10}, "its unit or scale"),
    "smaller around 0": ({"x_gap": pl.col("x_gap") / 100}, "its unit or scale"),
    "-999": ({"x_gap": pl.when(SOME).then(-999).otherwise("x_gap")}, "x_gap is -999 in 30%"),
    "-1": ({"x_age": pl.when(SOME).then(-1).otherwise("x_age")}, "x_age is -1 in"),
    "a default": ({"x_gap": pl.when(SOME).then(0.25).otherwise("x_gap")}, "x_gap is 0.25 in"),
    "renamed": (
        {"x_city": pl.col("x_city").replace("Rome", "Roma")},
        'of the rows, and "Rome" no longer comes',
    ),
    "a tenth": (
        {"x_age": pl.col("x_age") / 10},
        "to 7.9, where it ranged from 18 to 79",
    ),
    "another sign": ({"x_age": -pl.col("x_age")}, "x_age ranges from -7"),
    "the median": ({"x_age": pl.when(SOME).then(48).otherwise("x_age")}, "x_age is 48 in 3"),
    "one category": ({"x_city": pl.lit("Lima")}, 'x_city is stuck at "Lima"'),
    "swapped": ({"x_age": pl.col("x_income"), "x_income": pl.col("x_age")}, "swapped with x_income"),
    "together": ({"x_age": None, "x_gap": None, "x_income": 0}, "x_gap, x_income broke with it"),
    "stuck output": ({"prediction": 7}, "prediction is stuck at 7"),
    "output in cents": ({"prediction": pl.col("prediction") * 100}, "prediction ranges from"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_one_incident_that_is_named_dated_and_closed(fault):
    values, words = FAULTS[fault]
    (incident,) = watched(changed(traffic(), values, stop=3000), method="split")
    assert incident["where"] == [{"column": next(iter(values))}]
    assert abs(incident["since_row"] - BREAKS) < 60
    assert incident["closed"]
    (incident,) = watched(changed(traffic(), values).drop("timestamp"))
    assert words in incident["what"]
    assert incident["closed"] is None


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"x_age": pl.when(ROW % 20 == 0).then(65535).otherwise("x_age")}, "x_age is 65,535 in 5%"),
        ({"x_age": (pl.col("x_age") - 48) / 18}, "x_age ranges from -1.6"),
        (FAULTS["renamed"][0], 'x_city has the new category "Roma"'),
    ],
)
def test_the_words_say_what_has_happened(values, words):
    (incident,) = watched(changed(traffic(), values), method="split")
    assert words in incident["what"]


ODDITIES = {
    "a trend": lambda row, rng: row / 200 + rng.normal(size=len(row)),
    "growth": lambda row, rng: np.exp(row / 3000 + rng.normal(size=len(row))),
    "decay": lambda row, rng: np.exp(-row / 3000 + 0.3 * rng.normal(size=len(row))),
    "a counter": lambda row, rng: row,
    "a walk": lambda row, rng: rng.normal(size=len(row)).cumsum(),
    "a season": lambda row, rng: np.round(10 + 15 * np.cos(row / 3000) + 2 * rng.normal(size=len(row))),
    "a long step": lambda row, rng: 5 * (row > 5000) + rng.normal(size=len(row)),
    "twice the spread": lambda row, rng: (1 + (row > 5000)) * rng.normal(size=len(row)),
    "a constant that comes alive": lambda row, rng: 0.4 + (row > 5000) * rng.normal(0, 0.1, len(row)),
    "a step": lambda row, rng: 3 * (row > 5000) + rng.normal(size=len(row)),
    "the same all day": lambda row, rng: rng.normal(size=100)[row // 300],
    "the month": lambda row, rng: (row // 900 + 9) % 12 + 1,
    "the quarter's name": lambda row, rng: np.char.add("q", (row // 2500).astype(str)),
    "the date": lambda row, rng: np.char.add("day ", (row // 100).astype(str)),
    "a rare flag": lambda row, rng: rng.random(len(row)) < 0.003,
    "dark nights": lambda row, rng: np.maximum(np.sin(row / 50), 0) * rng.uniform(200, 300, len(row)),
    "heavy tails": lambda row, rng: rng.standard_cauchy(len(row)),
    "often null": lambda row, rng: np.where(
        rng.random(len(row)) < 0.3 + 0.1 * np.sin(row / 999), np.nan, row % 7
    ),
    "null each night": lambda row, rng: np.where(row % 300 < 100, np.nan, rng.normal(size=len(row))),
    "sessions": lambda row, rng: rng.normal(size=len(row))[(rng.random(len(row)) < 0.1).cumsum()],
    "many categories": lambda row, rng: np.char.add("u", rng.integers(100_000, size=len(row)).astype(str)),
    "a long tail of names": lambda row, rng: np.char.add("u", rng.zipf(1.3, len(row)).astype(str)),
    "items that churn": lambda row, rng: np.char.add(
        "u", (row // 40 + rng.integers(50, size=len(row))).astype(str)
    ),
    "a new name grows": lambda row, rng: np.where(
        rng.random(len(row)) < (row - 3000) / 30_000, "new", rng.choice(["a", "b"], len(row))
    ),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_healthy_oddities_are_no_fault(oddity):
    log = traffic(20_000, pace=288).select("timestamp", "prediction", "label")
    log = log.with_columns(x_odd=ODDITIES[oddity](np.arange(len(log)), np.random.default_rng(1)))
    assert watched(log[1000:], log[:1000], method="split") == []


def test_a_feature_that_repeats_all_day_is_no_fault_though_the_calibration_rows_are_shuffled():
    day = np.arange(20_000) // 500
    log = traffic(20_000).with_columns(x_weather=np.sin(day), timestamp=START + 86_400 * day)
    assert watched(log, log.sample(1000, seed=0, shuffle=True).drop("timestamp")) == []


def test_a_group_that_differs_from_the_pooled_calibration_rows_is_no_fault():
    log = traffic().with_columns(site=pl.format("s{}", ROW % 4), x_size=ROW % 4)
    log = log.with_columns(x_gap=pl.when(pl.col("site") != "s1").then("x_gap"))
    assert watched(log[1000:], log[:1000].with_columns(site=None), by="site") == []


def test_an_input_that_breaks_in_some_groups_is_one_incident_that_names_them():
    log = traffic().with_columns(site=pl.format("s{}", ROW % 4))
    log = changed(log, {"x_gap": pl.when(pl.col("site") < "s2").then("x_gap")})
    (incident,) = watched(log[1000:], log[:1000], by="site")
    assert "group s2, s3" in incident["what"]


def test_inputs_with_like_ranges_are_found_swapped():
    log = traffic().with_columns(x_tenure=np.random.default_rng(5).integers(0, 120, ROWS).astype(float))
    log = changed(log, {"x_age": pl.col("x_tenure"), "x_tenure": pl.col("x_age")}, stop=3000)
    assert "swapped with x_tenure" in watched(log[1000:3000], log[:1000], method="split")[0]["what"]
    (incident,) = watched(log[1000:], log[:1000], method="split")
    assert incident["closed"]


@pytest.mark.parametrize("other_traffic", [False, True])
def test_a_value_that_was_always_common_is_stuck_only_if_the_traffic_is_otherwise_the_same(other_traffic):
    rng, log = np.random.default_rng(2), traffic(12_000)
    log = log.with_columns(x_rain=rng.exponential(size=len(log)) * (rng.random(len(log)) < 0.08))
    log = changed(log, {"x_rain": 0, "x_gap": pl.col("x_gap") + 0.5 * other_traffic})
    assert len(watched(log[1000:], log[:1000], method="split")) == (not other_traffic)


def test_a_vector_that_loses_half_of_its_parts_is_null():
    vectors = np.random.default_rng(0).normal(size=(ROWS, 64))
    vectors[BREAKS:, 32:] = np.nan
    log = traffic().with_columns(x_text=vectors)
    assert "x_text is null" in watched(log[1000:], log[:1000], method="split")[0]["what"]


def test_an_incident_keeps_its_start_when_its_first_input_is_repaired():
    log = changed(changed(traffic(), {"x_age": None}, 1000, 1500), {"x_gap": None}, 1100)
    (incident,) = watched(log, method="split")
    assert (incident["where"], incident["since_row"]) == ([{"column": "x_gap"}], 1000)


@pytest.mark.slow
def test_a_grouped_replay_finds_the_incidents_of_a_live_monitor():
    log = traffic(24_000).with_columns(site=pl.format("s{}", ROW % 3))
    log = changed(log, {"x_gap": None}, 3000, 5000)
    log = changed(log, {"x_age": pl.when(pl.col("site") != "s2").then("x_age")}, 9000, 11_000)
    log = changed(log, {"x_age": pl.when(pl.col("site") != "s0").then("x_age")}, 20_000)
    live = watched(log[1500:], log[:1500], by="site", method="split")
    summary = cpmon.replay(log[1500:], calibration=log[:1500], by="site", method="split").summary
    replayed = [each for each in summary["incidents"] if each["kind"] == "data"]

    def gist(found):
        return sorted(
            (each["since"], each["closed"], each["what"].partition("concerns")[2]) for each in found
        )

    assert gist(replayed) == gist(live)
    assert [each[2] for each in gist(live)] == [" group s0, s1, s2.", " group s2.", " group s0."]


def test_faults_far_apart_are_two_incidents():
    log = changed(changed(traffic(), {"x_gap": None}, 1000), {"x_age": 40}, 3000)
    assert [each["where"][0]["column"] for each in watched(log)] == ["x_gap", "x_age"]


def test_a_wide_vector_is_one_input():
    vectors = np.random.default_rng(0).normal(size=(ROWS, 64))
    vectors[BREAKS:] = 0
    log = traffic().with_columns(x_text=vectors)
    (incident,) = watched(log[1000:], log[:1000], method="split")
    assert incident["where"] == [{"column": "x_text"}]


def test_an_audit_without_calibration_rows_learns_from_its_first_ones():
    monitor = cpmon.Monitor()
    monitor.record(changed(traffic(), {"x_gap": 0}).drop("prediction").with_columns(lower=0, upper=99))
    assert [each["since_row"] for each in incidents(monitor)] == [BREAKS]


def test_a_pinned_method_takes_rows_whose_features_are_missing_or_unreadable():
    rows = traffic(100).drop("x_age").with_columns(x_gap=pl.lit("n/a yet"))
    assert calibrated(method="split").predict(rows)["lower"].null_count() == 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stuck", "null", "months", "thousands", "-999", "a default", "renamed"])
def test_a_fault_outlives_versions_and_calibrations_until_one_has_the_new_values(fault):
    values = FAULTS[fault][0]
    log = changed(traffic(5000), values, 1000).with_columns(model_version=ROW // 500).drop("label")
    monitor = calibrated()
    monitor.predict(log[:2000])
    monitor.calibrate(traffic(1000, seed=5).drop("timestamp"))
    assert "spread" in monitor.predict(log[2000:3000])["method"][-20:]
    assert [each["closed"] for each in incidents(monitor)] == [None]
    monitor.calibrate(changed(traffic(1000, seed=6), values, 0).drop("timestamp"))
    assert "spread" not in monitor.predict(log[3000:])["method"]
    assert [bool(each["closed"]) for each in incidents(monitor)] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["a tenth", "the median"])
def test_a_calibration_on_the_new_values_ends_a_fault_of_the_distribution(fault):
    values, monitor = FAULTS[fault][0], calibrated()
    log = changed(traffic(), values, 1000).drop("label")
    assert "spread" in monitor.predict(log[:2000])["method"][-20:]
    monitor.calibrate(changed(traffic(1000, seed=6), values, 0).drop("timestamp"))
    assert "spread" not in monitor.predict(log[2000:])["method"]
    assert [bool(each["closed"]) for each in incidents(monitor)] == [True]


def covered(sets, log):
    return (sets["lower"] <= log["label"]) & (log["label"] <= sets["upper"])


def test_broken_rows_get_the_labels_spread_and_sound_ones_pay_nothing():
    log, monitor = changed(traffic(8000), FAULTS["null"][0]), calibrated()
    sets = monitor.predict(log.drop("label")).with_columns(width=pl.col("upper") - pl.col("lower"))
    late, null = sets[BREAKS + 200 :], log["x_age"].is_null()[BREAKS + 200 :]
    assert (late["regime"] == "adversarial").to_list() == null.to_list()
    assert covered(sets, log)[BREAKS + 200 :].filter(null).mean() > 0.87
    assert late.filter(~null)["width"].mean() < 1.1 * sets["width"][:BREAKS].mean()
    status = monitor.status()
    assert (status["regime"], status["method"]) == ("adversarial", "spread")
    assert status["regime_changes"][-1]["features"] == ["x_age"]


def test_the_labels_of_broken_rows_restore_trust_in_a_model_that_does_not_need_the_input():
    log = changed(traffic(), {"x_gap": None})
    sets = calibrated().predict(log)
    assert set(sets["method"][-1000:]) == {"spread"}
    assert (sets["upper"] - sets["lower"])[-1000:].mean() < 3.6
    assert covered(sets, log)[-1000:].mean() > 0.87


def test_broken_rows_teach_neither_the_sets_nor_a_recalibration():
    log, monitor = changed(traffic(), FAULTS["months"][0], stop=3000), calibrated()
    monitor.predict(log[:3000])
    monitor.recalibrate(last=500)
    sets = monitor.predict(log[3000:].drop("label"))[200:]
    assert (sets["upper"] - sets["lower"]).mean() < 6


def test_a_classifier_falls_back_on_the_frequencies_of_its_classes():
    rng = np.random.default_rng(0)
    label = rng.choice(3, ROWS, p=[0.6, 0.37, 0.03])
    x = np.where(np.arange(ROWS) < BREAKS, label + 0.2 * rng.normal(size=ROWS), 2.0)
    odds = np.exp(-4 * (x[:, None] - np.arange(3)) ** 2)
    log = pl.DataFrame(odds / odds.sum(axis=1, keepdims=True), ["p_0", "p_1", "p_2"])
    log = log.with_columns(x_0=x, label=label)
    assert calibrated(log[:1000]).predict(log[1000:].drop("label"))["set"][-1].to_list() == ["0", "1"]


@pytest.mark.slow
def test_cuts_and_restarts_change_neither_sets_nor_incidents(tmp_path):
    log = changed(changed(traffic(), FAULTS["null"][0], 500, 1500), FAULTS["stuck"][0], 2600, 3200)
    whole, cut, pieces = calibrated(), calibrated(), []
    for number, piece in enumerate(log.iter_slices(97)):
        pieces.append(cut.predict(piece))
        if number % 10 == 9:
            cut.save(tmp_path / "state.npz")
            cut = cpmon.Monitor.load(tmp_path / "state.npz")
    assert whole.predict(log).equals(pl.concat(pieces))
    assert incidents(whole) == incidents(cut)
    assert len(incidents(cut)) == 2
    assert whole.status()["regime_changes"] == cut.status()["regime_changes"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 11, 12, 13])
def test_a_large_store_in_a_sorted_batch_is_no_other_unit(seed):
    assert [each["what"] for each in Panel(seed).monitor(12).status()["incidents"]] == []
