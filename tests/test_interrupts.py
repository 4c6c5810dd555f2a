"""A call that is interrupted at any line takes effect whole or not at all, and the monitor goes on as it would have."""

import io
import itertools
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon import flow
from traffic import calibrated, log, without_examples

SOURCE = tuple(str(Path(cpmon.__file__).parents[1] / folder) for folder in ("cpmon", "plugins"))
ROW = pl.int_range(pl.len())
AGAIN = ("repeats", "late_labels", "rejected", "rejected_reasons", "notes")
LAYOUTS = {
    "auto": ("regression", {}, {}),
    "warm-up": ("classification", {"method": "aci", "warmup": 150, "alpha": [0.1, 0.3]}, {}),
    "held labels": ("regression", {"method": "aci", "max_age_days": 1}, {"timestamp": 1.7e9 + 400 * ROW}),
    "versions and groups": (
        "regression",
        {"method": "dtaci", "by": "shop", "max_versions": 2, "segment": "place"},
        {"shop": ROW % 3, "model_version": ROW // 1100, "place": ROW // 500},
    ),
}


def interrupted(call, line):
    """Raise KeyboardInterrupt at this line of cpmon's, counted from the start of the call. Returns lines and result."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        result = call()
    except KeyboardInterrupt:
        result = KeyboardInterrupt
    finally:
        sys.settrace(before)
    return next(lines), result


def calls(frame, rng, calibrates):
    """Yield calls of every kind, as functions of a monitor."""
    done, unlabelled = 200, []
    if calibrates:
        yield lambda monitor: monitor.calibrate(frame[:200].drop("model_version", strict=False))
    while done < len(frame):
        size = int(rng.choice([1, 20, 150], p=[0.6, 0.25, 0.15]))
        rows, done = frame.slice(done, size), done + size
        unlabelled += rows["id", "label"].rows()
        if size == 1:
            row = rows.drop("label").row(0, named=True)
            yield lambda monitor, row=row: monitor.predict_one(row)
        else:
            rows = rows if rng.random() < 0.3 else rows.drop("label")
            yield lambda monitor, rows=rows: monitor.predict(rows).to_dicts()
        rng.shuffle(unlabelled)
        if rng.random() < 0.3:
            labels, unlabelled = pl.DataFrame(unlabelled[10:], ["id", "label"], orient="row"), unlabelled[:10]
            yield lambda monitor, labels=labels: monitor.observe(labels)
        elif unlabelled:
            label = unlabelled.pop()
            yield lambda monitor, label=label: monitor.observe_one(*label)
        if rng.random() < 0.03:
            rows = frame[done - 150 : done]
            yield lambda monitor, rows=rows: monitor.calibrate(rows)
        if done > 1500 and done % 7 == 0:
            yield recalibrate
        if rng.random() < 0.1:
            yield cpmon.Monitor.status
            yield lambda monitor: monitor.save(io.BytesIO())


def recalibrate(monitor):
    with warnings.catch_warnings(action="ignore", category=cpmon.CalibrationWarning):
        return monitor.recalibrate()


def without_retries(summary):
    """A call that was interrupted after it had taken effect brings its rows again, as repeats or rejected ones."""
    kept = {key: value for key, value in summary.items() if key not in AGAIN}
    # A `blind` incident's words count those rows too.
    kept["incidents"] = [
        each | {"what": each["kind"] == "blind" or each["what"]}
        for each in without_examples(summary)["incidents"]
    ]
    return kept | {"parts": [without_retries(part) for part in summary.get("parts", ())]}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_calls_that_are_interrupted_anywhere_and_made_again_change_no_result(layout, seed, monkeypatch):
    # With small steps and little room, calls are long ones and tables are compacted often.
    monkeypatch.setattr("cpmon.calls.CELLS_AT_ONCE", 800)
    monkeypatch.setattr(flow, "BETWEEN_TIDYING", 60)
    task, settings, columns = LAYOUTS[layout]
    frame, rng = log(task, 3500, seed, change=1500).with_columns(**columns), np.random.default_rng(seed)
    calm, shaken, stops = cpmon.Monitor(**settings), cpmon.Monitor(**settings), 0
    for call in calls(frame, rng, "warmup" not in settings):
        lines, expected = interrupted(lambda call=call: call(calm), None)
        # The second and third interrupt may hit the rollback of the first.
        for _ in range(3):
            found = interrupted(lambda call=call: call(shaken), rng.integers(lines * rng.choice([1, 2]) + 1))[
                1
            ]
            if found is not KeyboardInterrupt:
                break
            stops += 1
        else:
            found = call(shaken)
        if isinstance(expected, dict):
            found, expected = without_retries(found), without_retries(expected)
        assert found == expected
    assert without_retries(shaken.status()) == without_retries(calm.status())
    assert stops > 100


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 4])
def test_an_interrupted_call_leaves_no_trace_unless_it_is_whole(steps, monkeypatch):
    monkeypatch.setattr("cpmon.calls.CELLS_AT_ONCE", 16 * 40 // steps)
    frame = log("regression", 300).with_columns(shop=ROW // 260, place=ROW // 280)

    def started():
        monitor = cpmon.Monitor(method="aci", by="shop", segment="place", warmup=30)
        monitor.predict(frame[:250].drop("label"))
        monitor.observe(frame[:200])
        return monitor

    before, monitor = started().status(), started()
    lines = interrupted(lambda: monitor.predict(frame[240:]), None)[0]
    after, whole = monitor.status(), 0
    for line in np.linspace(0, lines - 1, 60).astype(int):
        monitor = started()
        assert interrupted(lambda monitor=monitor: monitor.predict(frame[240:]), line)[1] is KeyboardInterrupt
        whole += monitor.status() == after
        assert monitor.status() in (before, after)
    assert whole <= 2


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")
def test_a_prediction_that_a_signal_interrupts_can_be_made_again():
    rng, monitor, calm, armed, stops = (
        np.random.default_rng(0),
        *(calibrated(method="auto") for _ in range(2)),
        [],
        0,
    )

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        for i in range(1500):
            row = {"id": i, "prediction": 50.0, "label": 50 + 10 * rng.normal()}
            expected = calm.predict_one(row)
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-6, 1e-4) * (i % 5 == 4))
                answer = monitor.predict_one(row)
                armed.clear()
            except KeyboardInterrupt:
                answer, stops = monitor.predict_one(row), stops + 1
            assert answer == expected
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert (monitor.status()["labelled"], stops > 0) == (1500, True)
