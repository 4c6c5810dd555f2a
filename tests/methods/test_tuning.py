"""The options that `auto` adds to the papers' methods. `tests/regime/test_auto.py` shows what they earn."""

import numpy as np
import pytest

import cpmon
from cpmon_methods.dtaci import DtACI
from cpmon_methods.weighted import Weighted


def thresholds(method, plugins=(), **options):
    rng = np.random.default_rng(0)
    x = rng.normal(np.repeat([0, 1.5], 1500))
    log = {"x_1": x, "prediction": 0 * x, "label": rng.normal(0, np.exp(x / 2))}
    settings = {"method": method, "options": options, "plugins": plugins}
    return cpmon.replay(log, warmup=1000, label_delay=300, **settings).rows["threshold"].to_list()


@pytest.mark.parametrize(("paper", "tuning"), [(DtACI, {"patience": 10}), (Weighted, {"cautious": True})])
def test_without_its_options_a_tuned_method_is_the_papers(paper, tuning):
    alone = type("Alone", (paper,), {"name": "alone"})
    assert thresholds("alone", [alone]) == thresholds(paper.name) != thresholds(paper.name, **tuning)


def test_tuned_steps_with_endless_patience_are_the_papers():
    assert thresholds("dtaci", patience=1e300) == thresholds("dtaci")


@pytest.mark.parametrize("option", ["finite", "cautious"])
def test_a_supplied_ratio_is_not_tuned(option):
    with pytest.raises(cpmon.InputError, match="for an estimated ratio"):
        cpmon.Monitor(method="weighted", options={"ratio": "ratio", option: True})
