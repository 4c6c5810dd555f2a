"""A plugin that fails is named in the error, and the monitor goes on as if the call had not been made."""

import itertools

import numpy as np
import pytest

import cpmon
from cpmon.plugin import (
    Choice,
    Detector,
    Method,
    Policy,
    Score,
    SlidingOptions,
    Weights,
    hookimpl,
    interval_fit,
)
from traffic import arrivals, calibrated, events_of, figures, log, reloaded, send, without_examples

FRAME = log("regression", 900, change=500)
EVENTS = events_of(FRAME[100:], arrivals(800, "bursts"))


class Switch:
    """Spoils answers while `fault` is set."""

    fault = None

    def __call__(self, answer):
        if self.fault == "raises":
            raise RuntimeError("out of order")
        spoilt = {"nan": answer * np.nan, "short": answer[:-1], "nothing": None, None: answer}
        return spoilt[self.fault]


def flaky(hook, spoil):
    """Return a plugin that moves its state before it answers, and the settings that put it to work."""

    class Counting:
        name, state = "flaky", ("events",)

        def __init__(self, setup, options):
            super().__init__(setup, options)
            self.events = 0

        def wave(self, block):
            self.events += len(block)
            return 1.0 + np.arange(self.events - len(block), self.events) % 3

    class Sliding(Counting, Method):
        Options = SlidingOptions

    class Scoring(Counting, Score):
        @hookimpl
        def score(self, block):
            centre = block.outputs[:, 0].copy()
            return spoil(interval_fit(centre, centre, self.wave(block)))

    class Weighing(Sliding):
        @hookimpl
        def weight(self, block):
            return Weights(spoil(self.wave(block)))

    class Levelling(Sliding):
        @hookimpl
        def level_update(self, block, p_value):
            return spoil(self.wave(block) / 20)

    class Correcting(Sliding):
        @hookimpl
        def threshold_correction(self, block, threshold):
            return spoil(threshold + self.wave(block))

    class Detecting(Counting, Detector):
        def detect(self, block, score):
            return spoil(self.wave(block)), []

    class Selecting(Counting, Policy):
        @classmethod
        def choices(cls, options, alpha, schema):
            return [Choice(name) for name in ("split", "aci", "nexcp", "dtaci")]

        def select(self, block, regime):
            return spoil(self.wave(block))

    return {
        "score": (Scoring, {"method": "aci", "score": "flaky"}),
        "weight": (Weighing, {"method": "flaky+aci"}),
        "level_update": (Levelling, {"method": "nexcp+flaky"}),
        "threshold_correction": (Correcting, {"options": {"drift": "dtaci+flaky"}}),
        "detect": (Detecting, {"detector": "flaky"}),
        "select": (Selecting, {"method": "flaky"}),
    }[hook]


HOOKS = ("score", "weight", "level_update", "threshold_correction", "detect", "select")


def started(hook, switch):
    plugin, settings = flaky(hook, switch)
    monitor = cpmon.Monitor(plugins=[plugin], **settings)
    monitor.calibrate(FRAME[:100])
    return monitor, plugin


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fault", ["raises", "nan", "short", "nothing"])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_failed_call_names_the_plugin_and_changes_nothing(hook, fault):
    switch, calm = Switch(), started(hook, Switch())[0]
    (monitor, plugin), results = started(hook, switch), []
    for start in range(0, len(EVENTS), 400):
        before, switch.fault = monitor.status(), fault
        with pytest.raises(cpmon.PluginError, match="'flaky'"):
            monitor.predict(FRAME[100 + start // 2 :])
        switch.fault = None
        assert figures(monitor, "methods", "pending") == (before["methods"], before["pending"])
        monitor = reloaded(monitor, plugins=[plugin]) if start == 800 else monitor
        results += send(monitor, EVENTS[start : start + 400], itertools.cycle([50, 1]))
    assert results == send(calm, EVENTS, itertools.repeat(50))
    assert without_examples(monitor.status()) == without_examples(calm.status())


@pytest.mark.parametrize("hook", HOOKS)
def test_labels_that_were_accepted_outlast_a_failure(hook):
    switch = Switch()
    monitor, _ = started(hook, switch)
    monitor.predict(FRAME[100:200].drop("label"))
    for id, label in FRAME[100:150].select("id", "label").rows():
        monitor.observe_one(id, label)
    switch.fault = "raises"
    for _ in range(3):
        with pytest.raises(cpmon.PluginError, match="out of order"):
            monitor.predict_one(FRAME.row(200, named=True))
    switch.fault = None
    monitor.predict_one(FRAME.row(200, named=True))
    assert figures(monitor, "predictions", "labelled", "pending", "rejected") == (101, 51, 50, 0)


def test_a_row_that_a_plugin_cannot_take_does_not_block_the_others():
    class Picky(Method):
        name = "picky"

        @hookimpl
        def level_update(self, block):
            return 0.1 / int(13 not in block.label)

    monitor = calibrated(method="picky", plugins=[Picky])
    monitor.predict({"id": range(3), "prediction": [0] * 3})
    for id, label in enumerate([1, 13, 1]):
        monitor.observe_one(id, label)
    with pytest.raises(cpmon.PluginError, match=r"'picky'.*ZeroDivisionError"):
        monitor.predict_one({"prediction": 0})
    assert monitor.predict_one({"prediction": 0}).upper == 18
    assert figures(monitor, "labelled", "pending", "rejected") == (2, 1, 1)


def test_an_interrupt_changes_nothing():
    def interrupt(answer):
        if stops and stops.pop():
            raise KeyboardInterrupt
        return answer

    stops = []
    monitor, calm = (
        started("threshold_correction", interrupt)[0],
        started("threshold_correction", Switch())[0],
    )
    stops.append(True)
    with pytest.raises(KeyboardInterrupt):
        monitor.predict(FRAME[100:])
    assert monitor.predict(FRAME[100:]).equals(calm.predict(FRAME[100:]))


def test_a_failure_at_the_end_of_the_warm_up_changes_nothing():
    switch, (plugin, settings) = Switch(), flaky("score", Switch())
    calm = cpmon.Monitor(plugins=[plugin], warmup=100, **settings)
    monitor = cpmon.Monitor(plugins=[flaky("score", switch)[0]], warmup=100, **settings)
    assert monitor.predict(FRAME[:60]).equals(calm.predict(FRAME[:60]))
    switch.fault = "raises"
    with pytest.raises(cpmon.PluginError, match="'flaky'"):
        monitor.predict(FRAME[60:])
    switch.fault = None
    assert monitor.predict(FRAME[60:]).equals(calm.predict(FRAME[60:]))
    assert monitor.status() == calm.status()


def fail(*_):
    raise RuntimeError("out of order")


@pytest.mark.parametrize("member", ["__init__", "calibrate", "span", "check", "needs", "uses_features"])
def test_a_failure_outside_the_hooks_names_the_plugin_too(member):
    plugin = type("Faulty", (Method,), {"name": "faulty", member: fail})
    with pytest.raises(cpmon.PluginError, match=r"'faulty'.*out of order"):
        calibrated(method="faulty", plugins=[plugin]).predict_one({"prediction": 0})


@pytest.mark.parametrize("member", ["report", "promise"])
def test_a_plugin_that_cannot_report_does_not_hide_the_counts(member):
    monitor = calibrated(
        method="faulty", plugins=[type("Faulty", (Method,), {"name": "faulty", member: fail})]
    )
    monitor.predict_one({"prediction": 0, "label": 1})
    assert monitor.status()["coverage"] == 1


def test_state_that_cannot_be_saved_is_named_and_the_earlier_file_stays(tmp_path):
    plugin = type("Hoarder", (Method,), {"name": "hoarder", "state": ("seen",), "seen": {1, 2}})
    monitor = calibrated(method="hoarder", plugins=[plugin])
    monitor.save(tmp_path / "eta")
    with pytest.raises(cpmon.PluginError, match="hoarder"):
        monitor.predict_one({"prediction": 0})
    plugin.seen = [1, 2]
    monitor.predict_one({"prediction": 0})
    plugin.seen = {1, 2}
    with pytest.raises(cpmon.PluginError, match="hoarder"):
        monitor.save(tmp_path / "eta")
    assert cpmon.Monitor.load(tmp_path / "eta", plugins=[plugin]).status()["predictions"] == 0


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"level_updat": hookimpl(lambda self: 0.1)}, "level_updat"),
        ({"level_update": lambda self: 0.1}, "@hookimpl"),
        ({"level_update": hookimpl(lambda self, p_values: 0.1)}, "p_values"),
    ],
)
def test_a_misspelt_hook_is_an_error(members, words):
    plugin = type("Typo", (Method,), {"name": "typo"} | members)
    with pytest.raises(cpmon.PluginError, match=f"(?s)'typo'.*{words}"):
        calibrated(method="typo", plugins=[plugin]).predict_one({"prediction": 0})


@pytest.mark.parametrize("names", [["aci"], ["twin", "twin"]])
def test_two_plugins_of_one_name_are_an_error(names):
    with pytest.raises(cpmon.PluginError, match="two plugins"):
        cpmon.Monitor(plugins=[type("Twin", (Method,), {"name": name}) for name in names])


def test_a_new_plugin_does_not_change_what_auto_does():
    extra = [flaky("level_update", fail)[0]]
    assert cpmon.replay(FRAME, plugins=extra).rows.equals(cpmon.replay(FRAME).rows)
