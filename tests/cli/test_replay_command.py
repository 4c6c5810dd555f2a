import json
import math
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import cpmon
from traffic import log

FRAME = log("regression", 1500, change=900)
WRITERS = {"parquet": "write_parquet", "csv": "write_csv", "jsonl": "write_ndjson"}


def written(frame, name="log.parquet"):
    getattr(frame, WRITERS[name.split(".")[-1]])(name)
    return name


def summary(cli, *words):
    done = cli("replay", *words, "--json")
    assert done.code == 0, done.err
    return json.loads(done.out, parse_constant=pytest.fail)


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("ending", WRITERS)
def test_json_is_the_summary_of_the_same_replay_in_python(cli, task, ending):
    frame = log(task, 900, change=500)
    printed = summary(
        cli, written(frame, f"eta.{ending}"), "--warmup", 200, "--label-delay", 9, "--name", "eta"
    )
    assert printed == cpmon.replay(frame, warmup=200, label_delay=9, name="eta").summary


@pytest.mark.slow
def test_max_error_and_its_option_are_flags(cli):
    frame = log("classification", 600)
    flags = ["--method", "split", "--warmup", 300, "--max-error", 0.2, "--set", "only=a,b"]
    expected = cpmon.replay(frame, method="split", warmup=300, max_error=0.2, options={"only": ["a", "b"]})
    assert summary(cli, written(frame), *flags)["answers"] == expected.summary["answers"]
    assert set(expected.rows["answer"]) == {"a", "b", None}


def test_flags_reach_the_method(cli):
    flags = ["--alpha", 0.2, "--method", "aci", "--set", "gamma=0.05", "--set", "window=50"]
    expected = cpmon.replay(FRAME, alpha=0.2, method="aci", options={"gamma": 0.05, "window": 50})
    assert summary(cli, written(FRAME), *flags)["methods"] == expected.summary["methods"]


def test_several_logs_with_labels_and_calibration_apart(cli):
    logs = [written(FRAME[300:700].drop("label"), "a.csv"), written(FRAME[700:].drop("label"), "b.parquet")]
    labels = written(FRAME[300:].select("id", "label").reverse(), "labels.jsonl")
    printed = summary(cli, *logs, "--labels", labels, "--calibration", written(FRAME[:300]))
    assert printed["methods"] == cpmon.replay(FRAME, warmup=300).summary["methods"]


@pytest.mark.slow
def test_each_column_is_renamed_by_a_flag_of_its_name(cli):
    frame = FRAME.with_columns(lower=-3, upper=3, timestamp=-pl.int_range(1500))
    frame = frame.with_columns(label_timestamp=pl.col("timestamp") + 5)
    roles = ["id", "prediction", "label", "lower", "upper", "timestamp", "label_timestamp"]
    flags = [word for role in roles for word in (f"--{role.replace('_', '-')}", f"my {role}")]
    path = written(frame.rename(lambda name: f"my {name}"))
    assert (
        summary(cli, path, *flags, "--features", "my x_*")["methods"]
        == cpmon.replay(frame).summary["methods"]
    )


def test_the_column_of_served_sets_is_renamed_too(cli):
    path = written(pl.DataFrame({"offered": ['["a", "b"]', '["b"]'], "label": ["a", "a"]}), "log.csv")
    assert summary(cli, path, "--set", "offered")["coverage"] == 0.5


@pytest.mark.parametrize("ending", WRITERS)
def test_out_goes_by_the_ending_and_keeps_infinities(cli, ending):
    path = written(pl.DataFrame({"id": list("abcdefghijk"), "prediction": 0, "label": [*range(1, 11), None]}))
    flags = ["--warmup", 8, "--method", "split", "--set", "window=9", "--out", f"sets.{ending}"]
    assert cli("replay", path, *flags).code == 0
    if ending == "jsonl":
        lines = Path("sets.jsonl").read_text().splitlines()
        rows, ends = (
            [json.loads(line, parse_constant=pytest.fail) for line in lines],
            ("-Infinity", "Infinity"),
        )
    else:
        rows, ends = getattr(pl, f"read_{ending}")(f"sets.{ending}").to_dicts(), (-math.inf, math.inf)
    expected = [("i", *ends, True), ("j", -9, 9, False), ("k", -10, 10, None)]
    assert [(row["id"], row["lower"], row["upper"], row["covered"]) for row in rows] == expected


def test_the_terminal_says_whether_coverage_holds_what_changed_and_what_was_done(cli):
    done = cli("replay", written(FRAME.with_columns(note=pl.lit("hello"))), "--warmup", 400)
    facts = summary(cli, "log.parquet", "--warmup", 400)
    change = facts["regime_changes"][-1]
    assert (done.code, "FAILING" in done.out.splitlines()[0]) == (0, True)
    for words in (f"{facts['coverage']:.1%}", f"{change['row']:,}", change["regime"], change["method"]):
        assert words in done.out
    assert "best case" in done.out
    assert "Left out: note" in done.out


def test_a_bad_cell_spoils_its_row_only_and_is_reported(cli):
    Path("log.csv").write_text("prediction,label\n" + "0,1\n" * 300 + "oops,1\n" + "0,1\n" * 5)
    done = cli("replay", "log.csv", "--warmup", 100, "--method", "split")
    assert "205 predictions" in done.out
    assert "1 rejected (1 bad_prediction)" in done.out


def test_users_text_is_not_markup_or_control_codes(cli):
    path = written(FRAME[:200].with_columns(pl.lit(1).alias("[/red]\x1b[2J")))
    done = cli("replay", path, "--method", "split", "--name", "[bold]eta")
    assert "[bold]eta" in done.out
    assert "[/red]" in done.out
    assert "\x1b" not in done.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.parquet"], "missing.parquet"),
        (["broken.parquet"], "broken.parquet"),
        (["empty.csv"], "empty.csv|no rows"),
        (["header.csv"], "no rows"),
        (["other.csv"], "--prediction"),
        (["unlabelled.csv", "--warmup", 1], "--label"),
        (["log.parquet", "--method", "dtacl"], "dtaci"),
        (["log.parquet", "--alpha", 90], "alpha"),
        (["log.parquet", "--alpha", "much"], "alpha"),
        (["log.parquet", "--set", "gama=1"], "gama"),
        (["log.parquet", "--set", "gamma"], "gamma"),
        (["log.parquet", "--score", "lac"], "regression"),
        (["log.parquet", "--warmup", 5000], "warm-up"),
        (["log.parquet", "--warmup", 5, "--calibration", "log.parquet"], "not both"),
        (["log.parquet", "--label-delay", "soon"], "delay"),
        (["log.parquet", "--labels", "other.csv"], "'id'"),
        (["log.parquet", "--format", "nothing"], "nothing"),
        (["log.parquet", "--prediction", "yhat"], "yhat"),
        (["log.parquet", "--out", "sets.docx"], ".parquet"),
        (["log.parquet", "--out", "nowhere/sets.csv"], "nowhere"),
        (["log.parquet", "--out", "log.parquet"], "overwritten"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else "",
)
def test_bad_input_exits_with_2_and_a_message(cli, words, message):
    texts = {"broken.parquet": "PAR1", "empty.csv": "", "header.csv": "prediction,label\n"}
    for name, text in (
        texts | {"other.csv": "yhat,y\n1,2\n", "unlabelled.csv": "prediction\n1\n2\n"}
    ).items():
        Path(name).write_text(text)
    before = Path(written(FRAME[:200])).read_bytes()
    done = cli("replay", *words)
    assert (done.code, done.out) == (2, "")
    assert any(each in done.err for each in message.split("|")), done.err
    assert Path("log.parquet").read_bytes() == before


def test_the_demo_passes_through_all_four_regimes_and_writes_no_file(cli):
    changes = json.loads(cli("demo", "--json").out)["regime_changes"]
    assert {change["regime"] for change in changes} >= {"covariate_shift", "adversarial", "drift"}
    assert not list(Path().iterdir())


def test_help_loads_no_heavy_library():
    line = [sys.executable, "-X", "importtime", "-m", "cpmon", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    loaded = {entry.split("|")[-1].strip() for entry in done.stderr.splitlines()}
    assert "replay" in done.stdout
    assert "typer" in loaded
    assert not loaded & {"numba", "numpy", "polars", "scipy"}


def test_a_frozen_baseline_fails_on_the_bike_log_where_auto_holds(cli, shared):
    methods = summary(cli, shared / "data" / "logs" / "bike_hourly.parquet", "--warmup", 1000)["methods"]
    assert methods["baseline"]["coverage"] == pytest.approx(0.60, abs=0.02)
    assert methods["auto"]["coverage"] >= 0.89


@pytest.mark.slow
def test_retire_and_recalibrate_change_the_state_with_or_without_a_log(cli):
    versions = FRAME.with_columns(model_version=pl.when(pl.int_range(pl.len()) % 2 == 0).then(1).otherwise(2))
    first = ["--state", "s", "--method", "split", "--calibration", written(FRAME[:300], "held.csv")]
    summary(cli, written(versions[300:]), *first, "--retire", 2)
    notes = summary(cli, "--state", "s", "--recalibrate")["notes"]
    assert "Recalibrated on 600 labelled rows for 1." in notes
    parts = summary(cli, "--state", "s")["parts"]
    assert [(part["model_version"], part["calibration"]) for part in parts] == [("1", 600), ("2", 300)]

    before = Path("s/state.npz").read_bytes()
    for words, reason in (
        (["--state", "s", "--recalibrate", "--retire", 3], "no version '3'"),
        ([written(FRAME), "--recalibrate"], "--state"),
        (["--state", "other"], "give a log"),
        ([], "give a log"),
    ):
        done = cli("replay", *words)
        assert (done.code, reason in done.err) == (2, True), done.err
    assert Path("s/state.npz").read_bytes() == before


@pytest.mark.parametrize(("delay", "used"), [(None, 600), ("12h", 300)])
def test_recalibrating_takes_the_last_batch_unless_its_labels_are_said_to_be_late(tmp_path, delay, used):
    days = FRAME[:600].with_columns(timestamp=1.7e9 + 86_400 * (pl.int_range(600) // 300))
    done = cpmon.replay(days, calibration=FRAME[600:800], label_delay=delay, state=tmp_path, recalibrate=True)
    assert (done.summary["calibration"], done.summary["labelled"]) == (used, 600)


@pytest.mark.slow
def test_served_is_a_flag_that_a_later_run_keeps_or_changes(cli):
    summary(cli, written(FRAME), "--state", "s", "--served", "auto")
    assert cpmon.replay(state="s").monitor.config.served == "auto"
    assert cpmon.replay(state="s", served="baseline").monitor.config.served == "baseline"
    assert "must be 'auto', 'baseline' or 'logged'" in cli("replay", "--state", "s", "--served", "aci").err


@pytest.mark.usefixtures("reviewer")
def test_any_open_incident_fails_the_job_and_keeps_its_id_in_the_next_run(cli):
    def run(day, count):
        rows = pl.DataFrame({"id": range(100 * day, 100 * day + count), "timestamp": 1.7e9 + 86_400 * day})
        done = cli("replay", written(rows.with_columns(lower=0, upper=1, label=1)), *flags)
        return done.code, [
            (x["id"], x["raised"]) for x in json.loads(done.out)["incidents"] if x["what"] == "Odd."
        ]

    flags = "--state", "s", "--fail-on-alarm", "--json"
    code, first = run(0, 1)
    assert (code, len(first)) == (1, 1)
    assert run(1, 2) == (1, first)
    assert run(2, 1) == (0, first)
