"""`label_shift`, and the evidence that names the classes that grew."""

import io

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax

import cpmon
from cpmon.errors import InputError
from cpmon.plugin import weighted_quantile
from cpmon_methods.label_shift import class_thresholds

BEFORE, AFTER = np.array([0.6, 0.3, 0.1]), np.array([0.1, 0.2, 0.7])
RATIOS = dict(zip("abc", AFTER / BEFORE, strict=True))


def classified(random, shares, count, sharpness=1.5):
    """Rows whose classes have these shares. At the usual sharpness the probabilities are right for `BEFORE`."""
    label = random.choice(3, count, p=shares)
    signal = random.normal(size=(count, 3)) + 1.5 * np.eye(3)[label]
    chances = softmax(sharpness * signal + np.log(BEFORE), axis=1)
    return pl.DataFrame(chances, schema=["p_a", "p_b", "p_c"]).with_columns(
        label=np.array(list("abc"))[label]
    )


def coverage(shares, **settings):
    found = []
    for random in map(np.random.default_rng, range(20)):
        calibration, live = classified(random, BEFORE, 2000), classified(random, shares, 2000)
        found.append(cpmon.replay(live, calibration=calibration, **settings).rows["covered"][500:].mean())
    return np.mean(found)


@pytest.mark.slow
def test_it_covers_where_split_does_not():
    assert coverage(AFTER, method="label_shift", options={"ratios": RATIOS}) == pytest.approx(0.9, abs=0.015)
    assert coverage(AFTER, method="split") < 0.8


@pytest.mark.slow
@pytest.mark.parametrize("shares", [AFTER, BEFORE])
def test_estimated_ratios_cover_too(shares):
    assert coverage(shares, method="label_shift") == pytest.approx(0.9, abs=0.015)


@pytest.mark.slow
def test_the_estimate_needs_no_labels_nor_calibrated_probabilities_and_follows_a_change():
    random, monitor = np.random.default_rng(0), cpmon.Monitor(method="label_shift", options={"memory": 1000})
    monitor.calibrate(classified(random, BEFORE, 20_000, sharpness=4))
    for shares in AFTER, BEFORE:
        monitor.predict(classified(random, shares, 6000, sharpness=4).drop("label"))
        found = monitor.status()["details"]["label_shift"]["ratios"]
        assert [found[name] for name in "abc"] * BEFORE == pytest.approx(shares, abs=0.04)
    assert "estimated" in monitor.status()["guarantee"]["promise"]


def test_neither_cuts_nor_a_save_change_the_sets():
    random = np.random.default_rng(0)
    calibration, live = classified(random, BEFORE, 300), classified(random, AFTER, 400)
    whole, cut = (cpmon.Monitor(method="label_shift", options={"memory": 128}) for _ in range(2))
    whole.calibrate(calibration)
    cut.calibrate(calibration)
    first = [cut.predict_one(row).threshold for row in live[:150].to_dicts()]
    cut.save(saved := io.BytesIO())
    rest = cpmon.Monitor.load(io.BytesIO(saved.getvalue())).predict(live[150:])["threshold"].to_list()
    assert first + rest == whole.predict(live)["threshold"].to_list()
    assert len(set(first + rest)) > 1


@pytest.mark.parametrize("seed", range(5))
def test_each_threshold_is_the_weighted_quantile_with_its_class_as_the_test_point(seed):
    random = np.random.default_rng(seed)
    scores, labels = random.integers(9, size=30) / 8, random.integers(-1, 4, 30)
    ratios = np.array([0, 0.5, 1, 12.0])
    weights = np.append(ratios, 1)[labels]
    expected = [weighted_quantile(scores, weights, ratio, 0.1) for ratio in ratios]
    assert class_thresholds(scores, labels.astype(float), ratios, 0.1).tolist() == expected


@pytest.mark.parametrize(("ratios", "words"), [({"d": 2}, "none of the classes"), ([1, 2], "3 classes")])
def test_ratios_that_do_not_fit_the_classes_are_refused(ratios, words):
    log = classified(np.random.default_rng(0), BEFORE, 50)
    with pytest.raises(InputError, match=words):
        cpmon.replay(log, warmup=30, method="label_shift", options={"ratios": ratios})


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [True, False])
def test_the_evidence_names_the_class_that_grew(labelled):
    random = np.random.default_rng(0)
    calibration = classified(random, BEFORE, 1000)
    live = pl.concat([classified(random, BEFORE, 1000), classified(random, AFTER, 600)])
    monitor = cpmon.Monitor(method="split", detect=True)
    monitor.calibrate(calibration)
    monitor.predict((live := live if labelled else live.drop("label"))[:1000])
    assert "grown_classes" not in monitor.status()["details"]["evidence"]
    monitor.predict(live[1000:])
    status = monitor.status()
    first = status["regime_changes"][0]
    assert first["regime"] in ("covariate_shift", "drift")
    assert first["classes"] == ["c"]
    assert "these classes grew: c (" in first["evidence"]
    assert list(status["details"]["evidence"]["grown_classes"]) == ["c"]


@pytest.mark.slow
def test_among_many_classes_the_evidence_names_those_that_lead():
    random, named = np.random.default_rng(0), []
    for _ in range(5):
        shifted = np.where(
            random.random(600) < 0.5, random.integers(5, size=600), random.integers(100, size=600)
        )
        label = np.r_[np.arange(1500) % 100, shifted]
        p = softmax(random.normal(size=(2100, 100)) + 6 * np.eye(100)[label], axis=1)
        order = random.permutation(1500)
        monitor = cpmon.Monitor(method="split", detect=True, probabilities="p")
        monitor.calibrate({"p": p[order], "label": label[order]})
        monitor.predict({"p": p[1500:]})
        status = monitor.status()
        named += status["regime_changes"][0]["classes"]
        assert sorted(map(int, status["details"]["evidence"]["grown_classes"])) == list(range(5))
    assert np.mean([int(name) < 5 for name in named]) > 0.7
