import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import polars as pl
import prometheus_client
import pytest

import cpmon
from cpmon.monitor import runtime_of
from cpmon.watch import metrics
from scripted import START, replayed
from serving import samples
from traffic import calibrated, log

VERIFIED = "cpmon_verified_until_timestamp_seconds"


def page(*monitors, **options):
    registry = prometheus_client.CollectorRegistry()
    registry.register(cpmon.Collector(*monitors, **options))
    return prometheus_client.generate_latest(registry).decode()


def named(found, name):
    return {key[1:]: value for key, value in found.items() if key[0] == f"cpmon_{name}"}


def test_before_any_data_counters_are_zero_and_no_coverage_is_made_up():
    found = samples(page(cpmon.Monitor("m")))
    assert {value for key, value in found.items() if key[0].endswith("_total")} == {0}
    assert named(found, "labels_total") == {("auto", "m"): 0, ("baseline", "m"): 0}
    assert list(named(found, "regime").values()) == [0] * 4
    assert found["cpmon_target_coverage_ratio", "m"] == 0.9
    assert not named(found, "coverage_ratio") | named(found, "last_label_timestamp_seconds")


def test_a_case_worked_by_hand():
    monitor = calibrated(name="m")
    runtime_of(monitor).clock = 1000.0
    monitor.predict({"id": [1, 2, 3, 4], "prediction": [0, 0, 0, None]})
    runtime_of(monitor).clock = 1060.0
    monitor.observe({"id": [1, 2, 9], "label": [18, 19, 0]})
    found = samples(page(monitor))
    of_monitor = {"predictions_total": 3, "pending_predictions": 1, "waiting_labels": 1, "warming_up": 0}
    of_monitor |= {"rejected_rows_total": 1, "label_delay_seconds": 60, "last_label_timestamp_seconds": 1060}
    of_method = {"labels_total": 2, "misses_total": 1, "coverage_ratio": 0.5, "served": 1, "active_method": 1}
    of_method |= {"sets_total": 3, "set_size_total": 3 * 36, "infinite_sets_total": 0, "coverage_alarm": 0}
    assert {name: found[f"cpmon_{name}", "m"] for name in of_monitor} == of_monitor
    assert {name: found[f"cpmon_{name}", "split", "m"] for name in of_method} == of_method


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_the_size_metrics_give_the_summarys_mean_size_though_some_sets_are_infinite(task):
    monitor = cpmon.Monitor("m", method="split", warmup=30)
    monitor.predict(log(task, 60))
    found, summary = samples(page(monitor)), monitor.status()
    total, count = (found[f"cpmon_{name}_total", "split", "m"] for name in ("set_size", "sized_sets"))
    assert summary["infinite"] > 0.1
    assert total / count == pytest.approx(summary["mean_size"])


def test_the_collector_follows_its_monitors():
    registry, collector, monitor = (
        prometheus_client.CollectorRegistry(),
        cpmon.Collector(),
        calibrated(name="m"),
    )
    registry.register(collector)
    collector.add(monitor)
    monitor.predict_one({"id": 1, "prediction": 0})
    monitor.observe_one(1, 0)
    assert registry.get_sample_value("cpmon_labels_total", {"monitor": "m", "method": "split"}) == 1
    with pytest.raises(cpmon.InputError, match="two monitors are named 'm'"):
        collector.add(cpmon.Monitor("m"))
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(cpmon.Collector())
    collector.remove("m")
    assert registry.get_sample_value("cpmon_monitors") == 0


def test_a_failing_canary_shows_under_its_version():
    monitor, row = calibrated(name="m", alpha=[0.1, 0.2]), np.arange(4000)
    canary = row % 20 == 0
    labels = np.where(canary, 100, np.random.default_rng(0).uniform(0, 18, len(row)))
    monitor.predict({"model_version": np.where(canary, "new", "old"), "prediction": 0 * row, "label": labels})
    found = samples(page(monitor))
    alarms = {
        key for key, value in named(found, "part_coverage_alarm").items() if value and key[1] == "split"
    }
    assert alarms == {("0.1", "split", "new", "m"), ("0.2", "split", "new", "m")}
    assert (found["cpmon_failing", "m"], found["cpmon_predictions_total", "m"]) == (1, 4000)


def test_series_are_bounded_and_keep_the_worst(monkeypatch):
    monkeypatch.setattr(metrics, "MOST", 3)
    store = np.arange(2000) % 10
    rows = pl.DataFrame({"store": store, "prediction": 0 * store, "label": np.where(store == 7, 100, 1)})
    segmented, grouped = (
        cpmon.Monitor(key[0], method="split", **{key: "store"}) for key in ("segment", "by")
    )
    for monitor in segmented, grouped:
        monitor.calibrate(rows.with_columns(label=2))
        monitor.predict(rows)
    found = samples(page(segmented, grouped))
    assert len(named(found, "segment_coverage_ratio")) == len(named(found, "part_predictions_total")) == 3
    assert found["cpmon_segment_coverage_ratio", "s", "7"] == 0
    assert found["cpmon_part_coverage_alarm", "0.1", "7", "split", "b"] == 1


def test_incidents_show_by_id_kind_and_severity_and_by_nothing_of_the_users():
    private = {"where": [{"column": "secret", "values": ["secret"]}], "examples": [{"id": "secret"}]}
    script = (
        {"kind": "coverage", "since": START, "closed": True},
        {"kind": "data", "since": START + 60, **private},
    )
    text = page(replayed(*script, {"kind": "data"}, name="m").monitor)
    found = samples(text)
    assert named(found, "incident_open") == {
        ("1", "coverage", "m", "critical"): 0,
        ("2", "data", "m", "warning"): 1,
        ("3", "data", "m", "warning"): 1,
    }
    assert named(found, "incident_since_timestamp_seconds") == {("2", "data", "m", "warning"): START + 60}
    counts = named(found, "open_incidents")
    assert (len(counts), sum(counts.values()), counts["data", "m", "warning"]) == (7, 2, 2)
    assert [key for key, value in named(found, "verdict").items() if value] == [("m", "at_risk")]
    assert "secret" not in text


def test_of_many_incidents_the_critical_and_the_latest_closed_keep_their_series(monkeypatch):
    monkeypatch.setattr(metrics, "MOST", 2)
    monkeypatch.setattr(metrics, "CLOSED", 1)
    script = [{"kind": "data", "closed": True}] * 3 + [{"kind": "data"}] * 3 + [{"kind": "slice"}]
    found = samples(page(replayed(*script, name="m").monitor))
    assert {key[0]: value for key, value in named(found, "incident_open").items()} == {"3": 0, "4": 1, "7": 1}
    assert found["cpmon_open_incidents", "data", "m", "warning"] == 3


@pytest.mark.parametrize(("until", "values"), [("1970-01-02T00:00:00+00:00", [86400]), (None, [])])
def test_the_end_of_the_evidence_is_a_timestamp_if_it_is_known(until, values):
    families = metrics.families([cpmon.Monitor().status() | {"verified_until": until}])
    assert [each.value for family in families for each in family.samples if each.name == VERIFIED] == values


@pytest.mark.slow
def test_only_a_batch_job_says_when_it_ran(command, tmp_path):
    log("regression", 10).write_parquet(tmp_path / "log.parquet")
    before = time.time()
    command("replay", "log.parquet", "--method=split", "--name=m", "--metrics-file=m.prom", cwd=tmp_path)
    assert before <= samples((tmp_path / "m.prom").read_text())["cpmon_last_run_timestamp_seconds", "m"]
    assert not named(samples(page(cpmon.Monitor())), "last_run_timestamp_seconds")


def test_every_metric_passes_promtool_and_is_in_the_manual(require):
    require(shutil.which("promtool"), "needs promtool")
    odd = 'a "b"\n\\'
    monitor = cpmon.Monitor(odd, segment="shop")
    rows = log("classification", 3000, change=1500).with_columns(shop=pl.lit(odd), model_version=pl.lit("7"))
    runtime_of(monitor).clock = 0.0
    monitor.calibrate(rows[:1000])
    monitor.predict(rows[1000:].with_columns(p_a=pl.when(pl.col("id") != "r2000").then("p_a")))
    monitors = monitor, replayed({"kind": "data", "since": START}).monitor
    text = page(*monitors, batch=True)
    names = [*metrics.HELP, *(gauge["name"] for each in monitors for gauge in each.status()["gauges"])]
    assert {key[0] for key in samples(text)} | {VERIFIED} == {f"cpmon_{name}" for name in names}
    done = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")
    manual = (Path(__file__).parents[1] / "docs" / "metrics.md").read_text()
    assert [name for name in names if f"`cpmon_{name}`" not in manual] == []
