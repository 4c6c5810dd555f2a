import numpy as np
import pytest

import cpmon
from cpmon.pipeline.guard import Guard
from cpmon.plugin import Block, Setup
from traffic import arrivals

INTERVAL, CLASSES = [-1.0, 1.0, 1.0], [0.1, 0.9, 0.999]


class Table:
    """A guard behind a method that always asks for the same threshold."""

    def __init__(self, alpha=0.1, fit=INTERVAL, threshold=0.0, rows=5000, ceiling=np.inf):
        classify = fit is CLASSES
        setup = Setup(alpha, 0, classify, ("a", "b", "c") * classify, (), np.zeros(0, bool))
        self.guard, self.fit, self.threshold = Guard(setup, ceiling), np.array([fit]), np.array([threshold])
        setup.pending.resize(0, rows)

    def send(self, row, label=np.nan):
        slot, nothing = np.array([row]), np.zeros((1, 0))
        block = Block(
            ~np.isnan([label]), slot, slot, np.array([label], float), nothing, nothing, nothing, nothing
        )
        return self.guard.widen(block, self.fit, self.threshold)[0]

    def play(self, labels):
        """Return the threshold issued before each label."""
        issued = []
        for label in labels:
            issued.append(self.send(0))
            self.send(0, label)
        return np.array(issued)


def worst_excess(misses, alpha):
    """Return the most by which any stretch of labels exceeds its share of misses."""
    total = np.cumsum([0, *(np.array(misses) - alpha)])
    return (total - np.minimum.accumulate(total)).max()


@pytest.mark.parametrize("alpha", [0.01, 0.1, 0.2])
@pytest.mark.parametrize("delay", ["none", "fixed", "random", "bursts"])
def test_the_bound_holds_on_every_stretch_when_each_finite_set_misses(alpha, delay):
    table, issued, before, misses, overtaken = Table(alpha), {}, {}, [], 0
    for is_label, row in arrivals(3000, delay):
        if is_label:
            table.send(row, 1e300)
            overtaken = max(overtaken, len(misses) - before[row])
            misses.append(issued[row] < np.inf)
        else:
            issued[row], before[row] = table.send(row), len(misses)
    cap = 85 * (alpha * (1 - alpha)) ** 0.5
    assert cap <= worst_excess(misses, alpha) <= cap + 4 * overtaken + 1


@pytest.mark.parametrize("rounds", [2000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_an_opponent_just_outside_each_interval_wins_little_more_than_alpha(rounds):
    monitor = cpmon.Monitor()
    monitor.calibrate({"prediction": np.zeros(1000), "label": np.random.default_rng(0).normal(size=1000)})
    misses = []
    for row in range(rounds):
        answer = monitor.predict_one({"id": row, "prediction": 0.0})
        assert answer.lower <= answer.upper
        label = np.nextafter(answer.upper, np.inf) if row % 2 else np.nextafter(answer.lower, -np.inf)
        misses.append(abs(label) < 1e300)
        monitor.observe_one(row, float(label) if misses[-1] else 0.0)
    assert 1 - monitor.status()["coverage"] == pytest.approx(np.mean(misses))
    print(f"the opponent won {np.mean(misses):.4f} of {rounds} rounds")
    assert worst_excess(misses, 0.1) <= 26.5


@pytest.mark.parametrize(("fit", "threshold", "miss"), [(INTERVAL, 0.0, 1e9), (CLASSES, 0.5, -1)])
def test_sets_are_left_alone_then_widen_then_hold_everything(fit, threshold, miss):
    issued = Table(fit=fit, threshold=threshold).play([miss] * 31)
    # Each miss adds 0.9. A debt of 14.025 is free, and the cap is 25.5.
    assert (issued[:16] == threshold).all()
    assert (np.diff(issued[15:30]) > 0).all()
    assert np.isfinite(issued[28])
    assert issued[29] == np.inf


def test_a_debt_halfway_to_the_cap_doubles_the_width():
    table = Table()
    table.guard.account["debt"] = (14.025 + 25.5) / 2
    assert table.send(0) == pytest.approx(1)


def test_easy_stretches_bank_no_credit():
    assert (Table().play([0] * 2000 + [1e9] * 40)[2000:] == Table().play([1e9] * 40)).all()


def test_hits_pay_the_debt_off():
    issued = Table().play([1e9] * 25 + [0] * 100)
    assert issued[25] > 1
    assert issued[-1] == 0


def test_a_ceiling_holds_finite_thresholds_while_its_sets_cover():
    assert (Table(threshold=50.0, ceiling=1.0).play([0] * 100) == 1).all()
    assert Table(threshold=0.5, ceiling=1.0).send(0) == 0.5
    assert Table(threshold=np.inf, ceiling=1.0).send(0) == np.inf


def test_a_ceiling_that_is_too_low_is_lifted_before_the_sets_turn_infinite():
    issued = Table(threshold=1000.0, ceiling=1.0).play([500] * 20)
    assert 499 <= issued[15] <= 1000


def test_the_count_of_labels_may_wrap_around():
    table = Table()
    table.guard.account["labels"] = 2**32 - 5
    table.send(1)
    table.play([0] * 10)
    table.send(1, 0)
    assert table.guard.account["delay"][0] == 1


def test_no_set_is_empty():
    assert Table(fit=CLASSES, threshold=-np.inf).send(0) == 0.1
    assert Table(threshold=-np.inf).send(0) == pytest.approx(-1)


def test_a_straggler_does_not_lift_the_cap():
    table = Table()
    table.send(1)
    table.play([0] * 3000)
    table.send(1, 0)
    assert table.play([1e9] * 31)[-1] == np.inf
