"""The options that `auto` adds to the papers' methods. `tests/regime/test_auto.py` shows what they earn."""

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon_methods.dtaci import DtACI
from cpmon_methods.weighted import Weighted


def thresholds(method, plugins=(), **options):
    rng = np.random.default_rng(0)
    x = rng.normal(np.repeat([0, 1.5], 1500))
    log = {"x_1": x, "prediction": 0 * x, "label": rng.normal(0, np.exp(x / 2))}
    settings = {"method": method, "options": options, "plugins": plugins}
    return cpmon.replay(log, warmup=1000, label_delay=300, **settings).rows["threshold"].to_list()


@pytest.mark.parametrize(("paper", "tuning"), [(DtACI, {"patience": 10}), (Weighted, {"cautious": True})])
def test_without_its_options_a_tuned_method_is_the_papers(paper, tuning):
    alone = type("Alone", (paper,), {"name": "alone"})
    assert thresholds("alone", [alone]) == thresholds(paper.name) != thresholds(paper.name, **tuning)


def test_tuned_steps_with_endless_patience_are_the_papers():
    assert thresholds("dtaci", patience=1e300) == thresholds("dtaci")


@pytest.mark.parametrize("option", ["finite", "cautious"])
def test_a_supplied_ratio_is_not_tuned(option):
    with pytest.raises(cpmon.InputError, match="for an estimated ratio"):
        cpmon.Monitor(method="weighted", options={"ratio": "ratio", option: True})


def test_a_fixed_target_is_not_matched_jointly():
    with pytest.raises(cpmon.InputError, match="follows the predicted rows"):
        cpmon.Monitor(method="weighted", options={"target": {"x_1": [0, 1]}, "joint": True})


def hard_together(rows, share, seed):
    """Rows are noisy where two inputs have one sign. Their `share` changes, and each input's own spread does not."""
    rng = np.random.default_rng(seed)
    hard, (a, b) = rng.random(rows) < share, rng.normal(size=(2, rows))
    columns = {"x_a": a, "x_b": abs(b) * np.sign(a) * np.where(hard, 1, -1), "prediction": np.zeros(rows)}
    return pl.DataFrame(columns | {"x_c": rng.normal(share, 0.3, rows), "label": rng.normal(0, 1 + 2 * hard)})


def unlabelled_thresholds(live, piece, **options):
    monitor = cpmon.Monitor(method="weighted", options={"window": 1000, "finite": True} | options)
    monitor.calibrate(hard_together(1000, 0.4, 0))
    return np.concatenate(
        [monitor.predict(rows.drop("label"))["threshold"] for rows in live.iter_slices(piece)]
    )


def test_joint_makes_up_for_a_hard_combination_however_the_rows_are_cut():
    live = hard_together(3000, 0.7, 1)
    plain, joint = (unlabelled_thresholds(live, 3000, joint=each) for each in (False, True))
    plain_covers, joint_covers = ((live["label"].abs() <= each)[1000:].mean() for each in (plain, joint))
    assert plain_covers + 0.04 < joint_covers < 0.92
    assert (unlabelled_thresholds(live, 77, joint=True) == joint).all()


def test_joint_follows_a_move_in_the_output_alone():
    rng = np.random.default_rng(0)
    prediction = rng.normal(np.repeat([0, 1], [1000, 2000]))
    label = prediction + rng.normal(0, np.exp(prediction / 2))
    log = {"x_1": rng.normal(size=3000), "prediction": prediction, "label": label}
    settings = {"warmup": 1000, "label_delay": 9000, "method": "weighted"}
    plain, joint = (cpmon.replay(log, options={"joint": each}, **settings).summary for each in (False, True))
    assert plain["coverage"] < 0.82
    assert joint["coverage"] > 0.87


def test_joint_is_blind_to_cuts_while_late_labels_come():
    live = pl.concat([hard_together(1000, 0.4, 1), hard_together(1500, 0.7, 2)]).with_row_index("id")

    def thresholds_with(pause):
        monitor = cpmon.Monitor(method="weighted", options={"window": 1000, "joint": True})
        monitor.calibrate(hard_together(1000, 0.4, 0))
        monitor.predict(live[:1000].drop("label"))
        rows = live[1000:].with_columns(label=pl.when(pl.col("id") % 2 == 0).then("label"))
        return np.concatenate([monitor.predict(piece)["threshold"] for piece in rows.iter_slices(pause)])

    assert (thresholds_with(1500) == thresholds_with(50)).all()
