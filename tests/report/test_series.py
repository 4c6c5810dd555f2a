import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon.report.series import capture
from cpmon.watch import explanation
from traffic import calibrated, log


def drawn(frame, **settings):
    result = cpmon.replay(frame, **{"warmup": 1000, "method": "aci"} | settings)
    return result, capture(result.monitor, 9).drawn


def test_coverage_size_and_examples_are_those_of_the_result_rows():
    frame = log("regression", 7000, change=4000)
    result, [series] = drawn(frame)
    rows, ends, line = result.rows, series.edges[1:].astype(int), series.rolling("aci")
    step = ends[0]
    assert (series.end, line.labels) == (6000, 512)
    whole = (ends >= 512) & (ends % step == 0)
    expected = rows["covered"].cast(pl.Float64).rolling_mean(512).to_numpy()[ends[whole] - 1]
    assert line.coverage[whole] == pytest.approx(expected)
    assert line.high[whole] - 0.9 == pytest.approx(2.576 * 0.3 / 512**0.5)

    widths = (rows["upper"] - rows["lower"]).to_numpy()
    assert series.size("aci")[3] == pytest.approx(widths[3 * step : 4 * step].mean())
    firsts = np.column_stack([rows["lower"], rows["upper"], frame["label"][1000:]])[::step]
    assert pytest.approx(firsts) == series.examples()[1:].T


@pytest.mark.slow
def test_the_band_holds_a_method_on_target_99_times_in_100():
    rng, outside = np.random.default_rng(0), []
    for _ in range(8):
        monitor = cpmon.Monitor()
        monitor.record(pl.DataFrame({"lower": 0.0, "upper": 0.9, "label": rng.random(120_000)}))
        line = capture(monitor, 1).drawn[0].rolling("logged")
        outside += [*((line.coverage < line.low) | (line.coverage > line.high))]
    assert 0.003 < np.mean(outside) < 0.02


def test_the_band_goes_by_the_number_of_labels_and_not_their_weight():
    rng = np.random.default_rng(0)
    label = pl.Series(np.where(rng.random(50_000) < 0.1, rng.random(50_000), np.nan), nan_to_null=True)
    monitor = cpmon.Monitor()
    monitor.record(pl.DataFrame({"lower": 0.0, "upper": 0.9, "label": label, "label_probability": 0.1}))
    line = capture(monitor, 1).drawn[0].rolling("logged")
    first = np.flatnonzero(np.isfinite(line.coverage))[0]
    assert 500 <= line.labels < 550
    assert first >= 3


def test_rows_that_await_their_labels_have_no_coverage():
    monitor = calibrated()
    monitor.record({"id": range(2000), "prediction": [0] * 2000, "label": [1] * 1000 + [None] * 1000})
    [series] = capture(monitor, 1).drawn
    known = np.isfinite(series.rolling("split").coverage)
    assert series.edges[:-1][known].max() < 1000 <= series.edges[1:][known].max()


def test_a_version_is_drawn_on_the_rows_of_its_alarms():
    frame = log("regression", 6000, change=5000)
    versions = pl.when(pl.int_range(6000) < 3000).then(1).otherwise(1 + pl.int_range(6000) % 2)
    _, parts = drawn(
        frame.with_columns(model_version=versions), method="split", warmup=None, calibration=frame[:999]
    )
    [new] = [series for series in parts if series.part["model_version"] == "2"]
    [(rose, _)] = explanation.alarms(new.part, "baseline", new.end)
    assert (new.edges[0], new.end) == (3001, 6000)
    assert 5000 < rose < 5100
    assert 5000 < new.edges[1:][new.rolling("baseline").coverage < 0.8][0] < 5200


@pytest.mark.parametrize(
    ("start", "step", "expected"),
    [(1.7e9, 3600, ["7 Jan", "2024"]), (1.7e9, 60, ["15 Nov", "19:33"]), (0, 1, [])],
)
def test_rows_have_dates_where_timestamps_are_times(start, step, expected):
    frame = log("regression", 3000).with_columns(timestamp=start + step * pl.int_range(3000))
    assert drawn(frame)[1][0].when(280) == expected


def test_a_snapshot_stays_as_it_was():
    monitor = calibrated()
    monitor.record({"prediction": [0] * 99, "label": [1] * 99})
    [series] = capture(monitor, 1).drawn
    monitor.record({"prediction": [0] * 5000, "label": [99] * 5000})
    assert np.nanmin(series.rolling("split").coverage) == 1
