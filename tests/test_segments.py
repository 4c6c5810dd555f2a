"""Coverage per segment and per class, and thresholds of their own."""

import math

import numpy as np
import polars as pl
import pytest

import cpmon


def shops(seed, rows=9000):
    rng = np.random.default_rng(seed)
    shop = rng.choice(["calm", "wild", "tiny"], rows, p=[0.8, 0.19, 0.01])
    return pl.DataFrame(
        {"shop": shop, "prediction": 0.0, "label": rng.normal(size=rows) * np.where(shop == "wild", 4, 1)}
    )


def test_coverage_is_reported_for_each_segment():
    log = shops(0)
    result = cpmon.replay(log, warmup=1000, method="split", segment="shop")
    expected = result.rows.group_by(log["shop"][1000:]).agg(pl.col("covered").mean(), pl.len())
    for shop, coverage, labelled in expected.iter_rows():
        figures = result.summary["segments"][shop]["split"]
        assert (figures["labelled"], figures["coverage"]) == (labelled, pytest.approx(coverage))
        latest = result.rows.filter(log["shop"][1000:] == shop)[-figures["recent_labelled"] :]
        assert figures["recent_coverage"] == pytest.approx(latest["covered"].mean())
    assert result.summary["segments"]["wild"]["split"]["coverage"] < 0.7


@pytest.mark.parametrize("method", ["split", "aci", "dtaci", "nexcp"])
def test_a_segment_gets_the_thresholds_that_it_would_get_alone(method):
    log = shops(0, rows=3000)
    rows = cpmon.replay(log, warmup=1000, method=method, segment="shop", calibrate_per="segment").rows
    wild = log["shop"] == "wild"
    alone = cpmon.replay(log.filter(wild), warmup=wild[:1000].sum(), method=method).rows
    assert rows.filter(wild[1000:])["threshold"].equals(alone["threshold"])
    assert not rows.filter(wild[1000:])["pooled"].any()


def test_auto_covers_each_segment_when_asked_to():
    summary = cpmon.replay(shops(1), warmup=1000, segment="shop", calibrate_per="segment").summary
    assert all(summary["segments"][shop]["auto"]["coverage"] > 0.88 for shop in ("calm", "wild"))


@pytest.mark.parametrize("method", ["split", "aci", "weighted", "auto"])
def test_an_unseen_segment_gets_the_pooled_threshold_marked_as_such(method):
    known = {"shop": ["old"] * 19, "prediction": [0] * 19, "label": range(1, 20)}
    pooled, apart = (
        cpmon.Monitor(method=method, segment="shop", calibrate_per=per) for per in ("pool", "segment")
    )
    answers = []
    for monitor in (pooled, apart):
        monitor.calibrate(known)
        answers.append(monitor.predict_one({"shop": "new", "prediction": 100}))
    assert answers[1] == answers[0]._replace(pooled=True)
    assert 0 < answers[1].upper - answers[1].lower < math.inf


def test_a_new_segment_stands_alone_once_it_has_nine_scores():
    monitor = cpmon.Monitor(method="split", options={"window": 100}, segment="shop", calibrate_per="segment")
    monitor.calibrate({"shop": ["old"] * 19, "prediction": [0] * 19, "label": range(1, 20)})
    rows = monitor.predict({"shop": ["new"] * 10, "prediction": [0] * 10, "label": [0.5] * 10})
    assert rows["pooled"].to_list() == [True] * 9 + [False]
    assert rows["threshold"][-1] == 0.5


def test_segments_past_the_cap_are_counted_together_and_pooled():
    log = {"shop": [f"s{i % 5}" for i in range(600)], "prediction": [0] * 600, "label": range(600)}
    result = cpmon.replay(
        log, warmup=100, method="split", segment="shop", calibrate_per="segment", max_segments=3
    )
    counts = {name: methods["split"]["labelled"] for name, methods in result.summary["segments"].items()}
    assert counts == {"(other)": 200, "s0": 100, "s1": 100, "s2": 100}
    assert result.rows["pooled"].sum() == 200
    assert "max_segments" in " ".join(result.summary["notes"])


def test_each_class_is_held_to_its_own_scores():
    # The scores of a are 0.01 to 0.19, those of b 0.51 to 0.69, and c has too few.
    a, b = 1 - np.arange(1, 20) / 100, 0.5 - np.arange(1, 20) / 100
    monitor = cpmon.Monitor(method="split", calibrate_per="class")
    monitor.calibrate(
        {
            "p_a": [*a, *0 * b, 0],
            "p_b": [*0 * a, *b, 0],
            "p_c": [0] * 38 + [1],
            "label": [*"a" * 19, *"b" * 19, "c"],
        }
    )
    sets = monitor.predict({"p_a": [a[17], a[18], 0.6], "p_b": [0, 0, b[17]], "p_c": [0, 0, 0]})["set"]
    assert sets.to_list() == [["a", "c"], ["c"], ["b", "c"]]
    assert monitor.status()["lacking_labels"] == {"c": 8}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"calibrate_per": "segment"}, "segment's column"),
        ({"calibrate_per": "class"}, "regression"),
        ({"segment": "town"}, "'town'"),
    ],
)
def test_what_cannot_be_sliced_is_refused(settings, words):
    with pytest.raises(cpmon.InputError, match=words):
        cpmon.replay(shops(0, rows=100), **settings)
