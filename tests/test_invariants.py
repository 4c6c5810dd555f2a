"""The invariants that hold for every monitor, as seeded properties."""

import io
import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import cpmon
from traffic import TASKS, answers, arrivals, events_of, figures, holds, log, reloaded, send, without_examples

CALIBRATION, ROWS = 150, 550
METHODS = {
    "auto": {},
    "split": {"window": 60},
    "weighted": {"window": 100},
    "nexcp+aci": {"window": 100},
    "dtaci": {"window": 100},
}
ROW = pl.int_range(pl.len())
LAYOUTS = {
    "plain": ({}, {}),
    "segments": (
        {"segment": "place", "calibrate_per": "segment", "max_segments": 4},
        {"place": ROW % 2 + ROW // 200},
    ),
    "classes": ({"calibrate_per": "class"}, {}),
    "versions": ({"warmup": 60}, {"model_version": (ROW + ROW % 3 * 40) // 300}),
    "levels": ({"alpha": [0.1, 0.3]}, {}),
    "times": ({"max_age_days": 1}, {"timestamp": 1.7e9 + ROW // 70 * 50_000}),
    "sampled labels": ({}, {"label_probability": 1 / (1 + ROW % 3)}),
}
"""Further settings, and the columns that go with them."""
seeds = st.integers(0, 2**32)
cuts = st.lists(st.sampled_from([1, 2, 3, 17, 1000]), min_size=1, max_size=5).map(lambda sizes: [*sizes, 40])
# A failing seed is no easier to read for being small.
few = settings(max_examples=3, phases=[Phase.generate])


def everywhere(test):
    return pytest.mark.parametrize("task", TASKS)(pytest.mark.parametrize("method", METHODS)(few(test)))


class Case:
    """A monitor's settings, calibration rows and events, among them repeats, bad rows and early labels."""

    def __init__(self, task, method, seed, calibrates=True, layout="plain"):
        rng = np.random.default_rng(seed)
        frame = log(task, CALIBRATION + ROWS, seed, change=CALIBRATION + 250)
        chosen, columns = LAYOUTS[layout]
        frame = frame.with_columns(**columns)
        self.settings = {"method": method, "options": METHODS[method], "warmup": CALIBRATION, "seed": seed}
        self.settings |= chosen
        self.calibration = frame[: CALIBRATION * calibrates]
        self.events = events_of(frame[CALIBRATION:], arrivals(ROWS, "bursts", seed))
        output = "prediction" if task == "regression" else "p_a"
        for fault in [{}, {output: math.nan}, {output: 0.5}] * 10:
            is_label, row = self.events[rng.integers(len(self.events))]
            self.events.insert(
                rng.integers(1, len(self.events)), (is_label, row if is_label else row | fault)
            )

    def monitor(self):
        monitor = cpmon.Monitor(**self.settings)
        monitor.calibrate(self.calibration)
        return monitor

    def run(self, sizes=(1000,)):
        monitor = self.monitor()
        return send(monitor, self.events, sizes and itertools.cycle(sizes)), without_examples(
            monitor.status()
        )


@pytest.mark.parametrize("task", TASKS)
def test_the_cases_pass_through_a_change_of_regime(task):
    results, status = Case(task, "auto", 0).run()
    assert len({each["method"] for each in results} - {None}) > 1
    assert all(status[key] for key in ("regime_changes", "alarms", "rejected", "repeats"))


@everywhere
@given(seed=seeds, row=st.integers(CALIBRATION, CALIBRATION + ROWS - 2), delay=st.sampled_from([0, 3, 40]))
def test_no_look_ahead(task, method, seed, row, delay):
    true, other = (log(task, CALIBRATION + ROWS, seed + k, change=CALIBRATION + 100) for k in (0, 1))
    # All that is not known when `row` is predicted comes from another log.
    known = max(row - delay, CALIBRATION)
    forged = pl.concat([true[: row + 1], other[row + 1 :]]).with_columns(
        pl.concat([true["label"][:known], other["label"][known:]])
    )
    first, second = (
        cpmon.replay(each, warmup=CALIBRATION, label_delay=delay, method=method, options=METHODS[method]).rows
        for each in (true, forged)
    )
    assert answers(first[: row + 1 - CALIBRATION]) == answers(second[: row + 1 - CALIBRATION])


@pytest.mark.slow
@everywhere
@given(seed=seeds, sizes=cuts, calibrates=st.booleans())
def test_cuts_do_not_matter(task, method, seed, sizes, calibrates):
    case = Case(task, method, seed, calibrates)
    assert case.run() == case.run(sizes) == case.run(None)


@pytest.mark.slow
@everywhere
@given(seed=seeds, place=st.integers(1, CALIBRATION - 1))
def test_cuts_of_the_calibration_rows_do_not_matter(task, method, seed, place):
    case, monitor = Case(task, method, seed), cpmon.Monitor(**Case(task, method, seed).settings)
    monitor.calibrate(case.calibration[:place])
    monitor.calibrate(case.calibration[place:])
    assert (
        send(monitor, case.events, itertools.repeat(1000)),
        without_examples(monitor.status()),
    ) == case.run()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("method", METHODS)
def test_a_replay_is_the_live_monitor(task, method):
    frame, chosen = log(task, 800, change=400), {"method": method, "options": METHODS[method]}
    for delay, order in ((0, "none"), (7, "fixed")):
        result = cpmon.replay(frame, warmup=200, label_delay=delay, **chosen)
        monitor = cpmon.Monitor(served="baseline", **chosen)
        monitor.calibrate(frame[:200])
        assert send(monitor, events_of(frame[200:], arrivals(600, order))) == answers(result.rows)
        keys = ("methods", "regime_changes", "alarms", "details")
        assert figures(monitor, *keys) == tuple(result.summary[key] for key in keys)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("method", ["auto", "nexcp+aci"])
@pytest.mark.parametrize("named", [True, False])
def test_one_long_call_equals_many_short_ones(task, method, named):
    frame = log(task, 7000, change=3000)
    frame = frame if named else frame.drop("id")
    whole, parts = (cpmon.Monitor(method=method, warmup=300) for _ in range(2))
    assert whole.predict(frame).equals(pl.concat(parts.predict(part) for part in frame.iter_slices(333)))
    # Observers take a batch in turn, so their incidents' order, and a slice's words, may differ.
    one, other = (each.status() for each in (whole, parts))
    assert one | {"incidents": open_kinds(one)} == other | {"incidents": open_kinds(other)}


def open_kinds(status):
    return sorted(each["kind"] for each in status["incidents"] if not each["closed"])


@everywhere
@given(seed=seeds)
def test_judged_as_issued(task, method, seed):
    case = Case(task, method, seed)
    results, status = case.run()
    issued = {each["id"]: each for each in results if each["threshold"] is not None}
    labels = {row["id"]: row["label"] for is_label, row in case.events if is_label}
    hits = [holds(answer, labels[name]) for name, answer in issued.items()]
    assert (status["labelled"], status["coverage"]) == (len(hits), sum(hits) / len(hits))
    finite = [each for each in issued.values() if each["threshold"] < math.inf]
    sized = finite if task == "regression" else issued.values()
    sizes = [max(e["upper"] - e["lower"], 0) if e["set"] is None else len(e["set"]) for e in sized]
    assert status["mean_size"] == pytest.approx(np.mean(sizes))
    assert status["infinite"] == pytest.approx(1 - len(finite) / len(issued))


@pytest.mark.slow
@everywhere
@given(seed=seeds, places=st.lists(st.integers(0, 2 * ROWS), max_size=4), calibrates=st.booleans())
def test_resume_equals_run(task, method, seed, places, calibrates):
    case = Case(task, method, seed, calibrates)
    monitor, results = reloaded(cpmon.Monitor(**case.settings)), []
    for part in (case.calibration[:40], case.calibration[40:]):
        monitor.calibrate(part)
        monitor = reloaded(monitor)
    # Event 130 is within the warm-up of a monitor that was given no calibration rows.
    for start, stop in itertools.pairwise([0, *sorted([*places, 130]), None]):
        results += send(monitor, case.events[start:stop], itertools.cycle([1000, 1, 1]))
        saved, monitor = monitor, reloaded(monitor)
        assert monitor.status() == saved.status()
    assert (results, without_examples(monitor.status())) == case.run()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", pytest.param("nexcp+aci", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
@few
@given(task=st.sampled_from(TASKS), seed=seeds, sizes=cuts, calibrates=st.booleans())
def test_cuts_and_restarts_do_not_matter_in_any_layout(method, layout, task, seed, sizes, calibrates):
    case = Case("classification" if layout == "classes" else task, method, seed, calibrates, layout)
    monitor, results = case.monitor(), []
    for start in range(0, len(case.events), 270):
        monitor = reloaded(monitor)
        results += send(monitor, case.events[start : start + 270], itertools.cycle([1, *sizes]))
    expected, status = case.run()
    assert results == expected
    assert without_examples(monitor.status()) == status


@pytest.mark.slow
@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
@few
@given(seed=seeds, row=st.integers(CALIBRATION, CALIBRATION + ROWS - 2), delay=st.sampled_from([0, 40]))
def test_a_log_that_ends_sooner_gets_the_same_sets_in_any_layout(layout, seed, row, delay):
    chosen, columns = LAYOUTS[layout]
    frame = log("classification", CALIBRATION + ROWS, seed, change=300).with_columns(**columns)
    whole, part = (
        answers(cpmon.replay(each, label_delay=delay, **chosen | {"warmup": CALIBRATION}).rows)
        for each in (frame, frame[: row + 1])
    )
    assert whole[: len(part)] == part


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_resume_equals_run_across_a_second_calibration(task):
    case, again = Case(task, "auto", 5), log(task, 200, 6, change=0)
    outcomes = []
    for pause in (lambda monitor: monitor, reloaded):
        monitor = case.monitor()
        results = send(monitor, case.events[:700], itertools.repeat(50))
        for part in again.iter_slices(100):
            monitor = pause(monitor)
            monitor.calibrate(part)
        for part in (case.events[700:750], case.events[750:]):
            monitor = pause(monitor)
            results += send(monitor, part, itertools.repeat(50))
        outcomes.append((results, monitor.status()))
    assert outcomes[0] == outcomes[1]


@everywhere
@given(seed=seeds, stop=st.integers(100, 2 * ROWS), cap=st.integers(20, 150))
def test_every_row_is_accounted_for(task, method, seed, stop, cap):
    case = Case(task, method, seed)
    case.settings["max_pending"] = cap
    case.events = case.events[:stop]
    _, status = case.run()
    assert status["predictions"] == status["labelled"] + status["pending"] + status["expired"]
    kept = ("predictions", "labelled", "waiting_labels", "late_labels", "repeats", "rejected")
    assert sum(status[key] for key in kept) == len(case.events)
    assert status["pending"] <= cap
    assert json.loads(json.dumps(status, allow_nan=False)) == status


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("method", ["auto", "dtaci"])
def test_memory_is_bounded_by_the_windows_and_the_pending_rows(task, method):
    frame, sizes = log(task, 1000).drop("id"), []
    monitor = cpmon.Monitor(method=method)
    monitor.calibrate(frame)
    for _ in range(3):
        for _ in range(12):
            monitor.predict(frame)
            monitor.predict(frame.drop("label"))
        monitor.save(file := io.BytesIO())
        sizes.append(file.tell())
    assert sizes[-1] < 1.2 * sizes[0]


def test_monitors_share_nothing():
    cases = [Case(task, "auto", seed) for task in TASKS for seed in (1, 2)]
    monitors, results = [case.monitor() for case in cases], [[] for _ in cases]
    for start in range(0, len(cases[0].events), 100):
        for case, monitor, own in zip(cases, monitors, results, strict=True):
            own += send(monitor, case.events[start : start + 100], itertools.repeat(100))
    assert results == [case.run()[0] for case in cases]


def test_threads_may_share_a_monitor():
    frame, monitor = log("regression", 900), cpmon.Monitor(method="aci")
    monitor.calibrate(frame[:100])
    streams = [events_of(part, arrivals(200, "fixed")) for part in frame[100:].iter_slices(200)]
    with ThreadPoolExecutor(4) as pool:
        results = [each for part in pool.map(lambda events: send(monitor, events), streams) for each in part]
    hits = sum(map(holds, results, frame["label"][100:]))
    assert figures(monitor, "labelled", "pending", "coverage") == (800, 0, hits / 800)
