"""The conformance suite passes sound plugins, and each check fails a plugin that is broken in its way."""

import runpy
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import cpmon
from cpmon.plugin import (
    Detector,
    LogFormat,
    Method,
    MethodOptions,
    Need,
    Observer,
    Plugin,
    Score,
    hookimpl,
    interval_fit,
)
from cpmon.testing import assert_conforms, check, checks
from cpmon.testing.checks import CHECKS, OBSERVER_CHECKS
from cpmon.testing.trial import Trial

BUILT_IN = [
    pytest.param(
        entry.name, marks=[pytest.mark.slow] * (entry.name not in ("aci", "alarms", "evidence", "lac"))
    )
    for entry in entry_points(group="cpmon")
    if entry.dist.name == "cpmon" and not issubclass(entry.load(), LogFormat)
]
EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin" / "cpmon_tracker.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_conforms(name):
    assert_conforms(name)


@pytest.mark.slow
def test_the_example_conforms():
    assert_conforms(runpy.run_path(str(EXAMPLE))["Tracker"])


def test_the_tutorial_shows_the_example_as_it_is():
    code = EXAMPLE.read_text().partition("\n\n")[2]
    assert code in (EXAMPLE.parents[2] / "docs" / "plugins.md").read_text()


class Sound(Method):
    """Widens by a little that follows from the number of labels so far."""

    name, tasks, state = "suspect", ("regression",), ("labels",)
    labels = 0

    def count(self, block):
        counts = self.labels + np.cumsum(block.is_label)
        self.labels = int(counts[-1])
        return counts

    @hookimpl
    def threshold_correction(self, block, threshold, score):
        return threshold + self.count(block) % 7 / 100


class Raises(Sound):
    def count(self, block):
        return 1 / 0


class Unseeded(Sound):
    def count(self, block):
        return np.random.default_rng().random(len(block))


class Peeks(Sound):
    def count(self, block):
        return np.append(np.nan_to_num(block.label), 0)[1:] + np.nansum(block.label)


class CountsBlocks(Sound):
    def count(self, block):
        self.labels += 1
        return np.full(len(block), self.labels)


class Forgets(Sound):
    state = ()


class Shares(Sound):
    common: ClassVar = {}

    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.common["labels"] = 0

    labels = property(lambda self: self.common["labels"], lambda self, to: self.common.update(labels=to))


class DividesBySpread(Sound):
    def calibrate(self, block, score):
        self.unit = 1 / float(score.std())


class Narrow(Sound):
    @hookimpl
    def level_update(self):
        return 0.14


class HurriesLonePredictions(Sound):
    """Has a short cut for a single prediction, which overlooks the labels before it."""

    def count(self, block):
        lone = np.count_nonzero(~block.is_label) == 1
        return np.full(len(block), self.labels) if lone else super().count(block)


class TakesTheWindowForFrozen(Sound):
    @hookimpl
    def threshold_correction(self, threshold, window):
        return threshold + window.scores.max(initial=0) / 100


class Impure(Score):
    name, tasks, pure = "suspect", ("regression",), True

    @hookimpl
    def score(self, block):
        centre = block.outputs[:, 0].copy()
        return interval_fit(centre, centre, 1 - 0.001 * block.is_label)


class ImpureClasses(Impure):
    tasks = ("classification",)

    @hookimpl
    def score(self, block):
        return 1 - block.outputs + 0.001 * block.is_label[:, None]


class FitsItsOwnLabels(Impure):
    pure = False

    def calibrate(self, block):
        return interval_fit(block.label, block.label, np.ones(len(block)))


class Nervous(Detector):
    name, tasks = "suspect", ("regression",)

    def detect(self, block, score):
        return 3 * (block.row > 600), []


class Counts(Observer):
    name, tasks, state = "suspect", ("regression",), ("labels",)
    gauges = {"labels": "Labels so far.", "undefined": "It has no value yet."}
    labels = 0

    @hookimpl
    def observe(self, issued):
        self.labels += int(np.count_nonzero(issued.weight))

    def report(self):
        return {"labels": self.labels, "undefined": None}


class WritesToSets(Counts):
    @hookimpl
    def observe(self, issued):
        issued.sets[:] = 0


class CannotReport(Counts):
    gauges = {}

    def report(self):
        return {"share": 1 / 0}


class MisnamesItsGauge(Counts):
    gauges = {"label": "Labels so far."}


class RefusesRows(Counts):
    @classmethod
    def needs(cls, options, schema):
        return [Need("x_b")]

    def report(self):
        return {"labels": None, "undefined": None}


class CountsBatches(Counts):
    @hookimpl
    def observe(self, issued):
        self.labels += 1


class OpensInEachBatch(Counts):
    @hookimpl
    def observe(self, issued):
        self.setup.incidents.open("data", "A batch came.")


class LosesItsCount(Counts):
    state = ()


class KnowsOnePart(Counts):
    @hookimpl
    def observe(self, issued):
        np.zeros(1)[issued.part] = 1


class CannotForget(Counts):
    @hookimpl
    def forget(self, part):
        raise KeyError(part)


class ExpectsOnlyLabelsSetAside(Counts):
    @hookimpl
    def set_aside(self, rows):
        self.latest = rows.time[rows.is_label].max()


class ExpectsAlpha(Counts):
    every_alpha = True

    @hookimpl
    def restart(self):
        self.limit = {0.1: 3}[self.setup.alpha]


CUTS = {"cuts_do_not_matter", "single_events_agree", "takes_a_sliding_window"}
BROKEN = {
    Raises: {"runs"},
    Unseeded: {
        "runs_repeat",
        "no_look_ahead",
        "cuts_do_not_matter",
        "single_events_agree",
        "resume_equals_run",
        "instances_share_nothing",
        "serves_as_candidate",
        "takes_a_sliding_window",
    },
    Peeks: {"no_look_ahead", *CUTS},
    CountsBlocks: CUTS,
    Forgets: {"resume_equals_run", "takes_a_sliding_window"},
    Shares: {"instances_share_nothing"},
    DividesBySpread: {"takes_odd_rows"},
    Narrow: {"covers_exchangeable_data"},
    HurriesLonePredictions: {"single_events_agree"},
    TakesTheWindowForFrozen: {"takes_a_sliding_window"},
    Impure: {"scores_invert"},
    ImpureClasses: {"scores_invert"},
    FitsItsOwnLabels: {"covers_exchangeable_data"},
    Nervous: {"quiet_on_exchangeable_data"},
    WritesToSets: {"observes"},
    CannotReport: {"observes"},
    MisnamesItsGauge: {"observes"},
    RefusesRows: {"changes_no_set"},
    CountsBatches: {"finds_the_same"},
    OpensInEachBatch: {"finds_the_same"},
    LosesItsCount: {"finds_the_same"},
    KnowsOnePart: {"takes_parts_and_bad_rows"},
    CannotForget: {"takes_parts_and_bad_rows"},
    ExpectsOnlyLabelsSetAside: {"takes_parts_and_bad_rows"},
    ExpectsAlpha: {"takes_parts_and_bad_rows"},
}


def failures(plugin, options=None):
    return {each.check: each.detail for each in check(plugin, options) if each.outcome == "failed"}


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [Sound, Counts, *BROKEN])
def test_a_plugin_fails_just_the_checks_that_it_should(plugin):
    assert set(failures(plugin)) == BROKEN.get(plugin, set())


def test_every_check_has_a_plugin_that_fails_it():
    assert set().union(*BROKEN.values()) == {each.__name__ for each in (*CHECKS, *OBSERVER_CHECKS)}


@pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")
def test_a_candidate_is_checked_for_the_thresholds_that_it_gets_while_not_picked(monkeypatch):
    class Remembers(Method):
        name, state, total = "suspect", ("total",), 0.0

        @hookimpl
        def threshold_correction(self, block, threshold):
            totals = self.total + np.cumsum(np.isfinite(threshold))
            self.total = float(totals[-1])
            return threshold + totals / 1000

    trial = Trial(Remembers, "regression", {})
    checks.serves_as_candidate(trial)
    # A candidate that idles gets NaN for the thresholds that nobody needs.
    monkeypatch.setattr(checks, "Choice", partial(checks.Choice, idles=True))
    with pytest.raises(checks.Broken, match="threshold"):
        checks.serves_as_candidate(trial)


@pytest.mark.slow
def test_the_finding_says_whether_batches_or_saving_made_the_difference():
    assert failures(CountsBatches)["finds_the_same"].startswith("In small batches")
    assert failures(LosesItsCount)["finds_the_same"].startswith("After a save and a load")


def test_a_failure_names_the_check_and_keeps_the_traceback():
    with pytest.raises(AssertionError, match=r"runs \(regression\).*'suspect'.*ZeroDivisionError") as caught:
        assert_conforms(Raises)
    assert isinstance(caught.value.__cause__.__cause__, ZeroDivisionError)


@pytest.mark.slow
def test_a_skipped_check_says_why():
    other = type("Other", (Plugin,), {"name": "other"})
    for plugin, skipped in ((Raises, len(CHECKS) - 1), (other, 2 * len(CHECKS)), ("lac", 3)):
        reasons = [each.detail for each in check(plugin) if each.outcome == "skipped"]
        assert len(reasons) == skipped
        assert all(reasons)


class MarginOptions(MethodOptions):
    factor: float


class Margin(Method):
    name, tasks, Options = "margin", ("regression",), MarginOptions

    @classmethod
    def needs(cls, options, schema):
        return [Need("margin", low=0)]

    @hookimpl
    def threshold_correction(self, block, threshold):
        return threshold + self.options.factor * block.columns[:, self.setup.index("margin")]


@pytest.mark.slow
def test_an_example_supplies_options_and_columns():
    def given(column):
        return type("Given", (Margin,), {"example": lambda rows: ({"factor": 1}, {"margin": column(rows)})})

    assert "`example`" in failures(Margin)["runs"]
    assert "bad_margin" in failures(given(lambda rows: rows["x_a"]))["runs"]
    assert not failures(usable := given(lambda rows: rows["x_a"].abs()))
    assert set(failures(usable, {"factor": -1})) == {"covers_exchangeable_data"}


def test_an_unknown_name_is_an_error():
    with pytest.raises(cpmon.InputError, match="Did you mean 'aci'"):
        check("acii")
