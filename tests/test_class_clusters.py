"""Calibration per class, where the classes are many and their labels few."""

import io

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax

import cpmon

CLASSES = 60
HARD = [f"c{k}" for k in range(15)]


def many(random, count, classes=CLASSES, shares=None):
    """The first quarter of the classes are much harder than the others."""
    label = random.choice(classes, count, p=shares)
    lift = np.where(label < classes // 4, 4.0, 7.0)[:, None] * np.eye(classes)[label]
    p = softmax(random.normal(size=(count, classes)) + lift, axis=1)
    return pl.DataFrame(p, schema=[f"p_c{k}" for k in range(classes)]).with_columns(
        label=np.char.add("c", label.astype(str))
    )


def calibrated(rows, **settings):
    monitor = cpmon.Monitor(**{"calibrate_per": "class", "method": "split"} | settings)
    monitor.calibrate(rows)
    return monitor


def judged(monitor, live):
    sets = monitor.predict(live.drop("label"))["set"]
    return live.select("label", covered=pl.lit(sets).list.contains(pl.col("label")), size=sets.list.len())


@pytest.mark.slow
def test_each_cluster_is_covered_and_hard_classes_gain_while_sets_stay_small():
    by_cluster, hard, sizes = [], [], []
    for random in map(np.random.default_rng, range(20)):
        calibration, live = many(random, 900), many(random, 2000)
        monitor = calibrated(calibration)
        both = judged(monitor, live), judged(calibrated(calibration, calibrate_per="pool"), live)
        clusters = monitor.status()["class_clusters"]
        by_cluster.append(
            [both[0].filter(pl.col("label").is_in(each))["covered"].mean() for each in clusters]
        )
        hard.append([each.filter(pl.col("label").is_in(HARD))["covered"].mean() for each in both])
        sizes.append(both[0]["size"].mean())
    assert np.mean(by_cluster, axis=0) == pytest.approx([0.9] * 4, abs=0.02)
    assert np.mean(hard, axis=0)[0] > 0.85 > 0.7 > np.mean(hard, axis=0)[1]
    assert np.mean(sizes) < 1.5


@pytest.mark.slow
def test_widening_under_auto_never_lets_in_a_whole_cluster():
    random = np.random.default_rng(0)
    log = many(random, 4000)
    rows = cpmon.replay(log, warmup=1200, alpha=0.05, calibrate_per="class").rows
    assert rows["covered"].mean() > 0.94
    assert rows["set"].list.len().mean() < 2


def test_the_guarantee_says_for_which_classes_it_holds():
    random = np.random.default_rng(0)

    def promise(count, classes, shares=None):
        monitor = calibrated(rows := many(random, count, classes, shares))
        monitor.predict(rows[:1])
        return monitor.status()["guarantee"]["promise"]

    assert promise(400, 4).endswith("That holds for each class.")
    mixed = promise(400, 6, [0.44, 0.44, 0.03, 0.03, 0.03, 0.03])
    assert "own threshold (2)" in mixed
    assert "(4 classes in 1), but not for each class" in mixed
    assert "4 classes with very few labels have the pooled threshold" in promise(
        400, 6, [0.5, 0.5, 0, 0, 0, 0]
    )


def test_classes_without_labels_get_the_pooled_threshold_and_are_not_in_every_set():
    random = np.random.default_rng(0)
    calibration, live = many(random, 400, 6, [0, 0, 0, 0, 0.5, 0.5]), many(random, 200, 6)
    own, pooled = (
        calibrated(calibration, calibrate_per=per).predict(live)["set"] for per in ("class", "pool")
    )
    for name in "c0", "c3":
        assert own.list.contains(name).equals(pooled.list.contains(name))


@pytest.mark.slow
def test_a_class_leaves_its_cluster_at_the_same_label_however_rows_are_cut():
    random = np.random.default_rng(0)
    calibration, live = many(random, 60, 6), many(random, 200, 6)
    whole, cut = (calibrated(calibration, method="aci") for _ in range(2))
    sets = [cut.predict_one(row).set for row in live[:40].to_dicts()]
    assert cut.status()["class_clusters"]
    cut.save(saved := io.BytesIO())
    cut = cpmon.Monitor.load(io.BytesIO(saved.getvalue()))
    sets += [each for rows in live[40:].iter_slices(7) for each in cut.predict(rows)["set"].to_list()]
    assert sets == whole.predict(live)["set"].to_list()
    assert whole.status()["class_clusters"] == cut.status()["class_clusters"] == []


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"calibrate_per": "pool"}, "calibrated per class"),
        ({}, "shares its threshold"),
        ({"served": "baseline"}, "not this monitor's own"),
    ],
)
def test_the_advice_on_a_weak_class_fits_the_settings(settings, advice):
    random = np.random.default_rng(0)
    monitor = calibrated(many(random, 100, 16), **settings)
    monitor.predict(many(random, 3000, 16))
    (note,) = (each for each in monitor.status()["notes"] if each.startswith("Far below target"))
    assert advice in note
    assert ("per class" in note) == (advice == "calibrated per class")
