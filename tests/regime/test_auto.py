import json

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon_methods.known_acquisition import KnownAcquisition
from cpmon_regimes.auto import DRIFT
from traffic import TASKS, log

WARMUP = 1000


def moved(seed=0, rows=6000, shift=0.0, drift=0.0):
    """Return a log whose noise grows with x_0, and which changes after 3,000 rows."""
    rng, after = np.random.default_rng(seed), np.arange(rows) >= 3000
    x = rng.normal(size=(4, rows))
    x[0] += shift * after
    label = x[1] + np.exp(0.5 * x[0]) * rng.normal(size=rows) + drift * after
    return pl.DataFrame({f"x_{j}": x[j] for j in range(4)} | {"prediction": x[1], "label": label})


def losses(rows, label, alpha=0.1):
    """Return each row's interval score, or its set size."""
    if "set" in rows.columns:
        return rows["set"].list.len().to_numpy()
    lower, upper, label = rows["lower"].to_numpy(), rows["upper"].to_numpy(), label.to_numpy()
    return upper - lower + 2 / alpha * (np.maximum(lower - label, 0) + np.maximum(label - upper, 0))


def worst_slice(frame, hits):
    """Return the lowest coverage of 500 or more rows that share a value or a tenth of a feature or the prediction."""
    lowest = []
    for column in frame.select(pl.col("^(x_.*|prediction)$")):
        is_number = column.dtype != pl.String and column.n_unique() > 24
        key = (column.rank() - 1) * 10 // len(column) if is_number else column
        slices = pl.DataFrame({"key": key, "hit": hits}).group_by("key").agg(pl.mean("hit"), pl.len())
        lowest += slices.filter(pl.col("len") >= 500)["hit"].to_list()
    return min(lowest, default=np.nan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("delay", "interval_score", "set_size", "worst_log", "coverage", "worst_window"),
    [(0, 0.75, 0.82, 1.05, 0.89, 0.84), (100, 0.88, 1.0, 1.1, 0.885, 0.65)],
)
def test_it_beats_the_best_peer_on_public_logs(
    shared, delay, interval_score, set_size, worst_log, coverage, worst_window
):
    folder, ratios = shared / "data" / "logs", {True: [], False: []}
    for name, peers in json.loads((folder / "peers.json").read_text()).items():
        frame = pl.read_parquet(folder / f"{name}.parquet")
        rows = cpmon.replay(frame, warmup=WARMUP, label_delay=delay).rows
        best = min(peer["loss"] for peer in peers[str(delay)].values() if peer["coverage"] >= 0.88)
        ratio, hits = losses(rows, frame["label"][WARMUP:]).mean() / best, rows["covered"].cast(float)
        window = hits.rolling_mean(500).min()
        print(f"{name}, delay {delay}: ratio {ratio:.2f}, coverage {hits.mean():.3f}, worst 500 {window:.3f}")
        print(f"    worst slice {(lowest := worst_slice(frame[WARMUP:], hits)):.3f}")
        # The boardings collapse near the end of their log, and no set can know that before the labels come.
        assert not lowest < (0.84 if not delay else 0.75 if name.startswith("chicago") else 0.81)
        assert ratio <= worst_log
        assert hits.mean() >= coverage
        assert window >= worst_window
        assert rows["threshold"].is_infinite().mean() <= 0.005
        if not name.startswith("control"):
            ratios["set" in rows.columns].append(ratio)
    assert np.exp(np.log(ratios[False]).mean()) <= interval_score
    assert np.exp(np.log(ratios[True]).mean()) <= set_size


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("delay", [0, 1, 100])
def test_labels_that_have_not_arrived_change_no_set(task, delay):
    frame = log(task, 2500, change=1200)
    other = frame.with_columns(label=pl.concat([frame["label"][:2000], frame["label"][2000:].reverse()]))
    first, second = (
        cpmon.replay(each, warmup=WARMUP, label_delay=delay).rows.drop("covered") for each in (frame, other)
    )
    blind = 2001 + delay - WARMUP
    assert first[:blind].equals(second[:blind])
    assert not first.equals(second)


def test_it_reweights_when_inputs_move_as_labels_stop():
    coverage = {"auto": [], "split": []}
    for seed in range(8):
        frame = moved(seed, shift=1.0)
        blind = frame.with_columns(label=pl.when(pl.int_range(pl.len()) < 3000).then("label"))
        for method, covered in coverage.items():
            rows = cpmon.replay(blind, warmup=WARMUP, method=method).rows[2300:]
            covered.append(frame["label"][3300:].is_between(rows["lower"], rows["upper"]).mean())
            assert rows["method"].mode().item() == {"auto": "weighted", "split": "split"}[method]
    assert np.mean(coverage["split"]) < 0.78
    assert np.mean(coverage["auto"]) >= 0.885


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.01, 0.1, 0.2])
@pytest.mark.parametrize("labels", ["at once", "late", "in batches", "a tenth"])
def test_it_covers_and_is_sharp_through_a_drift(alpha, labels):
    frame, row = moved(rows=12_000, drift=2.0), pl.int_range(pl.len())
    arrival = pl.when(row < WARMUP).then(2 * row + 1).otherwise((row // 288 + 1) * 576 - 1)
    given = {
        "in batches": frame.with_columns(
            timestamp=pl.from_epoch(2 * row), label_timestamp=pl.from_epoch(arrival)
        ),
        "a tenth": frame.with_columns(label=pl.when((row < WARMUP) | (row % 10 == 0)).then("label")),
    }.get(labels, frame)
    settings = {"warmup": WARMUP, "alpha": alpha, "label_delay": 100 if labels == "late" else None}
    rows = cpmon.replay(given, **settings).rows
    plain = cpmon.replay(given, method="split", options={"window": 1000}, **settings).rows
    label = frame["label"][WARMUP:]
    assert 1 - label.is_between(rows["lower"], rows["upper"]).mean() < 1.1 * alpha + 0.005
    assert losses(rows, label, alpha).mean() < 0.9 * losses(plain, label, alpha).mean()
    assert rows["method"][-1] == "dtaci"


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-6, 1e9])
@pytest.mark.parametrize("delay", [0, 100])
def test_the_unit_of_the_outputs_changes_neither_coverage_nor_sharpness(unit, delay):
    frame = moved(drift=2.0)
    scaled = frame.with_columns(pl.col("prediction", "label") * unit)
    plain, other = (cpmon.replay(each, warmup=WARMUP, label_delay=delay).rows for each in (frame, scaled))
    assert other["covered"].mean() == pytest.approx(plain["covered"].mean(), abs=0.003)
    expected = unit * losses(plain, frame["label"][WARMUP:]).mean()
    assert losses(other, scaled["label"][WARMUP:]).mean() == pytest.approx(expected, rel=0.01)
    assert (other["regime"] == plain["regime"]).mean() > 0.99


def test_late_labels_make_the_papers_dtaci_infinite_but_not_autos():
    frame = moved(drift=4.0)
    paper, auto = (cpmon.replay(frame, warmup=WARMUP, label_delay=100, method=m) for m in ("dtaci", "auto"))
    assert paper.summary["infinite"] > 0.02
    assert auto.summary["infinite"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_labels_thousands_of_rows_late_leave_coverage_steady(seed):
    result = cpmon.replay(moved(seed, rows=61_000), warmup=WARMUP, label_delay=6000)
    assert result.summary["alarms"] == []
    # A window of 1,000 scores that never change gives about 0.01.
    assert result.rows["covered"].to_numpy().reshape(-1, 2000).mean(axis=1).std() < 0.017


def test_the_misses_of_a_large_shift_widen_sets_only_once():
    rows = cpmon.replay(moved(rows=9000, drift=30.0), warmup=WARMUP, label_delay=400).rows[2400:]
    assert rows["covered"].mean() > 0.9
    assert (rows["upper"] - rows["lower"]).mean() < 150


def test_coarse_levels_change_little():
    exact, coarse = (
        cpmon.replay(moved(drift=2.0), label_delay=100, method="dtaci", options=DRIFT | {"coarse": each}).rows
        for each in (False, True)
    )
    assert (exact["threshold"] / coarse["threshold"] - 1).abs().mean() < 0.002


def test_patience_and_leeway_slow_and_hold_the_level():
    def level(misses, **options):
        monitor = cpmon.Monitor(method="dtaci", options={"gammas": (0.01,), "window": None} | options)
        monitor.calibrate({"prediction": [0] * 99, "label": range(1, 100)})
        monitor.predict({"id": range(21), "prediction": [0] * 21})
        monitor.observe({"id": range(misses), "label": [1000] * misses})
        return monitor.status()["details"]["dtaci"]["level"]

    assert level(1) == pytest.approx(0.091)
    assert level(1, patience=10) == pytest.approx(0.097)
    assert level(21, leeway=2) == pytest.approx(0.05)
    assert level(21, leeway=1000) == pytest.approx(1 / 99)


def test_the_table_can_be_replaced():
    rows = cpmon.replay(moved(drift=2.0), warmup=WARMUP, options={"drift": "nexcp"}).rows
    assert (rows["method"][0], rows["method"][-1]) == ("split", "nexcp")


def test_a_budget_and_noised_outputs_bring_in_rscp():
    frame = moved()
    noise = np.random.default_rng(1).normal(0, 0.1, len(frame)) * np.where(np.arange(len(frame)) < 3000, 1, 5)
    frame = frame.with_columns(noised_prediction=pl.col("prediction") + noise)
    for options, method in [({}, "lp_robust"), ({"delta": 0.05}, "rscp")]:
        rows = cpmon.replay(frame, warmup=WARMUP, options=options).rows
        assert (rows["regime"][-1], rows["method"][-1]) == ("adversarial", method)
        assert rows["covered"].mean() > 0.89


def test_a_budget_without_noised_outputs_is_refused():
    with pytest.raises(cpmon.InputError, match="noised"):
        cpmon.replay(moved(), warmup=WARMUP, options={"delta": 0.05})


def test_policies_bring_in_known_acquisition():
    frame = moved(shift=1.0)
    options, columns = KnownAcquisition.example(frame)
    rows = cpmon.replay(frame.with_columns(**columns), warmup=200, options=options).rows
    assert (rows["regime"][-1], rows["method"][-1]) == ("covariate_shift", "known_acquisition")
    assert rows["covered"].mean() > 0.89
