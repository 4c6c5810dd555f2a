"""A `blind` incident is open while cpmon cannot tell, and the usual ways of labels open none."""

import polars as pl
import pytest

import cpmon
from days import DAY, START, Traffic, day_of, live_through, monitor_of, replayed, verdicts

LIVE, DAYS, LABEL, DUE = Traffic(100), pl.col("day"), pl.col("label"), pl.col("label_timestamp")
BROKEN = DAYS.is_between(20, 29)


def only(summary):
    [incident] = summary["incidents"]
    assert (incident["kind"], incident["severity"]) == ("blind", "warning")
    return incident


@pytest.mark.parametrize("trickle", [False, True])
def test_labels_that_stop_are_an_incident_until_they_flow_again(trickle):
    kept = ~BROKEN | ((pl.col("id") % 150 == 149) & trickle)
    summaries = live_through(monitor_of(), LIVE.log(40).with_columns(label=pl.when(kept).then(LABEL)))
    assert (
        verdicts(summaries)[10:20] + verdicts(summaries)[23:30] + verdicts(summaries)[32:]
        == "o" * 10 + "u" * 7 + "o" * 8
    )
    assert "labels have come since" in only(summaries[29])["what"]
    assert day_of(only(summaries[-1])["since"]) == pytest.approx(20, abs=0.1)
    assert day_of(only(summaries[-1])["closed"]) == pytest.approx(30.5, abs=1)


@pytest.mark.parametrize("first", [0, 15])
def test_labels_whose_ids_match_nothing_are_called_so(first):
    monitor, log = monitor_of(), LIVE.log(first + 2)
    for (day,), rows in log.partition_by("day", as_dict=True).items():
        monitor.record(rows.drop("label", "label_timestamp"))
        monitor.observe(rows.select(pl.col("id") + 10**6 * (day >= first), "label"))
        summary = monitor.status()
    assert summary["verdict"] == "unknown"
    assert "200 labels have matched no prediction" in only(summary)["what"]


HEALTHY = {
    "weekly dumps": LIVE.log(70).with_columns(label_timestamp=START + DAY * (DAYS // 7 * 7 + 7)),
    "no labels at weekends": LIVE.log(40).with_columns(
        label_timestamp=DUE + DAY * (7 - DAYS % 7) * (DAYS % 7 > 4)
    ),
    "a holiday, and late labels": Traffic(100, delay=(9, 10)).log(70).filter(~BROKEN),
    "labels take a month": Traffic(100, delay=(30, 40)).log(60),
    "few labels": Traffic(20, labelled=0.05).log(100),
    "some rows are bad": LIVE.log(30).with_columns(prediction=pl.when(pl.col("id") % 25 > 0).then(0.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_the_usual_ways_of_labels_open_none(name):
    assert replayed(HEALTHY[name])["incidents"] == []
    assert live_through(monitor_of(), HEALTHY[name])[-1]["incidents"] == []


def test_a_log_whose_last_labels_are_not_due_needs_its_horizon():
    log = LIVE.log(30).drop("label_timestamp").with_columns(label=pl.when(~BROKEN).then(LABEL))
    assert "label_horizon" in only(replayed(log))["advice"]
    assert replayed(log, label_horizon="12d")["incidents"] == []


def test_labels_that_never_come_are_missed_once_they_are_overdue():
    log = LIVE.log(10).drop("label", "label_timestamp")
    assert replayed(log)["incidents"] == []
    assert only(replayed(log, label_horizon="2d"))["what"].startswith("No labels have come since")


@pytest.mark.parametrize("always", [False, True])
def test_a_group_is_named_if_its_labels_stop_and_not_if_it_never_had_any(always):
    lost = (pl.col("id") % 2 == 1) & ((DAYS >= 20) | always)
    summary = replayed(
        LIVE.log(30).with_columns(site=pl.col("id") % 2, label=pl.when(~lost).then(LABEL)), by="site"
    )
    assert [each["where"] for each in summary["incidents"]] == [[{"column": "site", "values": ["1"]}]] * (
        not always
    )
    assert [part["verdict"] for part in summary["parts"]] == ["ok", "unknown"]


@pytest.mark.slow
@pytest.mark.parametrize("traffic", [LIVE, Traffic(1000, batch=True)], ids=["live", "nightly"])
@pytest.mark.parametrize("share", [0.3, 1])
def test_predictions_that_are_set_aside_are_one_incident(traffic, share):
    lost = BROKEN & (pl.col("id") % traffic.rows < share * traffic.rows)
    log = traffic.log(36).with_columns(prediction=pl.when(~lost).then(0.0))
    summaries = live_through(monitor_of(), log)
    assert (
        verdicts(summaries)[19] + verdicts(summaries)[21:30] + verdicts(summaries)[-1] == "o" + "u" * 9 + "o"
    )
    assert "prediction" in only(summaries[29])["what"].split("The reasons")[1]
    for summary in (summaries[-1], replayed(log)):
        assert day_of(only(summary)["since"]) == pytest.approx(20, abs=0.3)
        assert only(summary)["closed"]


def test_a_label_that_could_belong_to_several_predictions_names_the_way_out():
    monitor = cpmon.Monitor()
    monitor.record([{"id": "a", "timestamp": START + DAY * day, "lower": 0, "upper": 1} for day in range(2)])
    monitor.observe([{"id": "a", "label": 0}])
    assert "--id id,timestamp" in only(monitor.status())["advice"]


STOP = LIVE.log(100).with_columns(label=pl.when(DAYS < 90).then(LABEL))
PASTS = {
    "a pause": STOP.filter(~DAYS.is_between(40, 70)),
    "two outages": STOP.with_columns(
        label=pl.when(~DAYS.is_between(10, 24) & ~DAYS.is_between(45, 59)).then(LABEL)
    ),
    **{
        name: STOP.with_columns(
            pl.col("timestamp") + DAY * days * pl.col("id").is_between(8000, 8000 + rows, "left")
        )
        for name, days, rows in [
            ("a backfill", -60, 100),
            ("rows of 1970", -20_000, 2),
            ("rows of 2036", 3650, 3),
        ]
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("past", PASTS)
def test_no_earlier_oddity_hides_that_labels_have_stopped(past):
    log = PASTS[past].with_columns(label_timestamp=START + DAY * (DAYS + 0.999))
    summaries = live_through(monitor_of(max_age_days=None), log)
    assert verdicts(summaries)[87:90] + verdicts(summaries)[94:] == "ooo" + "u" * 6
    assert 85 < day_of(summaries[-1]["verified_until"]) < 90


def test_labels_that_fall_ever_further_behind_are_an_incident():
    log = Traffic(300).log(50).with_columns(label_timestamp=DUE + 4 * (DUE - START - 20 * DAY).clip(0))
    summaries = live_through(monitor_of(), log)
    assert verdicts(summaries)[19] + verdicts(summaries)[32:] == "o" + "u" * 18
    assert only(summaries[-1])["what"].startswith("Labels are falling behind")


def test_a_version_without_labels_is_named_until_it_serves_no_more():
    new = BROKEN & (pl.col("id") % 5 > 0)
    log = Traffic(300).log(36).with_columns(model_version=1 + new, label=pl.when(~new).then(LABEL))
    summaries = live_through(monitor_of(), log)
    assert only(summaries[29])["where"] == [{"column": "model_version", "values": ["2"]}]
    assert verdicts(summaries)[25:30] + verdicts(summaries)[-1] == "uuuuuo"


def test_a_small_group_whose_rows_are_all_set_aside_is_named():
    log = Traffic(300).log(34).with_columns(site=pl.col("id") % 15)
    log = log.with_columns(prediction=pl.when(~BROKEN | (pl.col("site") != 3)).then(0.0))
    summaries = live_through(monitor_of(by="site"), log)
    assert only(summaries[29])["where"] == [{"column": "site", "values": ["3"]}]
    assert verdicts(summaries)[23:30] + verdicts(summaries)[-1] == "u" * 7 + "o"


def test_served_sets_that_are_no_longer_logged_are_not_ok():
    log = LIVE.log(30).with_columns(lower=pl.when(~BROKEN).then(-1.7), upper=pl.when(~BROKEN).then(1.7))
    assert replayed(log.filter(~BROKEN), served="logged")["verdict"] == "ok"
    assert replayed(log, served="logged")["verdict"] == "unknown"
