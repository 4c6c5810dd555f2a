"""Each plugin in examples/plugins is short, conforms, and does what it is for."""

import itertools
import os
import runpy
from pathlib import Path

import polars as pl
import pytest
from prometheus_client import CollectorRegistry

import cpmon
from cpmon.testing import assert_conforms, example_rows
from serving import CALIBRATION, Process

FOLDER = Path(__file__).parents[1] / "examples" / "plugins"
NAMES = {"cautious": "Cautious", "by_class": "ByClass", "stuck": "Stuck", "streak": "Streak"}
PLUGINS = {name: runpy.run_path(str(FOLDER / f"{name}.py"))[cls] for name, cls in NAMES.items()}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_is_short_is_linked_and_conforms(path):
    assert len(path.read_text().splitlines()) < 40
    assert f"(../examples/plugins/{path.name})" in (FOLDER.parents[1] / "docs" / "plugins.md").read_text()
    assert_conforms(PLUGINS[path.stem], {"ratios": {"a": 2}} if path.stem == "by_class" else None)


def test_cautious_keeps_coverage_under_drift_without_arrays():
    log = example_rows("regression", 4000, change=1500)
    summary = cpmon.replay(log, warmup=500, method="cautious", plugins=[PLUGINS["cautious"]]).summary
    assert summary["coverage"] == pytest.approx(0.9, abs=0.005)
    assert summary["methods"]["baseline"]["coverage"] < 0.85
    assert "numpy" not in (FOLDER / "cautious.py").read_text()


def test_by_class_gives_each_class_the_threshold_of_the_paper():
    """Nine scores of weight 1 hold 0.9 of all weight beside a test point of 1, and less beside one of 2."""
    options = {"ratios": {"b": 2}}
    monitor = cpmon.Monitor(method="by_class", score="lac", options=options, plugins=[PLUGINS["by_class"]])
    monitor.calibrate([{"p_a": 0.8, "p_b": 0.1, "p_c": 0.1, "label": "a"}] * 9)
    sets = monitor.predict([{"p_a": 0.9, "p_b": 0.0, "p_c": 0.1}, {"p_a": 0.1, "p_b": 0.0, "p_c": 0.9}])[
        "set"
    ]
    assert sets.to_list() == [["a", "b"], ["b", "c"]]


def test_stuck_names_what_evidence_does_not_and_hides_nothing():
    log = example_rows("regression", 3000, change=2000)
    stale = pl.int_range(pl.len()).is_between(1000, 1011)
    log = log.with_columns(prediction=pl.when(stale).then(log["prediction"][1000]).otherwise("prediction"))
    settings = {"warmup": 500, "method": "split", "detect": True, "plugins": [PLUGINS["stuck"]]}
    alone = cpmon.replay(log, **settings)
    both = cpmon.replay(log, detector=["evidence", "stuck"], **settings)

    differs = (both.rows["regime"] != alone.rows["regime"]).arg_true()
    assert differs.to_list() == list(range(504, 512))
    assert set(alone.rows["regime"][differs]) == {"stationary"}
    assert set(both.rows["regime"][differs]) == {"drift"}
    began, ended, *rest = both.summary["regime_changes"]
    assert (began["evidence"], ended["evidence"]) == (
        "The last 5 outputs are the same.",
        "The outputs vary again.",
    )
    assert rest
    assert rest == alone.summary["regime_changes"]


LABELS = [0, 99, 99, 0, 99, 99, 99, 0, 99]
ROWS = [{"id": i, "prediction": 0, "label": label} for i, label in enumerate(LABELS)]
LONGEST = max(len(list(run)) for label, run in itertools.groupby(LABELS) if label)


def test_streak_shows_in_a_collector():
    monitor = cpmon.Monitor(name="m", method="split", observers=["streak"], plugins=[PLUGINS["streak"]])
    registry = CollectorRegistry()
    registry.register(cpmon.Collector(monitor))
    monitor.calibrate(CALIBRATION)
    monitor.predict(ROWS)
    assert registry.get_sample_value("cpmon_streak_longest", {"monitor": "m"}) == LONGEST


@pytest.mark.slow
def test_streak_shows_at_the_service(tmp_path, monkeypatch):
    installed = tmp_path / "site" / "streak-1.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: streak\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[cpmon]\nstreak = streak:Streak\n")
    monkeypatch.setenv("PYTHONPATH", f"{installed.parent}{os.pathsep}{FOLDER}", prepend=os.pathsep)
    with Process(tmp_path / "service", "[monitors.m]\nmethod = 'split'\nobservers = ['streak']") as api:
        api.ok("calibrate", CALIBRATION)
        api.ok("predict", ROWS)
        assert api.metrics()["cpmon_streak_longest", "m"] == LONGEST
