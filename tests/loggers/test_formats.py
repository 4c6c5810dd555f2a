import base64
import json
from math import inf

import polars as pl
import pytest

import cpmon
import logger_traffic as traffic
from cpmon.config import Config
from cpmon.inputs import cells
from cpmon.logs import assembler
from cpmon.logs.files import Reader
from cpmon.plugin import rows_of

MADE = traffic.requests()
TABLE = pl.DataFrame(traffic.table(MADE))
SETTINGS = {"prediction": "point", "method": "split", "warmup": 60}
BAND = {"lower": "interval.0", "upper": "interval.1"}


@pytest.fixture(scope="module")
def plain():
    return cpmon.replay(TABLE, **SETTINGS)


def read(source, format, reading=None, **columns):
    reader = Reader(Config(**columns), format, reading)
    return pl.concat(reader.predictions(source)), reader


@pytest.mark.parametrize("writer", traffic.WRITERS)
def test_the_same_traffic_gives_the_same_coverage_in_each_format(tmp_path, plain, writer):
    log = traffic.write(tmp_path / "log.jsonl", traffic.records(writer, MADE))
    TABLE.select("id", "label").write_csv(labels := tmp_path / "labels.csv")
    format, reading = traffic.format_of(writer), {"inputs": "a,b"}
    result = cpmon.replay(log, labels=labels, format=format, reading=reading, **SETTINGS)
    assert result.rows.equals(plain.rows)
    assert (
        result.summary["methods"]["logged"]["coverage"] == plain.summary["methods"]["logged"]["coverage"] < 1
    )
    assert result.summary["rejected"] == 0

    frame, _ = read(log, format, reading)
    assert cells.numbers(frame["x_b"]).values.tolist() == TABLE["x_b"].to_list()
    if "timestamp" in frame:
        assert (
            cells.times(frame["timestamp"]).values.tolist() == cells.times(TABLE["timestamp"]).values.tolist()
        )


def test_sagemaker_ground_truth_and_a_plain_calibration_file(tmp_path):
    log = traffic.write(tmp_path / "capture.jsonl", traffic.records(traffic.sagemaker, MADE[40:]))
    truth = traffic.write(tmp_path / "truth.jsonl", traffic.records(traffic.ground_truth, MADE[40:]))
    pl.DataFrame(traffic.table(MADE[:40])).write_parquet(held_out := tmp_path / "held-out.parquet")
    settings = {"calibration": held_out, "prediction": "point", "method": "split"}
    result = cpmon.replay(log, labels=truth, format="sagemaker", **settings)
    assert result.rows.equals(cpmon.replay(traffic.table(MADE[40:]), **settings).rows)


@pytest.mark.parametrize("kind", ["parquet", "csv", "frame"])
def test_an_inference_table_in_any_container(tmp_path, kind):
    source = table = pl.DataFrame(traffic.records(traffic.databricks, MADE))
    if kind != "frame":
        getattr(table, f"write_{kind}")(source := tmp_path / f"table.{kind}")
    assert read(source, "databricks")[0]["point"].equals(TABLE["point"])


@pytest.mark.parametrize("separator", [";", "\t"])
def test_an_inference_table_from_a_spreadsheet(tmp_path, separator):
    table = pl.DataFrame(traffic.records(traffic.databricks, MADE))
    table.rename(lambda name: name.replace("_", " ").title()).write_csv(
        tmp_path / "t.csv", separator=separator
    )
    assert read(tmp_path / "t.csv", "databricks")[0].select("id", "point").equals(TABLE.select("id", "point"))


def test_halves_pair_across_files_and_in_any_order(tmp_path):
    events = traffic.records(traffic.azureml, MADE)
    traffic.write(tmp_path / "a.jsonl", events[1::2])
    traffic.write(tmp_path / "b.jsonl", events[::2][::-1])
    frame, reader = read(tmp_path, "azureml")
    assert frame.sort("id").select("id", "x_a", "point").equals(TABLE.select("id", "x_a", "point"))
    assert not reader.notes


def test_lone_halves_and_other_events_are_accounted_for(tmp_path, monkeypatch):
    monkeypatch.setattr(assembler, "MAX_WAITING", 1)
    (request, _), (_, response), (third, answer), pair = (list(traffic.kserve_v1(each)) for each in MADE[:4])
    transformer = {"headers": third["headers"] | {"Ce-Component": "transformer"}, "body": third["body"]}
    ready = {"headers": answer["headers"] | {"Ce-Id": "r"}, "body": '{"name": "eta", "ready": true}'}
    short = answer | {"body": json.dumps({"predictions": [{"point": 1}] * 9})}
    records = [response, request, transformer, ready, third, third, short, {"other": 1}, *pair]
    frame, reader = read(traffic.write(tmp_path / "log.jsonl", records), "kserve")

    assert frame["id"].to_list() == [row["id"] for row in traffic.table([MADE[1], MADE[3]])]
    assert frame["x_a"].null_count() == len(MADE[1]["rows"])
    assert reader.rejected == {"unreadable_record": 2}
    notes = " ".join(reader.notes)
    for words in ("without a response: 1.", "without features: 1.", "passed over: 2.", "but the response 9"):
        assert words in notes


@pytest.mark.parametrize(
    ("request_id", "expected"),
    [(None, "mine"), ("body", "mine"), ("Ce-Id", "event"), ("x-request-id", "header")],
)
def test_which_id_kserve_rows_get(request_id, expected):
    headers = {"Ce-Id": "event", "Ce-Metadata": '{"X-Request-Id": ["header"]}'}
    bodies = {"id": "mine", "instances": [[1]]}, {"id": "theirs", "predictions": [2]}
    records = [{"headers": headers, "body": body} for body in bodies]
    assert read(records, "kserve", {"request_id": request_id})[0]["id"].item() == expected


def exchange(request, response):
    return {"request_id": "r", "request": json.dumps(request), "response": json.dumps(response)}


def test_an_input_keeps_its_name_if_the_settings_ask_for_it():
    record = exchange(
        {"instances": [{"Order": 7, "km": 2, "user": {"age": 3}, "label": 4}]}, {"predictions": [1]}
    )
    frame, _ = read([record], "mlflow", id="order", features="km", prediction="output")
    assert frame.to_dicts() == [{"Order": 7, "km": 2, "x_user.age": 3, "x_label": 4, "output": 1}]


def test_an_image_is_no_feature():
    record = exchange({"instances": [{"pixels": [[0] * 100] * 100, "km": 2}]}, {"predictions": [[0.5, 0.5]]})
    assert read([record], "mlflow", probabilities="output")[0].columns == ["x_km", "output", "id"]


@pytest.mark.parametrize(
    ("inputs", "response", "expected"),
    [
        ([[1], [2]], [3, 4], [{"output": 3}, {"output": 4}]),
        ([[1], [2]], {"predictions": [[3], [4]]}, [{"output": 3}, {"output": 4}]),
        ([[1], [2]], {"output": [3, 4]}, [{"output": 3}, {"output": 4}]),
        ([[1]], {"predictions": [3, 4]}, [{"output.0": 3, "output.1": 4}]),
        ([[1]], {"predictions": [3], "lower": [2]}, [{"output": 3, "lower": 2}]),
    ],
)
def test_the_inputs_tell_how_a_flat_response_splits(inputs, response, expected):
    frame, _ = read([exchange({"inputs": inputs}, response)], "mlflow", prediction="output")
    assert frame.drop("id", "x_0").to_dicts() == expected


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([{"name": "a", "shape": [2, 2], "data": [1, 2, 3]}], "has 3 values, but the shape"),
        ([{"name": "a", "shape": [10**12, 0], "data": []}], "has 0 values"),
        ([{"name": "a", "shape": [1], "parameters": {"binary_data_size": 8}}], "binary tensors are not read"),
        ([{"name": "a", "shape": [1], "data": [1]}, {"name": "b", "shape": [2], "data": [1, 2]}], "b has 2"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tensors, message):
    with pytest.raises(ValueError, match=message):
        rows_of({"outputs": tensors})


def test_databricks_passes_over_failures_and_reports_lost_payloads():
    good = exchange({"inputs": [[1]]}, {"predictions": [{"prediction": 2}]})
    lost = good | {"response": None, "logging_error_codes": "MAX_RESPONSE_SIZE_EXCEEDED"}
    frame, reader = read([good | {"request": None}, good | {"status_code": 500}, lost], "databricks")
    assert frame.to_dicts() == [{"prediction": 2, "id": "r"}]
    assert "MAX_RESPONSE_SIZE_EXCEEDED" in reader.notes[-1]


def test_sagemaker_json_lines_beside_a_binary_input():
    data = base64.b64encode(b'{"prediction": 1}\n{"prediction": 2}\n').decode()
    sides = {
        "endpointInput": {"observedContentType": "image/png", "encoding": "BASE64", "data": "/w=="},
        "endpointOutput": {
            "observedContentType": "application/jsonlines",
            "encoding": "BASE64",
            "data": data,
        },
    }
    frame, _ = read([{"captureData": sides, "eventMetadata": {"eventId": "e"}}], "sagemaker")
    assert frame.rows() == [(1, "e"), (2, "e:1")]


def test_without_a_format_or_a_mapping_the_error_leads_to_both(tmp_path):
    log = traffic.write(
        tmp_path / "log.jsonl", [exchange({"inputs": [[1]]}, {"predictions": [{"band": [2, 4]}]})]
    )
    with pytest.raises(cpmon.InputError, match="it looks like --format databricks"):
        cpmon.replay(log)
    with pytest.raises(cpmon.InputError, match=r"'band.0' = 2, .* --lower band.0 --upper band.1$"):
        cpmon.replay(log, format="databricks")
    with pytest.raises(cpmon.InputError, match="Did you mean 'databricks'"):
        cpmon.replay(log, format="databrick")


TWO = [(2, 4), (6, 8)]
EVENT = "00000000-0000-4000-8000-000000000002"
SERVED = "587906d2-06ab-408b-b250-44d47c38e306"
SAMPLES = [
    ("kserve_v1.jsonl", "kserve", {}, ["req-1", "req-1:1"], TWO),
    ("kserve_v2_response_first.jsonl", "kserve", BAND, ["body-id-7", "body-id-7:1"], TWO),
    (
        "real/kserve_http.json",
        "kserve",
        {},
        [None, None, "r1", "r1:1"],
        [(2, 4), (303, inf), *[(None, None)] * 2],
    ),
    (
        "real/kserve_http.json",
        "kserve",
        BAND,
        [None, None, "r1", "r1:1"],
        [*[(None, None)] * 2, (2, 4), (303, inf)],
    ),
    (
        "real/mlserver_http.json",
        "mlserver",
        BAND,
        ["r1", "r1:1", SERVED, f"{SERVED}:1"],
        [*TWO, (2, 4), (303, inf)],
    ),
    (
        "real/mlserver_kafka.jsonl",
        "mlserver",
        BAND,
        ["k1", "k1:1", "body-id", "body-id:1"],
        [*TWO, (2, 4), (303, inf)],
    ),
    (
        "sagemaker_capture.jsonl",
        "sagemaker",
        {"reading": {"outputs": "point,lower,upper"}},
        ["order-1", EVENT],
        TWO,
    ),
    ("bentoml_data.jsonl", "bentoml", {}, ["00000000000000ff", "00000000000000ff:1"], TWO),
    (
        "real/bentoml_monitoring",
        "bentoml",
        {"id": "prediction_id"},
        list("abcd"),
        [(0, 2), (1, 3), (2, inf), (3, 5)],
    ),
    ("databricks_inference_table.jsonl", "databricks", {}, ["order-1", "order-1:1", "d-2"], [*TWO, (2, 4)]),
    ("vertex_bigquery.jsonl", "vertex", {}, ["9007199254740993", "9007199254740993:1"], TWO),
    ("azureml_collector.jsonl", "azureml", {"id": "row_id"}, ["order-1", "order-2"], TWO),
]


@pytest.mark.parametrize(("name", "format", "settings", "ids", "bounds"), SAMPLES)
def test_the_samples(shared, name, format, settings, ids, bounds):
    rows = cpmon.replay(shared / "formats" / name, format=format, **settings).rows
    assert (rows["id"].to_list(), rows.select("lower", "upper").rows()) == (ids, bounds)


def test_the_sample_of_ground_truth(shared):
    log, truth = (shared / "formats" / f"sagemaker_{name}.jsonl" for name in ("capture", "ground_truth"))
    result = cpmon.replay(log, labels=truth, format="sagemaker", reading={"outputs": "point,lower,upper"})
    assert result.rows["covered"].to_list() == [True, False]
