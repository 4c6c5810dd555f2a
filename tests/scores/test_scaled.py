import math

import numpy as np
import pytest

import cpmon


def test_normalized_widths_follow_the_scale():
    monitor = cpmon.Monitor(method="split", score="normalized", options={"scale": "sd"})
    scales = np.arange(1.0, 20)[::-1]
    monitor.calibrate({"prediction": [5] * 19, "sd": scales, "label": 5 - scales * np.arange(1, 20)})
    sets = monitor.predict({"prediction": [0, 100], "sd": [0.5, 3]})
    assert sets.select("threshold", "lower", "upper").rows() == [(18, -9, 9), (18, 46, 154)]


@pytest.mark.parametrize("bad", [0, -1, None, math.nan, math.inf])
def test_a_row_without_a_usable_scale_is_set_aside(bad):
    monitor = cpmon.Monitor(method="split", score="normalized")
    monitor.calibrate({"prediction": [0] * 19, "scale": [1] * 19, "label": range(1, 20)})
    assert monitor.predict({"prediction": [0, 0], "scale": [bad, 1]})["upper"].to_list() == [None, 18]
    assert monitor.status()["rejected_reasons"] == {"bad_scale": 1}


def test_rows_without_the_scale_column_are_refused():
    with pytest.raises(cpmon.InputError, match=r"no column 'scale'.*expected error"):
        cpmon.Monitor(method="split", score="normalized").calibrate([{"prediction": 0, "label": 1}])


@pytest.mark.parametrize(("options", "at_zero"), [({}, 1e-12 / 4), ({"floor": 2}, 0.5)])
def test_relative_widths_follow_the_size_of_the_prediction(options, at_zero):
    monitor = cpmon.Monitor(method="split", score="relative", options=options)
    monitor.calibrate({"prediction": [-8, 16] * 10, "label": [-10, 12] * 10})
    sets = monitor.predict({"prediction": [100, -100, 0]})
    assert sets.select("lower", "upper").rows() == [(75, 125), (-125, -75), (-at_zero, at_zero)]


@pytest.mark.parametrize("score", ["normalized", "relative"])
def test_small_and_large_rows_are_covered_alike(score):
    rng = np.random.default_rng(0)
    size = rng.choice([1.0, 100.0], 20_000)
    log = {"prediction": size, "scale": size, "label": size * rng.normal(1, 0.1, len(size))}
    covered = cpmon.replay(log, warmup=10_000, method="split", score=score).rows["covered"].to_numpy()
    assert [covered[size[10_000:] == each].mean() for each in (1, 100)] == pytest.approx([0.9] * 2, abs=0.015)
