"""One stream of predictions, written as each inference logger would write it."""

import base64
import json
from datetime import UTC, datetime, timedelta

import numpy as np

START = datetime(2026, 3, 1, tzinfo=UTC)
KSERVE = "org.kubeflow.serving.inference."


def requests(count=120, seed=0):
    """Return requests of one to three rows. Some upper bounds are infinite."""
    rng, made = np.random.default_rng(seed), []
    for number in range(count):
        rows = []
        for a, b, noise in rng.normal(size=(rng.integers(1, 4), 3)).round(3).tolist():
            point, upper = a + b, a + b + 1.5 if noise < 1.8 else np.inf
            rows.append(
                {"a": a, "b": b, "point": point, "lower": point - 1.5, "upper": upper, "label": point + noise}
            )
        made.append({"id": f"{number + 1:016x}", "time": START + timedelta(minutes=number), "rows": rows})
    return made


def table(made):
    """Return the plain rows that every format stands for."""
    return [
        {
            "id": request["id"] + (f":{place}" if place else ""),
            "timestamp": request["time"].isoformat(),
            "x_a": row["a"],
            "x_b": row["b"],
            **{name: row[name] for name in ("point", "lower", "upper", "label")},
        }
        for request in made
        for place, row in enumerate(request["rows"])
    ]


def write(path, records):
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def _inputs(request):
    return [{"a": row["a"], "b": row["b"]} for row in request["rows"]]


def _outputs(request):
    """Strict JSON writers turn infinity into null."""
    return [
        {name: row[name] if row[name] < np.inf else None for name in ("point", "lower", "upper")}
        for row in request["rows"]
    ]


def _tensors(rows):
    return [
        {"name": name, "shape": [len(rows), 1], "datatype": "FP64", "data": [row[name] for row in rows]}
        for name in rows[0]
    ]


def _event(request, side, body):
    headers = {"Ce-Id": request["id"], "Ce-Type": KSERVE + side, "Ce-Time": request["time"].isoformat()}
    return {"headers": headers | {"Ce-Component": "predictor"}, "body": json.dumps(body)}


def kserve_v1(request):
    yield _event(request, "request", {"instances": _inputs(request)})
    yield _event(request, "response", {"predictions": _outputs(request)})


def kserve_v2(request):
    yield _event(request, "response", {"id": "made-up", "outputs": _tensors(_outputs(request))})
    yield _event(request, "request", {"inputs": _tensors(_inputs(request))})


def kserve_stored(request):
    for event in kserve_v1(request):
        data = base64.b64encode(event["body"].encode()).decode()
        yield {"id": request["id"], "reqType": event["headers"]["Ce-Type"], "bytes": data}


def mlserver(request):
    for side, rows in ("input", _inputs(request)), ("output", _outputs(request)):
        body = json.dumps({f"{side}s": _tensors(rows)})
        yield {"topic": f"mlserver-{side}", "key": request["id"], "headers": {}, "value": body}


def sagemaker(request):
    lines = "".join(f"{row['a']},{row['b']}\n" for row in request["rows"])
    answer = base64.b64encode(json.dumps({"predictions": _outputs(request)}).encode()).decode()
    yield {
        "captureData": {
            "endpointInput": {"observedContentType": "text/csv", "data": lines, "encoding": "CSV"},
            "endpointOutput": {
                "observedContentType": "application/json",
                "data": answer,
                "encoding": "BASE64",
            },
        },
        "eventMetadata": {
            "eventId": "e",
            "inferenceId": request["id"],
            "inferenceTime": str(request["time"]),
        },
    }


def ground_truth(request):
    data = "\n".join(str(row["label"]) for row in request["rows"])
    yield {"groundTruthData": {"data": data, "encoding": "CSV"}, "eventMetadata": {"eventId": request["id"]}}


def bentoml(request):
    local = request["time"].astimezone().replace(tzinfo=None).isoformat()
    for row in table([request]):
        logged = {name: row[name] for name in ("x_a", "x_b", "point", "lower", "upper")}
        yield logged | {"timestamp": local, "request_id": str(int(request["id"], 16)), "trace_id": "1"}


def databricks(request):
    split = {"columns": ["a", "b"], "data": [list(row.values()) for row in _inputs(request)]}
    yield {
        "databricks_request_id": "d",
        "client_request_id": request["id"],
        "timestamp_ms": int(request["time"].timestamp() * 1000),
        "status_code": 200,
        "request": json.dumps({"dataframe_split": split}),
        "response": json.dumps({"predictions": _outputs(request)}),
    }


def mlflow(request):
    columns = {name: [row[name] for row in request["rows"]] for name in "ab"}
    yield {
        "request_id": request["id"],
        "event_time": str(request["time"]),
        "request": json.dumps({"inputs": columns}),
        "response": json.dumps(_outputs(request)),
    }


def vertex(request):
    yield {
        "request_id": request["id"],
        "logging_time": request["time"].strftime("%Y-%m-%d %H:%M:%S UTC"),
        "request_payload": list(map(json.dumps, _inputs(request))),
        "response_payload": list(map(json.dumps, _outputs(request))),
    }


def azureml(request):
    for collection, rows in ("model_inputs", _inputs(request)), ("model_outputs", _outputs(request)):
        kind, time = f"azureml.inference.{collection}", request["time"].isoformat()
        yield {"type": kind, "time": time, "correlationid": request["id"], "data": rows}


WRITERS = [
    kserve_v1,
    kserve_v2,
    kserve_stored,
    mlserver,
    sagemaker,
    bentoml,
    databricks,
    mlflow,
    vertex,
    azureml,
]


def format_of(writer):
    return writer.__name__.partition("_")[0]


def records(writer, made):
    return [record for request in made for record in writer(request)]
