"""The rules by which labels join predictions, against a model of plain dicts."""

import io
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traffic import calibrated, figures, reloaded

DAY = 86_400
REMEMBERED = 100_000
EXPIRED = object()


class Model:
    """A monitor whose threshold is 18."""

    def __init__(self, cap, age):
        self.cap, self.age = cap, age
        self.issued, self.open, self.labels, self.waiting = {}, {}, {}, {}
        self.counts, self.last = Counter(), math.inf

    def times(self, id):
        return [*self.issued.get(id, ())]

    def predict(self, id, prediction, timestamp, label):
        """Return the upper bound, or None for a row that is set aside."""
        time = timestamp or self.times(id)[-1]
        if math.isnan(prediction) or self.issued.get(id, {}).get(time, prediction) != prediction:
            self.counts["rejected"] += 1
            return None
        if time in self.times(id):
            self.counts["repeats"] += 1
        else:
            self.counts["predictions"] += 1
            if id is not None:
                self.issued.setdefault(id, {})[time], self.open[id, time] = prediction, True
            if id in self.waiting:
                self.observe(id, self.waiting.pop(id))
            self.expire(self.last if time - self.last > 2 * DAY else time)
            self.last = time
        if label is not None and id is None:
            self.judge(prediction, label)
        elif label is not None:
            self.observe(id, label, time, own=True)
        return prediction + 18

    def expire(self, now):
        for id, time in list(self.open):
            if len(self.open) <= self.cap and now - time <= self.age:
                break
            del self.open[id, time]
            self.labels[id, time] = EXPIRED
            self.counts["expired"] += 1

    def observe(self, id, label, timestamp=None, label_timestamp=None, own=False):
        if label is None:
            return
        times = (
            [timestamp] if timestamp else [t for t in self.times(id) if t <= (label_timestamp or math.inf)]
        )
        pending = [time for time in times if (id, time) in self.open]
        first = self.labels.get((id, times[-1])) if times else self.waiting.get(id)
        if id is None or len(pending) > 1:
            self.counts["rejected"] += 1
        elif pending:
            del self.open[id, pending[0]]
            self.labels[id, pending[0]] = label
            self.judge(self.issued[id][pending[0]], label)
        elif first is None:
            self.waiting[id] = label
        elif not (own and first == label):  # a repeated row counts as one repeat
            self.counts[
                "late_labels" if first is EXPIRED else "repeats" if first == label else "rejected"
            ] += 1

    def judge(self, prediction, label):
        self.counts["labelled"] += 1
        self.counts["hits"] += abs(label - prediction) <= 18

    def status(self):
        counts = self.counts
        keys = ("predictions", "labelled", "rejected", "repeats", "expired", "late_labels")
        coverage = counts["hits"] / counts["labelled"] if counts["labelled"] else None
        sizes = {"pending": len(self.open), "waiting_labels": len(self.waiting)}
        return {key: counts[key] for key in keys} | sizes | {"coverage": coverage}


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    cap=st.sampled_from([1, 5, 40, 10**6]),
    days=st.sampled_from([None, 0.5, 30]),
    spread=st.sampled_from([2, 30, 400]),
)
def test_it_follows_the_model_through_repeats_expiry_and_compaction(seed, cap, days, spread):
    rng = np.random.default_rng(seed)
    monitor, model = calibrated(max_pending=cap, max_age_days=days), Model(cap, (days or math.inf) * DAY)
    now = 0

    def draw():
        nonlocal now
        now += 1
        id = None if rng.random() < 0.05 else int(now // 2 + rng.integers(-spread, spread))
        prediction = float((id or 0) + rng.choice([0, 1, math.nan], p=[0.9, 0.05, 0.05]))
        label = [None, (id or 0) + 18.0, (id or 0) - 19.0][rng.integers(3)]
        known, time = model.times(id), 1.7e9 + now * DAY / 8
        time = [time, None, rng.choice(known)][rng.integers(3)] if known else time
        return {"id": id, "prediction": prediction, "timestamp": time, "label": label}

    def lone(row):
        """Return a label that names an earlier prediction, or was known just after it, or says neither."""
        label, time = {"id": row["id"], "label": row["label"]}, row["timestamp"]
        if time not in model.times(row["id"]):
            return label
        return label | ({"timestamp": time} if rng.random() < 0.5 else {"label_timestamp": time + 1})

    for _ in range(70):
        rows = [draw() for _ in range(rng.choice([1, 5, 30, 200], p=[0.3, 0.3, 0.35, 0.05]))]
        single = rng.random() < 0.4
        if rng.random() < 0.55:
            rows = rows if rng.random() < 0.3 else [row | {"label": None} for row in rows]
            issued = (
                [monitor.predict_one(row).upper for row in rows] if single else monitor.predict(rows)["upper"]
            )
            assert list(issued) == [model.predict(**row) for row in rows]
        else:
            labels = [lone(row | {"timestamp": None} if single else row) for row in rows]
            for label in labels:
                model.observe(**label)
                if single:
                    monitor.observe_one(**label)
            if not single:
                monitor.observe(labels)
        if rng.random() < 0.05:
            monitor = reloaded(monitor)
        if rng.random() < 0.3:
            assert monitor.status().items() >= model.status().items()
    assert monitor.status().items() >= model.status().items()


def settled(start, stop):
    return {
        "id": np.arange(start, stop),
        "prediction": np.zeros(stop - start),
        "label": np.ones(stop - start),
    }


def test_repeats_are_recognised_among_the_pending_and_the_last_100000_settled():
    monitor = calibrated()
    monitor.predict_one({"id": "open", "prediction": 0})
    for start in range(0, 3 * REMEMBERED, 50_000):
        monitor.predict(settled(start, start + 50_000))
    monitor = reloaded(monitor)
    other = monitor.predict({"id": ["open", 2 * REMEMBERED, 2 * REMEMBERED - 1], "prediction": [1, 1, 1]})
    assert other["upper"].to_list() == [None, None, 19]
    monitor.observe_one("open", 3)
    assert figures(monitor, "labelled", "pending", "rejected") == (3 * REMEMBERED + 1, 1, 2)


def test_waiting_labels_have_a_cap_and_the_oldest_give_way():
    monitor = calibrated()
    monitor.observe({"id": np.arange(REMEMBERED + 5), "label": np.ones(REMEMBERED + 5)})
    assert figures(monitor, "waiting_labels", "orphan_labels") == (REMEMBERED, 5)
    monitor.predict({"id": [4, 5], "prediction": [0, 0]})
    assert figures(monitor, "labelled", "pending", "waiting_labels") == (1, 1, REMEMBERED - 1)


@pytest.mark.slow
@pytest.mark.parametrize("traffic", ["settled", "unlabelled", "orphans", "one id"])
def test_state_stops_growing(traffic):
    monitor, sizes = calibrated(max_pending=1000), []
    for start in range(0, 1_200_000, 20_000):
        rows = settled(start, start + 20_000)
        if traffic == "orphans":
            monitor.observe(rows)
        elif traffic == "one id":
            monitor.predict(rows | {"id": 0 * rows["id"], "timestamp": 1.7e9 + rows["id"]})
        else:
            monitor.predict(rows if traffic == "settled" else rows | {"label": np.full(20_000, np.nan)})
        if start % 300_000 == 280_000:
            monitor.save(file := io.BytesIO())
            sizes.append(file.tell())
    assert max(sizes[2:]) < 1.2 * max(sizes[:2])


def test_age_goes_by_event_time_and_not_by_the_clock():
    monitor = calibrated(max_age_days=2)
    days = ["2001-01-01", "2001-01-02", "2001-01-03", "2001-01-03T00:00:01"]
    expired = []
    for day in days:
        monitor.predict_one({"id": day, "prediction": 0, "timestamp": day})
        expired.append(monitor.status()["expired"])
    assert expired == [0, 0, 0, 1]
    monitor.observe({"id": days[:2], "label": [0, 0]})
    assert figures(monitor, "labelled", "late_labels", "pending") == (1, 1, 2)


@pytest.mark.parametrize("odd", [None, "2901-01-01"])
def test_one_row_with_an_odd_time_does_not_lift_the_age_limit(odd):
    monitor = calibrated(max_age_days=2)
    monitor.predict_one({"id": "odd", "prediction": 0, "timestamp": odd})
    for day in range(1, 31):
        monitor.predict_one({"id": day, "prediction": 0, "timestamp": f"2001-01-{day:02}"})
    assert monitor.status()["pending"] <= 4
