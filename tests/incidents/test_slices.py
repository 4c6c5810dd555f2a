"""Failures in a part of the traffic: found, described, dated and closed, and never on healthy traffic."""

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon_observers.slices.search import roundest
from days import Traffic, day_of, live_through, replayed, verdicts
from sliced import CITIES, CLUSTERS, YOUNG_IN_OSLO, broken, dependent, overlap, rows_in, traffic

slow = pytest.mark.slow


def calibration(seed=0):
    return traffic(5, seed + 100).drop("id", "day", "timestamp", "label_timestamp")


def monitor_of(seed=0, **settings):
    monitor = cpmon.Monitor(**{"method": "split"} | settings)
    monitor.calibrate(calibration(seed))
    return monitor


def incidents(log, **settings):
    return replayed(log, **{"calibration": calibration()} | settings)["incidents"]


@pytest.mark.parametrize(
    "truth",
    [
        YOUNG_IN_OSLO,
        pytest.param(pl.col("x_load") > 5, marks=slow),
        pytest.param(pl.col("x_age").is_between(50, 53), marks=slow),
        pytest.param((pl.col("x_load") > 2) & (pl.col("x_noise") <= -0.8), marks=slow),
        pytest.param(pl.col("x_city").is_in(["Lima", "Graz"]) & (pl.col("x_age") > 65), marks=slow),
    ],
)
def test_a_slice_that_breaks_is_one_incident_with_its_place_and_start(truth):
    log = broken(traffic(), truth)
    [incident] = incidents(log)
    assert (incident["closed"], incident["severity"]) == (None, "critical")
    assert overlap(log, incident["where"], truth) >= 0.8
    assert abs(day_of(incident["since"]) - 25) < 1
    assert len(incident["examples"]) == 20
    shown = log.filter(pl.col("id").cast(str).is_in([each["id"] for each in incident["examples"]]))
    assert len(shown) == 20
    assert rows_in(shown, incident["where"]).all()
    assert (shown["label"].abs() > 1.5).all()


@slow
def test_the_description_is_the_simplest_that_fits():
    [incident] = incidents(broken(traffic(), pl.col("x_city") == "Oslo", shift=1.6))
    assert incident["where"] == [{"column": "x_city", "values": ["Oslo"]}]
    [incident] = incidents(broken(traffic(), YOUNG_IN_OSLO))
    assert incident["where"] == [{"column": "x_age", "up_to": 40}, {"column": "x_city", "values": ["Oslo"]}]
    assert "where x_age is up to 40, and x_city is Oslo" in incident["what"]


@slow
@pytest.mark.parametrize("options", [{}, {"batch": True, "shock": 0.05, "version_days": 7, "rows": 1000}])
def test_it_fails_within_days_and_closes_after_the_repair(options):
    summaries = live_through(monitor_of(), broken(traffic(45, **options), YOUNG_IN_OSLO, 25, 33))
    days, [incident] = verdicts(summaries), summaries[-1]["incidents"]
    assert "f" not in days[:25]
    assert set(days[29:33]) == {"f"}
    assert days[-5:] == "ooooo"
    assert incident["closed"]
    assert incident["examples"]
    assert incident["advice"].startswith("Nothing is urgent")


@slow
def test_a_second_failure_of_the_same_slice_is_a_second_incident():
    log = broken(broken(traffic(60), YOUNG_IN_OSLO, 15, 25), YOUNG_IN_OSLO, 45)
    first, second = live_through(monitor_of(), log)[-1]["incidents"]
    assert first["closed"]
    assert not second["closed"]
    assert abs(day_of(second["since"]) - 45) < 1


@slow
def test_slices_that_break_at_different_times_are_told_apart():
    log = broken(broken(traffic(50), YOUNG_IN_OSLO, 15), pl.col("x_load") > 7, 35)
    first, second = live_through(monitor_of(), log)[-1]["incidents"]
    assert overlap(log, first["where"], YOUNG_IN_OSLO) > 0.8
    assert overlap(log, second["where"], pl.col("x_load") > 7) > 0.8


@slow
@pytest.mark.parametrize("truth", [pl.col("x_city") == "Oslo", pl.col("x_age") > 60])
def test_a_slice_that_takes_overall_coverage_down_is_still_one_incident(truth):
    log = broken(traffic(), truth, shift=4)
    summaries = live_through(monitor_of(), log)
    [incident] = summaries[-1]["incidents"]
    assert summaries[-1]["methods"]["baseline"]["alarm"]
    assert overlap(log, incident["where"], truth) > 0.9


@slow
@pytest.mark.parametrize("truth", [YOUNG_IN_OSLO, pl.col("x_age") > 60])
def test_a_failure_that_spreads_from_a_slice_to_all_rows_says_so(truth):
    log = broken(broken(traffic(45), truth, 15), ~truth, 35, shift=1.5)
    still_open = [x for x in live_through(monitor_of(), log)[-1]["incidents"] if not x["closed"]]
    assert [x["where"] for x in still_open if x["kind"] == "coverage"] == [[]]


@slow
def test_a_failure_on_all_rows_names_no_slice():
    [incident] = live_through(monitor_of(), broken(traffic(), pl.lit(True), shift=1.2))[-1]["incidents"]
    assert (incident["kind"], incident["where"]) == ("coverage", [])
    assert len(incident["examples"]) == 20


@slow
@pytest.mark.parametrize("calibrated_on_it", [True, False])
def test_a_slice_that_was_always_weak_is_no_incident(calibrated_on_it):
    def uneven(rows):
        return rows.with_columns(pl.col("label") * pl.when(pl.col("x_load") > 5).then(4).otherwise(1))

    log = uneven(traffic(60, version_days=7))
    logged = log.drop("prediction").with_columns(lower=-1.9, upper=1.9)
    found = (
        incidents(log, calibration=uneven(calibration()))
        if calibrated_on_it
        else incidents(logged, calibration=None)
    )
    assert found == []


@slow
def test_a_new_category_that_is_covered_badly_is_an_incident():
    new = (pl.col("day") >= 25) & (pl.col("id") % 40 == 0)
    log = broken(traffic().with_columns(x_city=pl.when(new).then(pl.lit("Łódź")).otherwise("x_city")), new)
    [incident] = incidents(log)
    assert incident["where"] == [{"column": "x_city", "values": ["Łódź"]}]
    assert "new" in incident["cause"]


@slow
def test_rows_with_a_null_can_be_the_slice():
    def gaps(rows):
        return rows.with_columns(x_load=pl.when(pl.col("x_noise").hash(0) % 20 > 0).then("x_load"))

    [incident] = incidents(
        broken(gaps(traffic()), pl.col("x_load").is_null()), calibration=gaps(calibration())
    )
    assert incident["where"] == [{"column": "x_load", "values": ["null"]}]


@slow
def test_a_slice_whose_rows_no_longer_come_closes():
    log = broken(traffic(45), YOUNG_IN_OSLO, 20).filter(~YOUNG_IN_OSLO | (pl.col("day") < 30))
    [incident] = live_through(monitor_of(), log)[-1]["incidents"]
    assert 30 < day_of(incident["closed"]) < 36
    assert "no longer come" in incident["advice"]


@slow
def test_a_class_that_breaks_is_named_by_the_label():
    rng, n = np.random.default_rng(0), 20_000
    label = rng.integers(20, size=n)
    likeliest = np.where(
        (label == 7) & (np.arange(n) > 15_000) | (rng.random(n) < 0.1), rng.integers(20, size=n), label
    )
    scores = np.exp(4 * (np.arange(20) == likeliest[:, None]) + rng.normal(size=(n, 20)) / 2)
    log = {f"p_c{k}": each for k, each in enumerate((scores / scores.sum(axis=1, keepdims=True)).T)}
    [incident] = cpmon.replay(log | {"label": [f"c{k}" for k in label]}, method="split").summary["incidents"]
    assert incident["where"] == [{"column": "label", "values": ["c7"]}]
    assert abs(incident["since_row"] - 14_000) < 200
    assert all(
        x["label"] == "c7" and "c7" not in x["set"] and x["output"]["class"] != "c7"
        for x in incident["examples"]
    )


@slow
def test_a_version_that_fails_on_one_slice_is_to_be_rolled_back():
    canary = (pl.col("day") >= 25) & (pl.col("id") % 3 == 0)
    log = traffic(rows=1000).with_columns(
        model_version=pl.when(canary).then(pl.lit("v2")).otherwise(pl.lit("v1"))
    )
    [incident] = live_through(monitor_of(), broken(log, canary & (pl.col("x_city") == "Oslo")))[-1][
        "incidents"
    ]
    assert {"column": "model_version", "values": ["v2"]} in incident["where"]
    assert {"column": "x_city", "values": ["Oslo"]} in incident["where"]
    assert "Roll back version v2" in incident["advice"]


@slow
def test_only_the_groups_that_have_rows_in_the_slice_are_failing():
    log = traffic().with_columns(shop=pl.col("x_city").replace_strict(CITIES, list("aabbccdd")))
    summary = replayed(
        broken(log, YOUNG_IN_OSLO, shift=2), by="shop", calibration=calibration().with_columns(shop=None)
    )
    [incident] = summary["incidents"]
    assert overlap(log, incident["where"], YOUNG_IN_OSLO) > 0.8
    assert {part["group"] for part in summary["parts"] if part["verdict"] == "failing"} == {"a"}


@slow
def test_sets_that_adapt_to_a_slice_leave_the_model_at_risk_there():
    log, monitor = (
        broken(traffic(60), pl.col("x_city") == "Oslo", 20),
        monitor_of(method="aci", segment="x_city", calibrate_per="segment"),
    )
    for day in log.partition_by("day"):
        monitor.predict(day)
        summary = monitor.status()
    [incident] = [each for each in summary["incidents"] if not each["closed"]]
    assert (summary["verdict"], incident["kind"]) == ("at_risk", "degraded")
    assert incident["where"] == [{"column": "x_city", "values": ["Oslo"]}]


@slow
@pytest.mark.parametrize("kind", CLUSTERS)
def test_misses_that_cluster_on_healthy_traffic_are_no_slice(kind):
    for seed in range(2):
        log = dependent(kind, seed).drop("prediction").with_columns(lower=-1.645, upper=1.645)
        assert [
            x["what"] for x in incidents(log, calibration=None) if x["where"] and x["kind"] != "data"
        ] == []


@slow
def test_a_category_is_found_among_100_000_and_the_state_stays_small(tmp_path):
    rng, n = np.random.default_rng(0), 150_000
    user = np.where(rng.random(n) < 0.02, 77, rng.integers(100_000, size=n))
    log = pl.DataFrame(
        {"x_user": [f"user {k}" for k in user], "lower": -1.645, "upper": 1.645, "label": rng.normal(size=n)}
    )
    log = log.with_columns(pl.col("label") + 3 * (user == 77) * (np.arange(n) > 130_000))
    monitor = cpmon.Monitor()
    for piece in log.iter_slices(10_000):
        monitor.record(piece)
    [incident] = monitor.status()["incidents"]
    assert incident["where"] == [{"column": "x_user", "values": ["user 77"]}]
    assert len(monitor._runtime.started.watch.levels[0].observers["slices"].labels.rows()["draw"]) < 8 * 4096


@slow
def test_a_slice_is_found_among_500_features():
    rng, n = np.random.default_rng(0), 9000
    log = pl.DataFrame(rng.normal(size=(n, 500)), schema=[f"x_{k}" for k in range(500)])
    truth = (pl.col("x_417") > 0.8) & (pl.col("x_3") > 0.5)
    log = log.with_columns(
        lower=-1.645,
        upper=1.645,
        label=3 * (truth & (pl.int_range(n) > 6000)) + pl.Series(rng.normal(size=n)),
    )
    [incident] = cpmon.replay(log).summary["incidents"]
    assert overlap(log, incident["where"], truth) > 0.7


@slow
def test_what_is_open_at_the_end_survives_restarts_and_other_cuts(tmp_path):
    def restarted(monitor, day):
        monitor.save(tmp_path / "m.npz")
        return cpmon.Monitor.load(tmp_path / "m.npz")

    log = broken(traffic(34), YOUNG_IN_OSLO)
    [plain], [again] = (
        live_through(monitor_of(), log, each)[-1]["incidents"] for each in (lambda *_: None, restarted)
    )
    assert plain == again
    [whole] = incidents(log)
    assert [whole[key] for key in ("kind", "where", "since")] == [
        plain[key] for key in ("kind", "where", "since")
    ]


def test_a_cut_is_the_roundest_number_that_parts_the_same_rows():
    rng = np.random.default_rng(0)
    for low, gap in zip(
        rng.normal(size=300) * 10.0 ** rng.integers(-9, 9, 300), rng.random(300), strict=True
    ):
        low, high = np.float32(low), np.float32(low + abs(low) * gap + abs(low) * 1e-3)
        cut = roundest(float(low), float(high))
        assert low <= np.float32(cut) < high
        assert float(f"{cut:.4g}") == cut


@slow
def test_a_segment_too_rare_for_the_sample_fails_and_recovers():
    log = (
        Traffic(20_000).log(32).drop("prediction", "label_timestamp").with_columns(lower=-1.645, upper=1.645)
    )
    rare = pl.col("id") % 2000 == 0
    log = log.with_columns(shop=pl.when(rare).then(pl.lit("kiosk")).otherwise((pl.col("id") % 7).cast(str)))
    monitor, days = cpmon.Monitor(segment="shop"), []
    for day in broken(log, rare, 10, 18, shift=4).partition_by("day"):
        monitor.record(day)
        days.append(monitor.status())
    [incident] = days[-1]["incidents"]
    assert incident["where"] == [{"column": "shop", "values": ["kiosk"]}]
    assert abs(day_of(incident["since"]) - 10) <= 1
    assert "f" not in verdicts(days)[:10]
    assert verdicts(days)[17] == "f"
    assert verdicts(days)[-1] == "o"
    assert incident["examples"]
    assert all(int(each["id"]) % 2000 == 0 for each in incident["examples"])


@slow
def test_calibrating_on_a_new_category_accepts_it():
    new = (pl.col("day") >= 20) & (pl.col("id") % 40 == 0)
    log = broken(
        traffic().with_columns(x_city=pl.when(new).then(pl.lit("Kiel")).otherwise("x_city")), new, 20
    )

    def calibrating(monitor, day):
        if day == 30:
            monitor.calibrate(log.filter(pl.col("day").is_between(25, 29))[calibration().columns])

    summaries = live_through(monitor_of(), log, calibrating)
    assert (verdicts(summaries)[29], verdicts(summaries)[-5:]) == ("f", "ooooo")
    assert len(summaries[-1]["incidents"]) == 1


@slow
def test_a_weak_class_that_the_calibration_lacked_is_no_incident():
    rng, n = np.random.default_rng(0), 20_000
    label = np.where((rng.random(n) < 0.02) & (np.arange(n) > 6000), 2, rng.integers(2, size=n))
    scores = np.exp(2 * (np.arange(3) == label[:, None] % 2) + rng.normal(size=(n, 3)) - [0, 0, 3])
    log = {f"p_c{k}": each for k, each in enumerate((scores / scores.sum(axis=1, keepdims=True)).T)}
    summary = cpmon.replay(log | {"label": [f"c{k}" for k in label]}, method="split").summary
    assert (summary["weak_classes"], summary["incidents"]) == (["c2"], [])


@slow
def test_the_worst_part_of_a_failure_on_all_rows_is_not_its_place():
    log = broken(broken(traffic(), pl.lit(True), shift=1), pl.col("x_age") > 60, shift=2)
    for found in incidents(log), live_through(monitor_of(), log)[-1]["incidents"]:
        assert [(each["kind"], each["where"]) for each in found] == [("coverage", [])]


DAY, OSLO = pl.col("day"), pl.col("x_city") == "Oslo"


def audited(log, **settings):
    """Return each day's summary of the logged bounds."""
    return live_through(
        cpmon.Monitor(**settings), log.drop("prediction").with_columns(lower=-1.645, upper=1.645)
    )


def with_late_labels(log, where, days):
    return log.with_columns(
        label_timestamp=pl.col("timestamp") + 86_400 * pl.when(where).then(days).otherwise(0.1)
    )


STILL_BROKEN = {
    "it pauses": lambda log: log.filter(~YOUNG_IN_OSLO | ~DAY.is_between(20, 26)),
    "its labels stop": lambda log: log.with_columns(label=pl.when(~YOUNG_IN_OSLO | (DAY < 20)).then("label")),
    "its labels turn late": lambda log: with_late_labels(log, YOUNG_IN_OSLO & (DAY >= 20), 14),
    "it is worse for a while": lambda log: broken(log, YOUNG_IN_OSLO, 22, 32, shift=4),
    "all rows fail for a while": lambda log: broken(log, ~YOUNG_IN_OSLO, 10, 22),
    "some rows are misdated": lambda log: log.with_columns(
        pl.col("timestamp") + 4e8 * pl.col("id").is_between(6000, 6300)
    ),
}


@slow
@pytest.mark.parametrize("change", STILL_BROKEN)
def test_a_slice_that_stays_broken_ends_as_failing(change):
    log = STILL_BROKEN[change](broken(traffic(45, rows=500), YOUNG_IN_OSLO, 10, shift=1.8))
    summaries = audited(log)
    assert verdicts(summaries)[-8:] == "f" * 8
    assert (
        max(overlap(log, x["where"], YOUNG_IN_OSLO) for x in summaries[-1]["incidents"] if not x["closed"])
        > 0.7
    )


@slow
def test_a_successor_inherits_the_failing_slice_of_a_version():
    log = traffic(40, rows=1000).with_columns(
        model_version=pl.when(DAY >= 28)
        .then(3)
        .when((DAY >= 15) & (pl.col("id") % 3 == 0))
        .then(2)
        .otherwise(1)
    )
    log = with_late_labels(broken(log, YOUNG_IN_OSLO & (pl.col("model_version") > 1), 15), pl.lit(True), 3)
    assert set(verdicts(audited(log))[24:]) == {"f"}


@slow
def test_a_segment_that_is_also_a_feature_is_found_past_the_cap():
    shop = (
        pl.when((DAY >= 1) & (pl.col("id") % 37 == 0))
        .then(pl.lit("big"))
        .otherwise("s" + (pl.col("id") % 150).cast(str))
    )
    log = broken(traffic(30, rows=800).with_columns(x_shop=shop), pl.col("x_shop") == "big", 20)
    assert [x["where"] for x in audited(log, segment="x_shop")[-1]["incidents"]] == [
        [{"column": "x_shop", "values": ["big"]}]
    ]


@slow
@pytest.mark.parametrize("name", ["bot", "é" * 300])
def test_a_category_that_comes_after_many_others_is_named(name):
    rng, n = np.random.default_rng(0), 60_000
    new = (rng.random(n) < 0.03) & (np.arange(n) > 45_000)
    log = {
        "x_user": np.where(new, name, rng.integers(100_000, size=n).astype(str).astype(object) + "u").tolist()
    }
    [incident] = cpmon.replay(
        log | {"lower": [-1.645] * n, "upper": [1.645] * n, "label": rng.normal(size=n) + 4 * new}
    ).summary["incidents"]
    assert incident["where"] == [{"column": "x_user", "values": [name[:200]]}]


def unevenly(log, where):
    """Return rows that are covered at 0.9 in all, and always badly in one part."""
    return log.with_columns(pl.col("label") * pl.when(where).then(2.2).otherwise(0.83))


def audited_seldom(log, where):
    chance = pl.when(where).then(0.2).otherwise(1.0)
    return log.with_columns(
        label_probability=chance,
        label=pl.when(pl.col("x_noise").hash(0) % 1000 < 1000 * chance).then("label"),
    )


COVERED_IN_OSLO = OSLO & (pl.col("label").abs() < 1.645)
HEALTHY = {
    "good outcomes report later": lambda log: with_late_labels(log, COVERED_IN_OSLO, 7),
    "good outcomes are seldom audited": lambda log: audited_seldom(log, COVERED_IN_OSLO & (DAY >= 25)),
    "a weak city has a new campaign each week": lambda log: unevenly(log, OSLO).with_columns(
        x_campaign=pl.when(OSLO).then("c" + (DAY // 7).cast(str)).otherwise(pl.lit("none"))
    ),
    "new users are weak": lambda log: unevenly(log, OSLO).with_columns(
        x_joined=DAY - pl.when(OSLO).then(0).otherwise(pl.col("x_age") * 10)
    ),
}


@slow
@pytest.mark.parametrize("kind", HEALTHY)
def test_no_slice_has_risen_where(kind):
    found = audited(HEALTHY[kind](traffic(40, rows=800)))[-1]["incidents"]
    assert [each["what"] for each in found if each["kind"] == "slice"] == []


@slow
def test_a_slice_that_is_weak_each_weekend_stops_paging():
    found = audited(broken(traffic(63, rows=800), OSLO & (DAY % 7 >= 5), 0, shift=1.5))[-1]["incidents"]
    assert max(day_of(each["raised"]) for each in found if each["where"]) < 21


@slow
def test_a_broken_input_that_hurts_one_slice_first_pages_once():
    log = traffic(50).with_columns(x_noise=pl.when(DAY < 15).then("x_noise").otherwise(0.5))
    log = broken(broken(log, YOUNG_IN_OSLO, 15), ~YOUNG_IN_OSLO, 30, shift=0.9)
    data, coverage = live_through(monitor_of(), log)[-1]["incidents"]
    assert (data["kind"], coverage["kind"], coverage["cause"]) == ("data", "coverage", data["what"])
    assert day_of(coverage["raised"]) < 20
