"""`max_error`: a classifier answers or defers, and the error among its answers stays at the target."""

import numpy as np
import polars as pl
import pytest
from prometheus_client import CollectorRegistry

import cpmon
from cpmon.plugin import Answerer
from cpmon.testing import checks
from cpmon.testing.trial import Trial
from cpmon_observers.answers import Answers
from traffic import log, reloaded

slow = pytest.mark.slow
TARGET = 0.05


def rows_of(count, seed=0, strays=0.0, first=0):
    """Return rows whose top probability is the chance that it is right, but for a share with an unknown label."""
    rng = np.random.default_rng(seed)
    top = 1 - 0.5 * rng.random(count) ** 3
    label = np.where(rng.random(count) < strays, "zebra", np.where(rng.random(count) < top, "a", "b"))
    outputs = {"p_a": top, "p_b": 0.8 * (1 - top), "p_c": 0.2 * (1 - top)}
    return pl.DataFrame({"id": first + np.arange(count), **outputs, "label": label})


def calibrated(rows=2000, **settings):
    monitor = cpmon.Monitor(**{"method": "split", "max_error": TARGET} | settings)
    monitor.calibrate(rows_of(rows, seed=99))
    return monitor


def share_and_error(results, rows):
    return results["answer"].is_not_null().mean(), (results["answer"] != rows["label"]).mean()


def best_share(rows):
    wrong = (rows.sort("p_a", descending=True)["label"] != "a").to_numpy()
    return (np.flatnonzero(np.cumsum(wrong) <= TARGET * np.arange(1, len(rows) + 1))[-1] + 1) / len(rows)


def served(monitor, rows, labelled=1.0, delay=0, step=500):
    """Send rows in calls, and the labels of some, so many calls later."""
    calls = list(rows.iter_slices(step))
    chances = np.broadcast_to(labelled, len(rows))
    known = rows.filter(np.random.default_rng(1000).random(len(rows)) < chances).select("id", "label")
    results = []
    for number, call in enumerate(calls):
        results.append(monitor.predict(call.drop("label")))
        if number >= delay:
            monitor.observe(known.filter(pl.col("id").is_between(*calls[number - delay]["id"][[0, -1]])))
    return pl.concat(results)


@slow
def test_the_calibration_rows_alone_give_about_the_best_cut():
    rows = rows_of(10_000)
    share, error = share_and_error(calibrated(10_000).predict(rows.drop("label")), rows)
    assert error == pytest.approx(TARGET, abs=0.008)
    assert share > 0.95 * best_share(rows)


def test_without_labels_the_cut_follows_the_mix_of_confidences():
    rows = rows_of(40_000).filter((pl.col("p_a") < 0.95) | (pl.col("id") % 4 == 0))
    results = calibrated(10_000).predict(rows.drop("label"))
    assert share_and_error(results[-10_000:], rows[-10_000:])[1] == pytest.approx(TARGET, abs=0.012)


def test_rows_too_few_to_show_the_target_answer_nothing():
    monitor = cpmon.Monitor(method="split", max_error=0.01)
    monitor.calibrate(rows_of(50).with_columns(label=pl.lit("a")))
    assert monitor.predict(rows_of(100).drop("label"))["answer"].is_null().all()


def test_a_warm_up_defers_every_row():
    answers = cpmon.Monitor(method="split", max_error=TARGET, warmup=500).predict(rows_of(1000))["answer"]
    assert answers[:500].is_null().all()
    assert answers[500:].is_not_null().mean() > 0.5


@slow
@pytest.mark.parametrize("seed", range(3))
def test_few_and_late_labels_restore_the_target_and_then_the_share(seed):
    worse = rows_of(60_000, seed).with_columns(
        label=pl.when(pl.col("id") % 6 == 0, pl.col("p_a") < 0.97).then(pl.lit("zebra")).otherwise("label")
    )
    monitor, better = calibrated(), rows_of(60_000, seed + 10, first=60_000)
    for rows in (worse, better):
        share, error = share_and_error(served(monitor, rows, 0.1, 2, 2000)[30_000:], rows[30_000:])
        assert error < 1.2 * TARGET
        assert share > 0.9 * best_share(rows)


@slow
def test_labels_that_come_mostly_for_doubtful_rows_do_not_move_the_cut():
    rows = rows_of(40_000)
    results = served(calibrated(), rows, np.where(rows["p_a"] < 0.85, 1, 0.05), step=2000)
    share, error = share_and_error(results, rows)
    assert error < 1.2 * TARGET
    assert share > 0.9 * best_share(rows)


OPPONENTS = {
    "every answer is wrong": lambda answered, row: answered,
    "twice the target is wrong": lambda answered, row: answered & (row % 10 == 0),
    "trust is won and then abused": lambda answered, row: answered & (row % 1500 >= 1400),
}


@slow
@pytest.mark.parametrize("step", [1, 10, 100])
@pytest.mark.parametrize("opponent", OPPONENTS)
def test_an_opponent_who_sees_the_answers_cannot_pass_the_bound(opponent, step):
    """Deferred rows would all have been right, which keeps tempting the estimate."""
    monitor, excess = calibrated(), []
    for call in rows_of(6000 if step < 100 else 30_000).drop("label").iter_slices(step):
        if step == 1:
            answered = np.array([monitor.predict_one(call.row(0, named=True)).answer is not None])
        else:
            answered = monitor.predict(call)["answer"].is_not_null().to_numpy()
        wrong = OPPONENTS[opponent](answered, ids := call["id"].to_numpy())
        for id, each in zip(ids.tolist(), wrong, strict=True):
            monitor.observe_one(id, "zebra" if each else "a")
        excess += (wrong - TARGET * answered).tolist()
    bound = 4 * np.sqrt(TARGET * np.arange(1, len(excess) + 1)) + 3 * (step - 1) + 11
    assert (np.cumsum(excess) <= bound).all()
    assert monitor.status()["answers"]["share"] > 0


@slow
def test_answers_resume_after_an_outage():
    monitor, rows = calibrated(), rows_of(14_000)
    broken = rows.with_columns(label=pl.when(pl.col("id") < 2000).then(pl.lit("c")).otherwise("label"))
    answers = served(monitor, broken, delay=1, step=200)["answer"]
    assert answers[1000:2000].is_null().all()
    assert answers[-8000:].is_not_null().mean() > 0.85 * best_share(rows)


@pytest.mark.parametrize("settings", [{}, pytest.param({"alpha": [0.1, 0.3], "method": "auto"}, marks=slow)])
def test_answers_change_no_set_and_depend_on_no_cut_or_save(settings):
    rows = rows_of(200, strays=0.05)
    whole = calibrated(300, **settings).predict(rows)
    assert whole.drop("answer").equals(calibrated(300, max_error=None, **settings).predict(rows))
    monitor = calibrated(300, **settings)
    singly = [monitor.predict_one(row).answer for row in rows[:100].to_dicts()]
    monitor = reloaded(monitor)
    assert monitor.predict(rows[:100])["answer"].to_list() == singly
    assert singly + monitor.predict(rows[100:])["answer"].to_list() == whole["answer"].to_list()
    assert set(whole["answer"]) == {"a", None}


def aged(rows, broken=False):
    """Add an input, which is a sentinel where `broken` says so."""
    age = pl.Series(np.random.default_rng(len(rows)).uniform(20, 80, len(rows)))
    return rows.with_columns(x_age=pl.when(broken).then(-999.0).otherwise(age))


@slow
def test_rows_with_a_broken_input_are_deferred_and_their_labels_leave_the_cut_alone():
    monitor, hit = cpmon.Monitor(max_error=TARGET), pl.col("id") % 3 == 0
    monitor.calibrate(aged(rows_of(2000, seed=99)))
    rows = aged(rows_of(5000), hit).with_columns(label=pl.when(hit).then(pl.lit("c")).otherwise("label"))
    monitor.predict(rows[:500].drop("label"))
    results, rows = served(reloaded(monitor), rows[500:], delay=1), rows[500:]
    broken = rows["x_age"] < 0
    assert results.filter(broken)["answer"].is_null().all()
    share, error = share_and_error(results.filter(~broken), rows.filter(~broken))
    assert error < 1.3 * TARGET
    assert share > 0.85 * best_share(rows.filter(~broken))


@slow
def test_labels_can_show_that_a_broken_input_does_no_harm_but_not_that_the_next_does_none():
    monitor, rows = (
        cpmon.Monitor(max_error=TARGET),
        aged(rows_of(14_000), ~pl.col("id").is_between(6000, 12_999)),
    )
    monitor.calibrate(aged(rows_of(2000, seed=99)))
    assert monitor.predict(rows[:1000].drop("label"))["answer"][200:].is_null().all()
    share, error = share_and_error(served(monitor, rows[1000:13_000])[2000:5000], rows[3000:6000])
    assert error < 1.3 * TARGET
    assert share > 0.85 * best_share(rows)
    assert monitor.predict(rows[13_000:].drop("label"))["answer"][200:].is_null().all()


@slow
def test_a_debt_from_late_labels_does_not_stop_all_answers_once_labels_are_prompt():
    monitor, late, rows = calibrated(), rows_of(2000, 1, strays=0.1), rows_of(5000, first=2000)
    served(monitor, late, step=2000)
    share, error = share_and_error(monitor.predict(rows)[2000:], rows[2000:])
    assert error < 1.3 * TARGET
    assert share > 0.8 * best_share(rows)


def test_a_bad_row_has_no_answer_and_a_group_may_be_named_answer():
    row = {"p_a": 1.0, "p_b": 0.0, "p_c": 0.0}
    assert calibrated().predict([row, row | {"p_a": 7.0}])["answer"].to_list() == ["a", None]
    grouped = cpmon.Monitor(method="split", by="answer")
    assert grouped.predict([row | {"answer": "yes"}])["answer"].to_list() == ["yes"]


def test_the_summary_and_the_gauges_count_the_answers():
    monitor, rows = calibrated(), rows_of(1500, strays=0.01)
    share, error = share_and_error(results := monitor.predict(rows), rows)
    found = monitor.status()["answers"]
    assert [found[key] for key in ("share", "error", "target")] == pytest.approx([share, error, TARGET])
    assert found["recent_share"] == pytest.approx(results["answer"][-1000:].is_not_null().mean())
    assert all(isinstance(note, str) for note in monitor.status()["notes"])
    (registry := CollectorRegistry()).register(cpmon.Collector(monitor))
    assert registry.get_sample_value("cpmon_answers_error", {"monitor": "model"}) == found["error"]


@slow
def test_wrong_answers_open_an_incident_that_shows_them_and_later_closes():
    monitor = calibrated()
    served(monitor, rows_of(6000))
    assert monitor.status()["incidents"] == []
    results = served(monitor, rows_of(1000, 1, strays=0.3, first=6000), step=1000)
    (incident,) = (each for each in monitor.status()["incidents"] if each["kind"] == "answers")
    assert (incident["severity"], incident["closed"]) == ("critical", None)
    assert incident["since_row"] == pytest.approx(6000, abs=150)
    assert "none of the model's classes" in incident["cause"]
    answered = set(results.drop_nulls("answer")["id"].cast(pl.String))
    assert len(incident["examples"]) == 20
    assert all(each["id"] in answered and each["label"] != "a" for each in incident["examples"])
    served(monitor, rows_of(10_000, 2, first=7000))
    assert [bool(x["closed"]) for x in monitor.status()["incidents"] if x["kind"] == "answers"] == [True]


@slow
def test_the_incident_names_the_version_whose_answers_are_wrong():
    monitor = calibrated()
    served(monitor, rows_of(4000).with_columns(model_version=pl.lit("v1")))
    served(monitor, rows_of(1000, 1, 0.3, 4000).with_columns(model_version=pl.lit("v2")), step=1000)
    (incident,) = (each for each in monitor.status()["incidents"] if each["kind"] == "answers")
    assert incident["where"] == [{"column": "model_version", "values": ["v2"]}]


@slow
@pytest.mark.parametrize("check", checks.OBSERVER_CHECKS)
def test_the_observer_conforms_when_it_has_answers_to_watch(check):
    trial = Trial(Answers, "classification", {})
    trial.settings["max_error"] = 0.2
    check(trial)
    assert trial.replay(trial.log()).summary["answers"]["labelled"] > 100


@slow
@pytest.mark.parametrize("step", [700, 20_000])
def test_harder_traffic_opens_a_warning_before_any_label(step):
    usual, harder = rows_of(12_000), rows_of(12_000, 1).filter(pl.col("p_a") < 0.93)[:4000]
    rows, monitor = (
        pl.concat([usual[:8000], harder, usual[8000:]]).drop("id", "label"),
        calibrated(method="auto"),
    )
    for call in rows.iter_slices(step):
        monitor.predict(call)
    (incident,) = (each for each in monitor.status()["incidents"] if "deferred" in each["what"])
    assert (incident["kind"], incident["since_row"], incident["closed"]) == ("estimate", 8000, "unknown")


@slow
def test_hard_hours_of_every_day_open_no_warning():
    rows, monitor = rows_of(24_000).with_columns(day=pl.col("id") % 4).sort("day", "p_a"), calibrated()
    monitor.predict(rows.drop("id", "label").with_columns(timestamp=1.8e9 + 14.4 * pl.int_range(24_000)))
    assert [each for each in monitor.status()["incidents"] if "deferred" in each["what"]] == []


def days_of(hardness, seed=0):
    """Return 1,000 rows a day. A day's hardness is the share of its rows that are drawn from the doubtful ones."""
    rng, pool = np.random.default_rng(seed), rows_of(20_000, seed).sort("p_a")
    hard = rng.random(1000 * len(hardness)) < np.repeat(hardness, 1000)
    rows = pool[rng.integers(np.where(hard, 6000, len(pool)))].drop("id")
    return rows.with_columns(timestamp=20_000 * 86_400 + 86.4 * (pl.int_range(len(rows)) + 0.5))


WEEK = [0] * 5 + [0.6] * 2
CYCLES = {
    "weekends warn once": ([0] * 2, WEEK * 8, [5]),
    "and not at all if the calibration has one": (WEEK, WEEK * 8, []),
    "a spell that lasts warns": ([0] * 2, WEEK * 3 + [0] * 5 + [0.6] * 7, [5, 26]),
    "so does a higher one": ([0] * 2, [0] * 5 + [0.4] * 2 + [0] * 5 + [1] * 2, [5, 12]),
    "and one that had been forgotten": ([0] * 2, WEEK + [0] * 42 + WEEK + [0], [5, 54]),
    "a long fault is no cycle": ([0] * 2, [0.6] * 8 + WEEK + [0], [0, 13]),
    "a calm day does not split a fault": ([0] * 2, [0.6] * 6 + [0] + [0.6] * 6, [0]),
}


@slow
@pytest.mark.parametrize("case", CYCLES)
def test_a_cycle_of_hard_days_warns_once_at_the_most(case):
    before, days, expected = CYCLES[case]
    monitor = cpmon.Monitor(max_error=TARGET)
    monitor.calibrate(days_of(before, 1))
    for call in days_of(days).drop("label").iter_slices(17_500):
        monitor.predict(call)
        monitor = reloaded(monitor)
    found = [each["since_row"] for each in monitor.status()["incidents"]]
    assert sorted(found) == pytest.approx([1000 * day for day in expected], abs=50)


@slow
def test_a_cycle_without_timestamps_warns_once():
    monitor = calibrated(method="auto")
    monitor.predict(days_of(WEEK * 6).drop("label", "timestamp"))
    assert len(monitor.status()["incidents"]) == 1


@slow
@pytest.mark.parametrize("step", [500, 20_000])
def test_a_spell_that_frozen_sets_warn_of_gets_no_second_incident(step):
    monitor = calibrated()
    for call in days_of(WEEK + [0] * 4).drop("label").iter_slices(step):
        monitor.predict(call)
    assert [each["kind"] for each in monitor.status()["incidents"]] == ["estimate"]


def test_a_filter_holds_the_error_among_what_it_lets_through():
    rng = np.random.default_rng(0)
    chance = rng.beta(0.5, 0.5, 12_000)
    rows = pl.DataFrame({"p_good": chance, "label": np.where(rng.random(12_000) < chance, "good", "bad")})
    monitor = cpmon.Monitor(method="split", max_error=TARGET, options={"only": "good"})
    monitor.calibrate(rows[:4000])
    results = monitor.predict(rows[4000:])
    assert set(results["answer"]) == {"good", None}
    assert share_and_error(results, rows[4000:])[1] == pytest.approx(TARGET, abs=0.012)


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({}, log("regression", 50), "needs a classifier's probabilities"),
        ({}, [{"set": ["a"], "label": "a"}], "needs a classifier's probabilities"),
        ({"options": {"only": "d"}}, rows_of(50), "the classes are a, b, c"),
        ({"max_error": 3}, rows_of(50), "less than 1"),
        ({"answerer": "aci"}, rows_of(50), "unknown answerer"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, rows, message):
    with pytest.raises(cpmon.InputError, match=message):
        cpmon.Monitor(**{"max_error": TARGET} | settings).predict(rows)


def test_another_answerer_may_take_its_place_and_fails_whole():
    class Sure(Answerer):
        name = "sure"

        def answers(self, block, broken):
            if (block.outputs == 1).any():
                raise ValueError("too sure")
            return block.outputs.max(axis=1) >= 1 - self.setup.max_error

    monitor, rows = calibrated(answerer="sure", plugins=[Sure]), rows_of(50)
    with pytest.raises(cpmon.PluginError, match="sure"):
        monitor.predict(rows.with_columns(p_a=1.0, p_b=0.0, p_c=0.0))
    assert monitor.predict(rows)["answer"].is_not_null().to_list() == (rows["p_a"] >= 0.95).to_list()
