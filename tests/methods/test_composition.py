import itertools
from typing import ClassVar

import numpy as np
import pytest

import cpmon
import plain
from cpmon.plugin import Method, MethodOptions, hookimpl
from traffic import DELAYS, arrivals, calibrated, hostile_scores, live_thresholds, log

WEIGHTS = {"split": {}, "weighted": {"ratio": "w"}, "nexcp": {"rho": 0.97}}
RULES = {"aci": plain.ACI, "dtaci": plain.DtACI}


class MarginOptions(MethodOptions):
    gamma: float = 0.5


class Margin(Method):
    """A third party's correction, with an option that shares its name with one of ACI's."""

    name = "margin"
    Options: ClassVar = MarginOptions

    @hookimpl
    def threshold_correction(self, threshold):
        return threshold + self.options.gamma


def both(weight, rule, rows, order, sizes=None, method=None):
    scores = hostile_scores(rows + 60, seed=3)
    ratios = (
        np.random.default_rng(2).lognormal(0, 0.7, len(scores)).tolist() if weight == "weighted" else None
    )
    decay = WEIGHTS[weight].get("rho", 1.0)
    expected = plain.thresholds(RULES[rule](0.2), scores, 60, order, 80, ratios, decay)
    settings = {"alpha": 0.2, "options": WEIGHTS[weight] | {"window": 80}, "plugins": [Margin]}
    issued = live_thresholds(
        scores, 60, order, ratios, sizes, method=method or f"{weight}+{rule}", **settings
    )
    return issued, expected


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("weight", WEIGHTS)
def test_any_weight_goes_with_any_level_rule(weight, rule, delay):
    issued, expected = both(weight, rule, 400, arrivals(400, delay))
    assert issued == expected


@pytest.mark.slow
@pytest.mark.parametrize("weight", ["weighted", "nexcp"])
def test_weighted_aci_stays_exact_with_very_late_labels(weight):
    issued, expected = both(weight, "aci", 7000, arrivals(7000, "stragglers"), itertools.repeat(50))
    assert issued == expected


@pytest.mark.parametrize("method", ["nexcp+aci+margin", "margin+aci+nexcp"])
def test_a_correction_comes_last_and_the_level_learns_from_its_own_threshold(method):
    issued, expected = both("nexcp", "aci", 300, arrivals(300, "random"), method=method)
    assert issued == [threshold + 0.5 for threshold in expected]


@pytest.mark.parametrize("method", ["aci+dtaci", "weighted+nexcp", "aci+aci"])
def test_two_providers_of_one_hook_are_an_error(method):
    with pytest.raises(cpmon.InputError, match="both provide"):
        cpmon.Monitor(method=method)


@pytest.mark.parametrize("method", ["auto+aci", "aci+", "aci+absolute", "aci:weight"])
def test_only_methods_and_their_own_hooks_compose(method):
    with pytest.raises(cpmon.InputError):
        cpmon.Monitor(method=method)


def test_an_option_that_two_parts_share_must_name_its_owner():
    with pytest.raises(cpmon.InputError, match=r"aci\.gamma or margin\.gamma"):
        cpmon.Monitor(method="aci+margin", options={"gamma": 0.01}, plugins=[Margin])
    monitor = calibrated(
        method="aci+margin", options={"aci.gamma": 0.01, "margin.gamma": 2}, plugins=[Margin]
    )
    assert monitor.predict_one({"prediction": 0, "label": 50}).threshold == 20
    assert monitor.status()["details"]["aci"]["level"] == pytest.approx(0.091)


def test_a_composition_claims_no_guarantee_of_its_parts():
    promises = []
    for method in ("aci", "nexcp", "nexcp+aci"):
        monitor = calibrated(method=method)
        monitor.predict_one({"prediction": 0})
        promises.append(monitor.status()["guarantee"]["promise"])
    assert len(set(promises)) == 3
    assert promises[-1].startswith("None")


@pytest.mark.parametrize("calibration", [20, 1000, 1500])
def test_estimated_weights_follow_a_window_that_another_method_slides(calibration):
    frame = log("regression", 4000, change=2000)
    implied, stated = (
        cpmon.replay(frame, warmup=calibration, method="weighted+aci", options=options).rows
        for options in ({}, {"window": 1000})
    )
    assert implied.equals(stated)
