"""Groups and versions share one ledger, and each costs only what it has been given."""

import io
import tracemalloc

import numpy as np
import pytest

import cpmon
from cpmon.plugin import Method, Observer, Weights, hookimpl
from traffic import calibrated, figures


def saved_bytes(monitor):
    monitor.save(file := io.BytesIO())
    return file.tell()


def held_after(work):
    """Return how many bytes of arrays the work leaves allocated."""
    tracemalloc.start()
    try:
        work()
        traces = tracemalloc.take_snapshot().traces
        return sum(each.size for each in traces if each.domain == np.lib.tracemalloc_domain)
    finally:
        tracemalloc.stop()


def shops():
    monitor = cpmon.Monitor(method="split", by="shop")
    monitor.calibrate({"prediction": [0.0] * 99, "label": range(99), "shop": [None] * 99})
    return monitor


def test_the_first_label_stands_although_only_the_second_names_its_group():
    monitor = shops()
    monitor.observe_one("x", 1.0)
    assert monitor.observe([{"id": "x", "shop": "b", "label": 1000.0}]).reasons == {"conflicting_label": 1}
    monitor.predict([{"id": "x", "shop": "b", "prediction": 0.0}])
    assert figures(monitor, "coverage", "waiting_labels") == (1, 0)


def test_a_label_for_every_group_is_no_repeat_of_one_that_waits_for_a_single_group():
    monitor = shops()
    monitor.observe([{"id": "x", "shop": "a", "label": 1.0}])
    monitor.observe_one("x", 1.0)
    monitor.predict({"id": ["x"] * 2, "shop": ["b", "c"], "prediction": [0.0] * 2})
    assert figures(monitor, "labelled", "pending", "waiting_labels") == (2, 0, 1)


@pytest.mark.slow
def test_one_busy_group_does_not_make_the_others_larger():
    monitor = shops()
    monitor.record({"shop": range(300), "prediction": np.zeros(300), "label": np.ones(300)})
    before = saved_bytes(monitor)
    monitor.record({"shop": [0] * 3000, "prediction": np.zeros(3000), "label": np.ones(3000)})
    assert saved_bytes(monitor) < 1.4 * before


@pytest.mark.slow
def test_calibration_rows_are_held_once_however_many_calls_bring_them():
    monitor, ids = calibrated(), np.arange(40_000).reshape(200, -1)
    rows = {"prediction": np.zeros(200), "label": np.ones(200)}
    monitor.calibrate(rows | {"id": ids[0]})
    assert held_after(lambda: [monitor.calibrate(rows | {"id": each}) for each in ids]) < 400 * ids.size
    assert monitor.status()["calibration"] == 19 + ids.size


def test_samples_that_have_been_replaced_are_freed():
    monitor, rows = calibrated(), {"prediction": np.zeros(5000), "label": np.ones(5000)}

    def again(times):
        for _ in range(times):
            monitor.calibrate(rows)
            monitor.predict_one({"prediction": 0})

    again(1)
    assert held_after(lambda: again(30)) < 2 * held_after(lambda: again(3))


@pytest.mark.slow
def test_rows_that_are_set_aside_are_not_kept():
    monitor, rows = calibrated(), {"prediction": np.full(10_000, np.inf)}
    monitor.predict_one({"prediction": 0})
    monitor.record(rows)
    few, many = (held_after(lambda n=n: [monitor.record(rows) for _ in range(n)]) for n in (3, 30))
    assert many < 2 * few


def test_an_observer_gets_the_right_names_although_versions_come_and_go_within_a_call():
    class Names(Observer):
        name, state = "names", ("rows",)

        def __init__(self, setup, options):
            super().__init__(setup, options)
            self.rows = {}

        @hookimpl
        def observe(self, issued):
            for part, count in zip(*issued.events_by_part(), strict=True):
                version = issued.names(part)[1]
                self.rows[version] = self.rows.get(version, 0) + int(count)

        def report(self):
            return self.rows

    monitor = calibrated(max_versions=2, observers="names", plugins=[Names])
    monitor.record({"model_version": np.repeat(list("abcd"), 1100), "prediction": np.zeros(4400)})
    assert monitor.status()["details"]["names"] == dict.fromkeys("abcd", 1100)


def test_an_open_incident_outlasts_any_number_of_later_ones():
    class Eager(Observer):
        name = "eager"

        @hookimpl
        def observe(self, issued):
            for kind in ["coverage"] + ["data"] * 1500:
                self.setup.incidents.open(kind, "Something is wrong.")

    monitor = calibrated(observers="eager", plugins=[Eager])
    monitor.predict_one({"prediction": 0})
    summary = monitor.status()
    assert (summary["verdict"], len(summary["incidents"])) == ("failing", 1000)


@pytest.mark.parametrize("mix", [lambda n: np.ones((n, 1), np.float32), np.ones])
def test_a_mix_without_weights_to_mix_is_passed_over(mix):
    class Mixer(Method):
        name = "mixer"

        @hookimpl
        def weight(self, block):
            return Weights(np.ones(len(block)), mix=mix(len(block)))

    assert calibrated(method="nexcp", scores=range(500)).predict_one({"prediction": 0}).upper > 0
    assert calibrated(method="mixer", plugins=[Mixer]).predict_one({"prediction": 0}).upper == 18
