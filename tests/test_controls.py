"""Retiring a version, recalibrating, and calibrations that are too small or come in pieces."""

import io

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon.monitor import runtime_of
from cpmon.plugin import Method, hookimpl
from traffic import calibrated, figures, reloaded

DAY = 86_400


def rows(scores, first=0, **columns):
    """Return labelled rows that have these scores."""
    scores = np.asarray(scores, float)
    return pl.DataFrame({"id": first + np.arange(len(scores)), "prediction": 0.0, "label": scores} | columns)


def upper(monitor, **columns):
    return monitor.predict_one({"prediction": 0, **columns}).upper


def by_site(**settings):
    monitor = cpmon.Monitor(method="split", by="site", **settings)
    monitor.calibrate(rows(range(1, 20), site=None))
    return monitor


def retired(monitor):
    flow = runtime_of(monitor).started
    return [flow.names(number) for number in flow.router.retired]


# Retiring


def test_a_version_is_retired_in_every_group_until_it_predicts_again():
    monitor = by_site()
    for site in "ab":
        monitor.predict([{"id": 1, "prediction": 0, "site": site, "model_version": each} for each in (1, 2)])
    monitor.retire(2.0)
    monitor = reloaded(monitor)
    assert retired(monitor) == [("a", "2"), ("b", "2")]
    monitor.observe_one(1, 3)
    assert upper(monitor, id=1, site="a", model_version=2) == 18
    assert len(retired(monitor)) == 2, "neither a label nor a repeat brings it back"
    assert upper(monitor, id=2, site="a", model_version=2) == 18
    assert retired(monitor) == [("b", "2")]


def test_an_unknown_version_is_refused_with_the_known_ones():
    with pytest.raises(cpmon.InputError, match="no row has had a model_version"):
        cpmon.Monitor().retire("v1")
    monitor = calibrated()
    upper(monitor, model_version="v1")
    for version in "v2", None:
        with pytest.raises(cpmon.InputError, match=f"no version {version!r} to retire; the monitor has 'v1'"):
            monitor.retire(version)
    upper(monitor)
    monitor.retire(None)
    assert retired(monitor) == [(None, None)]


def test_a_retired_version_goes_first_at_the_cap_and_leaves_no_trace():
    monitor = calibrated(max_versions=2)
    monitor.predict(rows([1], model_version="old").drop("label"))
    monitor.predict(rows([900] * 200, 1, model_version="bad"))
    monitor.predict(rows([1] * 5, 300, model_version="old"))
    monitor.predict(rows([900] * 1000, 400, model_version="bad"))
    monitor.retire("bad")
    monitor.predict(rows([1] * 1000, 2000, model_version="new"))
    assert [part["model_version"] for part in monitor.status()["parts"]] == ["old", "new"]
    assert retired(monitor) == []


def test_a_new_version_does_not_start_from_a_retired_one():
    monitor = calibrated()
    upper(monitor, model_version="v1")
    monitor.calibrate(rows([500] * 19, model_version="bad"))
    assert upper(monitor, model_version="bad") == 500
    monitor.retire("bad")
    assert upper(monitor, model_version="v2") == 18


@pytest.mark.parametrize("warms_up", [False, True])
def test_a_first_version_starts_from_the_calibration_of_unversioned_traffic(warms_up):
    monitor = cpmon.Monitor(method="split", warmup=19)
    (monitor.predict if warms_up else monitor.calibrate)(rows(range(1, 20)))
    assert upper(monitor) == 18
    assert upper(reloaded(monitor), model_version="v1") == 18


# Recalibrating


@pytest.mark.parametrize("size", [7, 450, 5000])
def test_recalibrating_equals_calibrating_on_the_latest_thousand_rows(size):
    log, monitor = rows(np.random.default_rng(0).exponential(size=3500) * np.arange(3500)), calibrated()
    for place, part in enumerate(log.iter_slices(size)):
        monitor.predict(part)
        monitor = reloaded(monitor) if place == 3 else monitor
    assert monitor.recalibrate() == ([{"group": None, "model_version": None, "rows": 1000}], [])
    assert upper(monitor) == upper(calibrated(log["label"][-1000:]))
    monitor.recalibrate(last=50)
    assert upper(monitor) == upper(calibrated(log["label"][-50:]))


def test_auto_starts_afresh_from_the_drifted_rows():
    rng, monitor = np.random.default_rng(0), cpmon.Monitor()
    monitor.calibrate(rows(rng.normal(size=1000), x_a=rng.normal(size=1000)))
    monitor.predict(drifted := rows(4 * rng.normal(size=1500), x_a=rng.normal(size=1500)))
    assert monitor.status()["regime"] != "stationary"
    (twin := reloaded(monitor)).calibrate(drifted[-1000:])
    monitor.recalibrate()
    assert monitor.status()["regime"] == "stationary"
    later = {"prediction": np.zeros(50), "x_a": rng.normal(size=50)}
    assert monitor.predict(later).equals(twin.predict(later))


def test_each_serving_part_is_recalibrated_on_its_own_rows_or_keeps_its_calibration():
    monitor = by_site(alpha=[0.1, 0.2])
    monitor.predict(rows([5] * 300, site="a", model_version="v1"))
    monitor.predict(rows([7] * 200, site="b", model_version="v1"))
    monitor.predict(rows([9] * 200, 1000, site="a", model_version="v2"))
    monitor.predict(rows([9] * 40, site="c", model_version="v1"))
    monitor.retire("v2")
    with pytest.warns(cpmon.CalibrationWarning, match="for c/v1: there are 40 usable labelled rows, and 100"):
        result = monitor.recalibrate()
    assert [(each["group"], each["rows"]) for each in result.calibrated] == [("a", 300), ("b", 200)]
    assert result.too_few == [{"group": "c", "model_version": "v1", "rows": 40, "needed": 100}]
    assert [upper(monitor, site=site, model_version="v1") for site in "abc"] == [5, 7, 18]
    assert upper(monitor, site="a", model_version="v2") == 18


def test_quick_labels_do_not_stand_for_their_cohort():
    rng, count = np.random.default_rng(0), 8000
    scores, times = rng.exponential(size=count), 1.7e9 + 600 * np.arange(count)
    log, monitor = rows(scores, timestamp=times), calibrated()
    known = times + DAY * np.minimum(5 * scores, 12)
    for day in np.arange(times[0], times[-1], DAY):
        monitor.predict(log.filter((day <= times) & (times < day + DAY)).drop("label"))
        due = (day <= known) & (known < day + DAY)
        monitor.observe(log.with_columns(label_timestamp=known).filter(due)["id", "label", "label_timestamp"])
    monitor.recalibrate()
    latest_known = scores[known < times[-1]][-1000:]
    assert np.quantile(latest_known, 0.9) < 1.6
    assert upper(monitor) == pytest.approx(np.log(10), rel=0.12)


@pytest.mark.parametrize("batch", [False, True])
def test_neither_a_sorted_dump_nor_a_sorted_batch_biases_the_sample(batch):
    scores, found = np.random.default_rng(0).random(6000), []
    log = rows(np.sort(scores), timestamp=1.7e9) if batch else rows(scores)
    for size in 700, 6000:
        monitor = calibrated()
        monitor.predict(log.drop("label"))
        for labels in log.sort("label")["id", "label"].iter_slices(size):
            monitor.observe(labels)
            monitor.status()
        monitor.recalibrate()
        found.append(upper(monitor))
    assert found[0] == found[1] == pytest.approx(0.9, abs=0.03)


def test_rows_from_before_the_users_calibration_may_be_another_models():
    monitor = calibrated()
    monitor.predict(rows([500] * 300))
    monitor.calibrate(rows(range(1, 20)))
    monitor.predict(rows([3] * 150, 300))
    for _ in range(2):
        assert monitor.recalibrate().calibrated[0]["rows"] == 150
    assert upper(monitor) == 3


def test_the_rows_kept_for_recalibrating_are_bounded():
    monitor = calibrated()
    for first in range(0, 20_000, 250):
        monitor.predict(rows([1] * 250, first))
        monitor.status()
        assert (
            sum(len(each.row) for each in runtime_of(monitor).flow.router.calibrator.recent._pieces) <= 3000
        )


def test_a_recalibration_that_fails_changes_nothing():
    class Picky(Method):
        name = "picky"

        @hookimpl
        def threshold_correction(self, threshold):
            return threshold

        def calibrate(self, block, score):
            assert len(block) < 100

    monitor = calibrated(method="picky", plugins=[Picky])
    monitor.predict(rows([3] * 150))
    before = monitor.status()
    with pytest.raises(cpmon.PluginError):
        monitor.recalibrate()
    assert monitor.status() == before
    assert monitor.recalibrate(last=50).calibrated[0]["rows"] == 50


def test_recalibrating_is_refused_where_it_means_nothing():
    audit = cpmon.Monitor()
    audit.record({"lower": [0], "upper": [1], "label": [0.5]})
    for monitor, last, words in (
        (audit, None, "only audits"),
        (cpmon.Monitor(), None, "no version is serving"),
        (calibrated(), None, "no version is serving"),
        (calibrated(), 0, "last must be"),
    ):
        with pytest.raises(cpmon.InputError, match=words):
            monitor.recalibrate(last)


# Calibrations that are too small, or come in pieces


@pytest.mark.parametrize("method", ["split", "auto"])
def test_too_few_rows_never_replace_a_calibration_that_works(method):
    monitor, twin = calibrated(method=method), calibrated(method=method)
    assert upper(monitor) == upper(twin)
    monitor.calibrate(rows([1] * 5))
    monitor = reloaded(monitor)
    monitor.calibrate(rows([1] * 3, 5))
    with pytest.warns(cpmon.CalibrationWarning, match="8 usable rows.*at least 9.*stays in use") as caught:
        assert upper(monitor) == upper(twin)
    assert caught[0].filename == __file__
    assert figures(reloaded(monitor), "calibration", "notes") == (19, [str(caught[0].message)])
    for first in range(9):
        monitor.calibrate(rows([2], first))
    assert upper(monitor) < 5
    assert figures(monitor, "calibration", "notes") == (9, [])


def test_the_smallest_alpha_decides_for_all_and_a_new_version_keeps_what_it_inherits():
    monitor = calibrated(range(1, 100), alpha=[0.2, 0.02])
    monitor.calibrate(rows([1] * 20, model_version="v1"))
    with pytest.warns(cpmon.CalibrationWarning, match="at least 49"):
        one = monitor.predict_one({"prediction": 0, "model_version": "v1"})
    assert [each.upper for each in one.levels.values()] == [80, 98]


def test_a_calibration_in_pieces_takes_effect_whole_under_traffic():
    monitor, log = calibrated(), rows(range(1, 100))
    monitor.calibrate(rows([900] * 50, 500), piece=(1, 2))
    for number, piece in enumerate(log.iter_slices(33), 1):
        assert upper(monitor) == upper(monitor, model_version=f"v{number}") == 18
        assert "pieces" in monitor.status()["notes"][-1]
        assert monitor.calibrate(piece, piece=(number, 3)).accepted == 33
        monitor = reloaded(monitor)
    assert upper(monitor) == upper(monitor, model_version="v3") == 90
    assert figures(monitor, "calibration", "notes") == (99, [])


@pytest.mark.parametrize(
    ("piece", "count", "words"),
    [
        ((3, 3), 5, "piece 2 of 3 is due"),
        ((2, 4), 5, "piece 2 of 3 is due"),
        ((2, 3), 0, "has no rows"),
        ((0, 3), 5, "from 1"),
        ("2/3", 5, "from 1"),
    ],
)
def test_a_wrong_piece_changes_nothing(piece, count, words):
    monitor, files = calibrated(), [io.BytesIO(), io.BytesIO()]
    monitor.calibrate(rows([1] * 5), piece=(1, 3))
    monitor.save(files[0])
    with pytest.raises(cpmon.InputError, match=words):
        monitor.calibrate(rows([1] * count, 5), piece=piece)
    monitor.save(files[1])
    assert files[0].getvalue() == files[1].getvalue()


# The sets that are served


def test_the_flow_knows_that_sets_are_served_only_once_a_prediction_has_succeeded():
    monitor = calibrated()
    monitor.record(rows([1]))
    with pytest.raises(cpmon.InputError):
        monitor.predict({"id": [5]})
    assert not runtime_of(monitor).flow.serves
    upper(monitor)
    assert runtime_of(monitor).flow.serves
    assert runtime_of(reloaded(monitor)).flow.serves


def test_served_must_name_a_watched_method():
    assert cpmon.replay(rows(range(99)), served="baseline").monitor.config.served == "baseline"
    with pytest.raises(cpmon.InputError, match="must be 'aci', 'baseline' or 'logged'"):
        cpmon.Monitor(method="aci", served="split")
    with pytest.raises(cpmon.InputError, match="only audits"):
        cpmon.Monitor(served="baseline").record({"lower": [0], "upper": [1]})
    (audit := cpmon.Monitor()).record({"lower": [0], "upper": [1]})
    with pytest.raises(cpmon.InputError, match="only audits"):
        audit.adjust(served="auto")
