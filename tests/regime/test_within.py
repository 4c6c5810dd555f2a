"""`auto` covers slices. `pytest -s -m ""` on this file prints the figures of docs/auto.md."""

import itertools

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax

import cpmon
from cpmon.plugin import Adjuster
from cpmon_regimes.auto import Auto
from traffic import answers, reloaded
from worlds import DAY, START, demand

BUSY = (7, 8, 17)


def traffic(task="regression", rows=15_000, features=8, uneven=True):
    """In the uneven form three hours of the day are harder, and the column `hard` says which."""
    rng = np.random.default_rng(0)
    x = {f"x_{j}": rng.normal(size=rows) for j in range(features - 1)} | {"x_hour": np.arange(rows) % 24}
    frame = pl.DataFrame(x | {"hard": (hard := np.isin(x["x_hour"], BUSY) & uneven)})
    if task == "regression":
        return frame.with_columns(
            prediction=x["x_0"], label=x["x_0"] + rng.normal(size=rows) * np.where(hard, 2.5, 1)
        )
    logits = rng.normal(size=(rows, 6)) * np.where(hard, 1.2, 3.5 if uneven else 2)[:, None]
    label = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1).astype(str)
    return frame.with_columns(**{f"p_{k}": p for k, p in enumerate(softmax(logits, axis=1).T)}, label=label)


def timed(frame, labels):
    """Return the rows, with labels that come in this way, and the settings to replay them with."""
    row, settings = pl.int_range(pl.len()), {"warmup": 50 if labels == "after 50 rows" else 1000}
    if labels == "nightly":
        due = pl.when(row < 1000).then(row + 0.5).otherwise((row // 3000 + 1) * 3000 - 0.5)
        frame = frame.with_columns(
            timestamp=START + row * DAY / 3000, label_timestamp=START + due * DAY / 3000
        )
    if labels == "a tenth":
        frame = frame.with_columns(label=pl.when((row < 1000) | (row % 10 == 0)).then("label"))
    return frame, settings | {"label_delay": 100 if labels == "100 late" else None}


def compared(name, frame, given, settings, part):
    """Return the coverage of a part of the rows without `within` and with it, and the ratio of the losses."""
    found = []
    for within in False, True:
        rows = cpmon.replay(given, options={"within": within}, **settings).rows
        later = frame[-len(rows) :]
        if "set" in rows.columns:
            hit, loss = rows["covered"], rows["set"].list.len()
        else:
            outside = (rows["lower"] - later["label"]).clip(0) + (later["label"] - rows["upper"]).clip(0)
            hit, loss = outside == 0, rows["upper"] - rows["lower"] + 20 * outside
        found.append((later.with_columns(hit=hit).filter(part)["hit"].mean(), loss.mean()))
    (before, old), (after, new) = found
    print(f"{name}: coverage {before:.3f} without, {after:.3f} with; loss {new / old - 1:+.1%}")
    return before, after, new / old


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "labels", "rows", "most"),
    [
        ("regression", "at once", 15_000, 1),
        ("regression", "100 late", 15_000, 1),
        ("regression", "nightly", 60_000, 1),
        ("classification", "at once", 15_000, 1.08),
    ],
)
def test_hard_hours_are_covered(task, labels, rows, most):
    frame = traffic(task, rows)
    before, after, loss = compared(f"hard hours, {task}, {labels}", frame, *timed(frame, labels), "hard")
    assert before < 0.82
    assert after > 0.84
    assert loss < most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "labels", "rows", "features"),
    [
        ("regression", "at once", 15_000, 8),
        ("regression", "100 late", 15_000, 8),
        ("regression", "after 50 rows", 4000, 8),
        ("regression", "nightly", 60_000, 8),
        ("regression", "a tenth", 40_000, 8),
        ("regression", "at once", 6000, 500),
        ("classification", "at once", 15_000, 8),
        ("classification", "100 late", 15_000, 8),
    ],
)
def test_even_traffic_pays_little(task, labels, rows, features):
    frame, name = traffic(task, rows, features, uneven=False), f"even, {task}, {labels}, {features} features"
    before, after, loss = compared(name, frame, *timed(frame, labels), True)
    assert after - before < 0.005
    assert loss < 1.01


@pytest.mark.slow
def test_top_sellers_are_covered_though_the_methods_see_few_of_their_labels():
    frame, top = demand(0), pl.col("prediction") > pl.col("prediction").quantile(0.99)
    before, after, loss = compared("top sellers", frame, frame, {"warmup": 30_000}, top)
    assert before < 0.84
    assert after > 0.86
    assert loss < 1


@pytest.mark.slow
@pytest.mark.parametrize("score", ["learned", "absolute"])
def test_cuts_and_restarts_change_nothing_in_batches_with_a_broken_input(score):
    """Most labels reach the adjuster alone, some of them for rows that the screen held back."""
    day = pl.int_range(pl.len()) // 300
    frame = traffic(rows=9000, features=3).with_row_index("id").with_columns(timestamp=START + day * DAY)
    frame = frame.with_columns(x_0=pl.when(~day.is_between(18, 20)).then("x_0"))

    def play(sizes, restart=lambda monitor: monitor, **options):
        monitor, results = cpmon.Monitor(score=score, options=options), []
        monitor.calibrate(frame[:3000])
        for rows in frame[3000:].iter_slices(300):
            for piece in rows.drop("label").iter_slices(next(sizes)):
                results += answers(monitor.predict(piece))
            monitor = restart(monitor)
            for piece in rows.select("id", "label").iter_slices(next(sizes)):
                monitor.observe(piece)
        return results

    whole = play(itertools.repeat(300))
    assert {each["method"] for each in whole} >= {"split", "spread"}
    assert whole != play(itertools.repeat(300), within=False)
    assert whole == play(itertools.cycle([7, 130, 3]), reloaded)


def test_a_slice_that_has_healed_gets_its_own_sets_back():
    rng, row = np.random.default_rng(0), np.arange(12_000)
    noisy = (row % 10 == 0) & (row > 1000) & (row < 4000)
    log = {"x_kind": row % 10, "prediction": 0 * row, "label": rng.normal(size=len(row)) * (1 + 99 * noisy)}
    rows = cpmon.replay(log, warmup=1000, score="absolute").rows
    width = rows["threshold"].to_numpy().reshape(-1, 10)
    assert np.median(width[250:300, 0] / width[250:300, 1]) == pytest.approx(np.e**2, rel=0.05)
    assert np.median(width[-100:, 0] / width[-100:, 1]) < 1.1


def adjusting(move):
    class Moved(Adjuster):
        name = "moved"

        def run(self, block, fit, threshold):
            return move(threshold)

    policy = type("Mine", (Auto,), {"name": "mine", "adjuster": classmethod(lambda *_: Moved)})
    return cpmon.replay(traffic(rows=3000), warmup=1000, method="mine", plugins=[policy])


def test_the_guard_stands_behind_an_adjuster_that_narrows_every_set():
    misses = (~adjusting(lambda threshold: threshold - 100).rows["covered"]).sum()
    assert 0.1 * 2000 < misses <= 0.1 * 2000 + 26.5


def test_an_adjuster_that_returns_nan_is_blamed():
    with pytest.raises(cpmon.PluginError, match=r"moved.*NaN"):
        adjusting(lambda threshold: threshold * np.nan)


@pytest.mark.slow
def test_doubtful_rows_of_many_classes_do_not_multiply_the_size():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(12_000, 60)) + np.eye(60)[0] * rng.exponential(25, (12_000, 1))
    logits = rng.permuted(logits, axis=1)
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    log = {f"p_{k}": chances[:, k] for k in range(60)}
    log["label"] = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    sizes = [cpmon.replay(log, options={"within": on}).summary["mean_size"] for on in (True, False)]
    assert sizes[0] < 1.05 * sizes[1]
