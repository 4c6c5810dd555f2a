"""A classifier's outputs mean the same in every form and through every interface."""

import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

import cpmon
from cpmon.errors import InputError
from cpmon.inputs.classes import Classes
from cpmon.inputs.outputs import softmax, unpack, unpack_one
from cpmon.service.registry import Registry
from cpmon.service.settings import Settings
from outputs import FORMS, NAMES, logged, plain, sets_of
from serving import send

FIRST = 150


def monitor(rows, **settings):
    made = cpmon.Monitor(method="split", **settings)
    made.calibrate(rows)
    return made


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "holder", [list, *(pytest.param(each, marks=pytest.mark.slow) for each in (pl.DataFrame, pd.DataFrame))]
)
def test_every_form_gives_the_sets_of_its_probabilities(form, holder):
    log, settings = logged(form)
    expected = sets_of(plain(form), FIRST)
    assert len(set(map(str, expected))) > 4
    whole, single = (monitor(holder(log[:FIRST]), **settings) for _ in range(2))
    assert whole.predict(holder(log[FIRST:]))["set"].to_list() == expected
    assert [single.predict_one(row).set for row in log[FIRST:]] == expected
    assert single.status() == whole.status()


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ending", ["parquet", "jsonl", "csv"])
def test_a_replay_reads_every_form(form, ending, tmp_path):
    (log, settings), path = logged(form), tmp_path / f"log.{ending}"
    if ending == "parquet":
        pl.DataFrame(log).write_parquet(path)
    elif ending == "jsonl":
        path.write_text("\n".join(map(json.dumps, log)))
    else:
        pd.DataFrame(log).to_csv(path, index=False)
    result = cpmon.replay(path, warmup=FIRST, method="split", **settings)
    assert result.rows["set"].to_list() == sets_of(plain(form), FIRST)
    assert result.summary["unused_columns"] == []


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_service_reads_every_form_across_a_restart(form, tmp_path):
    (log, settings), answers = logged(form), []
    for calls in [log[:FIRST]], [[row] for row in log[FIRST : FIRST + 5]], [log[FIRST + 5 :]]:
        with Registry(tmp_path, Settings(defaults=settings | {"method": "split"})) as registry:
            for rows in calls:
                answers += send(registry, "calibrate" if len(rows) == FIRST else "predict", rows).get(
                    "rows", []
                )
    assert [row["set"] for row in answers] == sets_of(plain(form), FIRST)


@pytest.mark.slow
def test_the_flags_name_logits_and_classes(tmp_path):
    from cpmon.cli import app

    pl.DataFrame(logged("logit list")[0]).write_parquet(log := tmp_path / "log.parquet")
    flags = f"--logits z --classes {','.join(NAMES)} --method split --warmup {FIRST} --out"
    CliRunner().invoke(app, ["replay", str(log), *flags.split(), str(out := tmp_path / "out.parquet")])
    assert pl.read_parquet(out)["set"].to_list() == sets_of(plain("logit list"), FIRST)


def test_numpy_matrices_names_and_scores_are_taken():
    log, names = plain("list"), np.array([10, 20, 30, 40, 50])
    matrix = log.select("^p_.*$").to_numpy().astype(np.float32)
    label = names[[NAMES.index(each) for each in log["label"]]]
    made = monitor({"proba": matrix[:FIRST], "label": label[:FIRST]}, probabilities="proba", classes=names)
    saved = io.BytesIO()
    made.save(saved)
    made = cpmon.Monitor.load(io.BytesIO(saved.getvalue()))
    expected = [[str(names[NAMES.index(each)]) for each in row] for row in sets_of(log, FIRST)]
    mappings = [{"proba": dict(zip(names, row, strict=True))} for row in matrix[FIRST:]]
    assert made.predict({"proba": matrix[FIRST:]})["set"].to_list() == expected
    assert made.predict(mappings)["set"].to_list() == expected
    assert [made.predict_one({"proba": row}).set for row in matrix[FIRST:]] == expected


def test_what_the_top_few_leave_out_is_spread_over_the_rest():
    top = [{"label": "d", "score": 0.5}, {"label": "a", "score": 0.3}]
    classes = Classes(list("abcd"))
    assert unpack_one(top, classes, logits=False) == pytest.approx([0.3, 0.1, 0.1, 0.5])
    assert unpack_one({"a": 0.51, "b": 0.5}, classes, logits=False).tolist() == [0.51, 0.5, 0, 0]
    assert np.isnan(unpack_one(top, classes, logits=True)).any()
    as_arrow_maps = pl.Series([[{"key": "b", "value": 0.25}]])
    assert unpack(as_arrow_maps, classes, logits=False)[:, 0].tolist() == [0.25] * 4


def test_text_as_python_prints_numpy_values_is_read():
    cell = "[{'label': np.str_('b'), 'score': np.float32(0.5)}]"
    assert unpack_one(cell, Classes(list("abc")), logits=False).tolist() == [0.25, 0.5, 0.25]


def test_logits_may_be_huge_or_masked_and_one_row_is_as_many():
    assert softmax(np.array([1000.0, 1000, -np.inf])).tolist() == [0.5, 0.5, 0]
    logits = np.random.default_rng(0).normal(size=(150, 40))
    assert ([softmax(column) for column in logits.T] == softmax(logits).T).all()


@pytest.mark.parametrize(
    "bad",
    [
        None,
        [],
        "junk",
        [0.5, 0.5],
        {"zebra": 0.9},
        {"cat": "x"},
        [{"label": "cat"}],
        [{"label": "cat", "score": 0.1}] * 2,
    ],
)
def test_a_cell_that_cannot_be_read_costs_only_its_row(bad):
    log, settings = logged("top few")
    made = monitor(log[:FIRST], **settings)
    rows = [{"top": bad}, {"top": log[FIRST]["top"]}]
    assert made.predict(rows)["set"].to_list() == [None, sets_of(plain("top few"), FIRST)[0]]
    assert made.predict_one(rows[0]).set is None
    assert made.status()["rejected_reasons"] == {"bad_probability": 2}


def test_the_top_few_show_their_classes_only_if_they_are_many():
    log = logged("top few")[0]
    found = monitor(log[:FIRST], probabilities="top").predict(log[FIRST:])["set"].to_list()
    assert found == sets_of(plain("top few"), FIRST)
    with pytest.raises(InputError, match="classes="):
        cpmon.Monitor(probabilities="top").predict_one(log[0])


@pytest.mark.parametrize(
    ("column", "settings", "names"),
    [
        ("logit_1", {}, ("0", "1")),
        ("margin", {"logits": "margin", "classes": "legit,fraud"}, ("legit", "fraud")),
        ("logit_fraud", {"classes": "fraud,legit"}, ("legit", "fraud")),
        ("prediction", {"logits": "prediction", "classes": [0, 1]}, ("0", "1")),
    ],
)
def test_a_lone_logit_is_the_log_odds_of_its_class(column, settings, names):
    rng = np.random.default_rng(0)
    p = 1 / (1 + np.exp(-(z := 2 * rng.normal(size=200))))
    label = np.array(names)[1 * (rng.random(200) < p)]
    expected = sets_of(pl.DataFrame({f"p_{names[0]}": 1 - p, f"p_{names[1]}": p, "label": label}), FIRST)
    made = monitor({column: z[:FIRST], "label": label[:FIRST]}, **settings)
    assert made.predict({column: z[FIRST:]})["set"].to_list() == expected
    assert [made.predict_one({column: each}).set for each in z[FIRST:]] == expected


def test_columns_that_start_with_logit_change_no_other_log():
    regression = {"prediction": np.arange(30.0), "label": np.arange(30.0), "logit_churn": np.ones(30)}
    assert "upper" in monitor(regression).predict(regression)
    both = plain("list").with_columns(logit_cat=9.0, logit_dog=0.0)
    assert sets_of(both, FIRST) == sets_of(plain("list"), FIRST)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ({"p_a": [5.2] * 30, "p_b": [-4.0] * 30}, "look like logits"),
        ({"p_a": [-0.1] * 30, "p_b": [-2.4] * 30}, "look like logits"),
        ({"p_a": [93.0] * 30, "p_b": [7.0] * 30}, "look like percentages"),
        ({"p_a": [93.0] * 30}, "look like percentages"),
        ({"p_a": ["high"] * 30, "p_b": [0.1] * 30}, "cannot be read"),
        ({"prediction": ["a"] * 30}, "a classifier needs its probabilities"),
    ],
)
def test_a_calibration_that_accepts_no_row_raises_and_changes_nothing(rows, words):
    rows, made = rows | {"label": ["a"] * 30}, cpmon.Monitor()
    for call in (
        made.calibrate,
        lambda r: cpmon.replay(r, calibration=r),
        lambda r: cpmon.replay(r, warmup=20),
    ):
        with pytest.raises(InputError, match=words):
            call(rows)
    assert made.status() == cpmon.Monitor().status()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"logits": "z", "classes": "a,b"}, "holds 5 scores a row, but classes names 2"),
        ({"logits": "z", "classes": "a,a"}, "each name once"),
        ({"logits": "z", "probabilities": "q"}, "not both"),
        ({"logits": "y"}, "no model output"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, words):
    with pytest.raises(InputError, match=words):
        monitor(logged("logit list")[0], **settings)


def test_decisions_are_no_regression_unless_the_user_says_so():
    rows = {"prediction": [0, 1] * 20, "label": [0, 1, 1, 1] * 10}
    with pytest.raises(InputError, match="probabilities"):
        monitor(rows)
    assert monitor(rows, score="absolute").predict_one({"prediction": 0}).upper == 1
    assert monitor(rows | {"label": [0, 1, 2, 1] * 10}).predict_one({"prediction": 0}).upper == 2


def test_a_few_ties_among_flags_are_not_the_class():
    rows = {"win": [0.9, 0.1] * 20 + [0.1], "label": [1, 0] * 20 + [0.5]}
    assert monitor(rows, probabilities="win").predict_one({"win": 0.1}).set == ["not_win"]
    with pytest.raises(InputError, match="name its column after the class"):
        monitor(rows | {"label": [1, 0] * 15 + [2] * 11}, probabilities="win")


def test_a_row_has_one_label():
    rows = {"p_a": [0.9] * 20, "p_b": [0.1] * 20}
    with pytest.raises(InputError, match="one label"):
        monitor(rows | {"label": [["a"], ["a", "b"]] * 10})
    made = monitor(rows | {"label": [["a"]] * 20})
    made.predict(rows | {"id": range(20)})
    made.observe({"id": [0, 1], "label": [["a"], ["a", "b"]]})
    made.observe_one(2, ["a", "b"])
    status = made.status()
    assert (status["coverage"], status["rejected_reasons"]) == (1, {"bad_label": 2})
