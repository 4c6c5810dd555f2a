import itertools
import math
from collections import Counter

import numpy as np
import polars as pl
import pytest

import cpmon
import plain
from cpmon_shared.debts import WIDTH, cuts_of
from traffic import DELAYS, TASKS, arrivals, events_of, holds, reloaded, send

START = 60
ALPHA = 1 / math.pi**2
"""With it no debts add up to 0, where rounding would decide whether a score that ties is covered."""


def rows_of(task, count=460):
    """Every column has few values, all seen in calibration, so each value is a group."""
    rng = np.random.default_rng(0)
    hour, kind = np.arange(count) % 24, rng.choice(["a", "b", None], count)
    frame = pl.DataFrame({"id": range(count), "x_hour": hour, "x_kind": kind.tolist()})
    frame = frame.with_columns(place=pl.Series(rng.integers(0, 40, count)))
    if task == "regression":
        prediction = rng.choice([0.5, 2.25, 7.0], count)
        return frame.with_columns(
            prediction=prediction, label=prediction + rng.normal(size=count) * np.where(hour < 6, 4, 1)
        )
    chance = rng.choice([0.125, 0.25, 0.625, 0.75], count)
    label = np.where(rng.random(count) < np.where(hour < 6, 0.5, chance), "yes", "no")
    return frame.with_columns(p_yes=chance, p_no=1 - chance, label=label)


def definition(frame, order, columns, eta, patience=None, window=None):
    """Return the paper's thresholds: theta has an entry for each group, and each label takes a gradient step."""
    scores, groups = [], []
    for row in frame.to_dicts():
        if "prediction" in row:
            output, score = [row["prediction"]] * 2, abs(row["label"] - row["prediction"])
        else:
            output, score = [max(row["p_yes"], row["p_no"]), row["p_yes"] > 0.5], 1 - row[f"p_{row['label']}"]
        scores.append(score)
        groups.append(list(enumerate([*output, *(row[name] for name in columns)])))
    seen, step = scores[:START], eta * np.ptp(scores[:START]) / len(groups[0])
    theta, issued, labels, delay = Counter(), {}, 0, 0.0
    for is_label, row in order:
        if is_label:
            threshold, then = issued[row]
            for group in groups[START + row]:
                theta[group] += step * ((scores[START + row] > threshold) - ALPHA)
            delay, labels = delay + np.clip(labels - then - delay, -0.1, 1), labels + 1
            seen.append(scores[START + row])
        else:
            offset = sum(theta[group] for group in groups[START + row]) / (1 + delay / (patience or math.inf))
            issued[row] = plain.quantile(seen[-window:] if window else seen[:START], ALPHA) + offset, labels
    return [threshold for threshold, _ in issued.values()]


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize(
    ("options", "features", "segment"),
    [
        ({}, None, None),
        ({"patience": 5, "window": 40}, None, "place"),
        ({}, ["x_kind"], None),
        ({}, [], "place"),
    ],
)
def test_it_equals_its_definition_across_cuts_and_a_restart(task, delay, options, features, segment):
    frame, order = rows_of(task), arrivals(400, delay)
    options = {"eta": math.pi / 10, "patience": None} | options
    monitor = cpmon.Monitor(
        method="gcaci", alpha=ALPHA, segment=segment, options=options | {"features": features}
    )
    monitor.calibrate(frame[:START])
    events = events_of(frame[START:], order)
    answers = send(monitor, events[:300]) + send(reloaded(monitor), events[300:], itertools.cycle([9, 2]))
    columns = [*(["x_hour", "x_kind"] if features is None else features), *filter(None, [segment])]
    assert [each["threshold"] for each in answers] == pytest.approx(
        definition(frame, order, columns, **options)
    )


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 5])
@pytest.mark.parametrize("method", ["gcaci", "aci"])
def test_an_opponent_who_hides_the_misses_in_one_group_meets_the_bound(method, delay):
    """It misses whenever it can in one group, and never in the others. `aci` is content with the average."""
    rounds, step, groups_of_a_row = 6000, 0.25, 3
    options = {"eta": step * groups_of_a_row, "score_range": 1, "patience": None} if method == "gcaci" else {}
    monitor = cpmon.Monitor(method=method, alpha=ALPHA, options=options | {"window": None})
    monitor.calibrate({"x_kind": np.arange(99) % 3, "prediction": [0.0] * 99, "label": np.linspace(0, 1, 99)})
    waiting, debts, excess = [], np.zeros(3), 0.0
    for row in range(rounds):
        answer = monitor.predict_one({"id": row, "x_kind": row % 3, "prediction": 0.0})._asdict()
        label = float(np.clip(answer["upper"] + 1e-9, 0, 1)) * (row % 3 == 0)
        waiting.append((row, label, not holds(answer, label)))
        if row >= delay:
            due, label, miss = waiting.pop(0)
            monitor.observe_one(due, label)
            debts[due % 3] += miss - ALPHA
            # Scores and quantile lie between 0 and 1, so B is 1.
            bound = math.sqrt((due + 1) * (2 / step + groups_of_a_row * (2 * delay + 1)))
            excess = max(excess, abs(debts).max() / bound)
    if method == "gcaci":
        assert excess <= 1
        assert abs(debts / (rounds / 3)).max() < 0.01
    else:
        assert debts[0] / (rounds / 3) > 0.15


def test_by_default_it_covers_a_noisy_range_that_split_misses():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 13_000))
    log = {f"x_{j}": x[j] for j in range(3)} | {"prediction": x[0]}
    log["label"] = x[0] + rng.normal(size=13_000) * np.where(x[1] > 1, 3, 1)
    split, grouped = (
        cpmon.replay(log, warmup=1000, method=method).rows["covered"].filter(x[1, 1000:] > 1).mean()
        for method in ("split", "gcaci")
    )
    assert split < 0.65
    assert grouped > 0.84


def test_a_feature_that_the_rows_lack_is_refused():
    monitor = cpmon.Monitor(method="gcaci", options={"features": ["x_town"]})
    with pytest.raises(cpmon.InputError, match="'x_town' is not a feature; the rows have x_hour, x_kind"):
        monitor.calibrate(rows_of("regression"))


def test_too_few_scores_give_infinite_sets_whatever_the_debts():
    monitor = cpmon.Monitor(method="gcaci")
    monitor.calibrate({"prediction": [0.0] * 3, "label": [1, 2, 3]})
    with pytest.warns(cpmon.CalibrationWarning):
        rows = monitor.predict({"prediction": [0.0] * 50, "label": [1.0] * 50})
    assert rows["threshold"].min() == np.inf


@pytest.mark.parametrize(
    ("seen", "later"),
    [
        (range(24), range(24)),
        (range(1, 32), range(1, 32)),
        ([6, 7], range(1, 13)),
        ([0.1, 0.25], [0.1, 0.25]),
    ],
)
def test_each_of_a_few_values_gets_a_group(seen, later):
    groups = np.searchsorted(cuts_of(np.array([*seen, np.nan, np.inf]), False), later)
    assert len(set(groups)) == len(later)


def test_common_categories_stay_apart_among_100_000():
    codes = np.random.default_rng(0).permutation(100_000).astype(np.float32)
    cuts = cuts_of(np.concatenate([codes, codes[:25].repeat(10)]), True)
    assert len(cuts) < WIDTH
    assert len(set(np.searchsorted(cuts, codes[:25]))) == 25
