import json

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon import report
from cpmon.plugin import Method, hookimpl
from cpmon.report.comparison import interval_score
from traffic import log

FRAME = log("regression", 2000, change=900)


def compared(cli, frame, *words):
    frame.write_parquet("log.parquet")
    done = cli("compare", "log.parquet", "--warmup", 400, *words, "--json")
    assert done.code == 0, done.err
    found = json.loads(done.out, parse_constant=pytest.fail)
    return found | {"methods": {row["method"]: row for row in found["methods"]}}


def test_the_figures_are_those_of_the_result_rows(cli):
    row = compared(cli, FRAME, "--method", "nexcp", "--label-delay", 5, "--alpha", 0.2)["methods"]["nexcp"]
    rows = cpmon.replay(FRAME, warmup=400, method="nexcp", label_delay=5, alpha=0.2).rows
    sets = list(zip(rows["lower"], rows["upper"], FRAME["label"][400:], strict=True))
    hits = [low <= y <= high for low, high, y in sets]
    scores = [high - low + 10 * max(low - y, y - high, 0) for low, high, y in sets]
    assert row.pop("rows_per_second") > 0
    assert row == {
        "method": "nexcp",
        "holds": np.mean(hits) >= 0.78,
        "coverage": pytest.approx(np.mean(hits)),
        "worst_window": pytest.approx(min(np.mean(hits[i : i + 500]) for i in range(len(hits) - 499))),
        "mean_size": pytest.approx(np.mean([high - low for low, high, _ in sets])),
        "interval_score": pytest.approx(np.mean(scores)),
        "infinite": 0,
    }


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [(-np.inf, np.inf, 10), (-np.inf, 6, 6 + 40), (np.inf, -np.inf, 100), (3, 1, 100), (2, 2, 100)],
)
def test_infinite_and_empty_intervals_are_scored(lower, upper, expected):
    assert (
        interval_score(np.full(2, float(lower)), np.full(2, float(upper)), np.array([0.0, 10.0]), 0.1)
        == expected
    )


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.slow
def test_every_method_is_ranked_or_skipped_with_the_reason(cli, task):
    found = compared(cli, log(task, 2000, change=900))
    rows = found["methods"]
    assert rows.keys() >= {"auto", "split", "aci", "dtaci", "nexcp", "weighted", "pid", "lp_robust"}
    assert "delta" in found["skipped"]["rscp"]
    assert "policies" in found["skipped"]["known_acquisition"]
    assert (rows["auto"]["holds"], rows["split"]["holds"]) == (True, False)
    assert [row["holds"] for row in rows.values()] == sorted(
        (row["holds"] for row in rows.values()), reverse=True
    )
    scores = [row["interval_score"] for row in rows.values() if row["holds"]]
    assert scores == (sorted(scores) if task == "regression" else [None] * len(scores))


def test_third_party_methods_take_part_and_a_broken_one_stops_no_other():
    class Padded(Method):
        name = "padded"

        @hookimpl
        def threshold_correction(self, threshold):
            return threshold + 1

    class Broken(Method):
        name = "broken"

        @hookimpl
        def threshold_correction(self, threshold):
            raise RuntimeError("no")

    found = report.compare(FRAME[:700], warmup=400, plugins=[Padded, Broken])
    sizes = {row["method"]: row["mean_size"] for row in found["methods"]}
    assert sizes["padded"] == pytest.approx(sizes["split"] + 2)
    assert "'broken' failed" in found["skipped"]["broken"]


def test_an_option_reaches_the_methods_that_declare_it(cli):
    rows = compared(cli, FRAME, "--method", "nexcp+aci", "--method", "split", "--set", "gamma=0.05")[
        "methods"
    ]
    expected = cpmon.replay(FRAME, warmup=400, method="nexcp+aci", options={"gamma": 0.05}).summary
    assert list(rows) == ["nexcp+aci", "split"]
    assert rows["nexcp+aci"]["mean_size"] == expected["mean_size"]


@pytest.mark.slow
def test_own_column_names_labels_apart_and_repeated_rows_change_nothing(cli):
    FRAME.select(key="id", y="label").reverse().write_csv("labels.csv")
    own = pl.concat([FRAME, FRAME[900:1400]]).drop("label").rename({"id": "key", "prediction": "yhat"})
    flags = ["--labels", "labels.csv", "--id", "key", "--prediction", "yhat", "--label", "y"]
    rows = [compared(cli, *given, "--method", "aci")["methods"]["aci"] for given in ([own, *flags], [FRAME])]
    assert rows[0] | {"rows_per_second": 0} == pytest.approx(rows[1] | {"rows_per_second": 0})


def test_repeated_rows_of_a_classifier_count_once(cli):
    frame = log("classification", 1500, change=900)
    logs = frame, pl.concat([frame, frame[900:]])
    once, twice = (compared(cli, each, "--method", "split")["methods"]["split"] for each in logs)
    assert once["worst_window"] == twice["worst_window"]


def test_the_table_marks_who_falls_short_and_has_the_served_sets(cli):
    FRAME.with_columns(lower=-99, upper=99).write_parquet("log.parquet")
    done = cli(
        "compare", "log.parquet", "--warmup", 400, "--method", "split", "--method", "aci", "--method", "rscp"
    )
    lines = {line.split()[0]: line.split()[1:] for line in done.out.splitlines() if line.strip()}
    assert " ".join(lines["method"]) == "coverage worst window mean size interval score infinite rows/s"
    assert (lines["split"][0][-1], lines["aci"][0][-1]) == ("*", "%")
    assert lines["logged"][:3] == ["100.0%", "–", "198"]
    assert lines["Skipped"][0] == "rscp:"


@pytest.mark.parametrize(
    ("frame", "words", "message"),
    [
        (FRAME, ["--prediction", "yhat"], "yhat"),
        (FRAME, ["--method", "dtacl"], "dtaci"),
        (FRAME, ["--method", "rscp"], "delta"),
        (FRAME, ["--set", "gama=1"], "gama"),
        (FRAME, ["--alpha", 0.1, "--alpha", 0.2], "one alpha"),
        (FRAME.select("label", lower=0, upper=1), [], "served sets only"),
        (FRAME.with_columns(label=pl.col("label").shift(-1500)), ["--warmup", 500], "has a label"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(cli, frame, words, message):
    frame.write_parquet("log.parquet")
    done = cli("compare", "log.parquet", *words)
    assert (done.code, done.out) == (2, "")
    assert message in done.err
