import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import polars as pl
import pytest

import cpmon
import traffic
from cpmon.runtime import Runtime
from cpmon.service import batches
from cpmon.service.registry import Registry
from cpmon.service.routes import Routes
from cpmon.service.settings import Settings
from cpmon.service.sources.runner import Sources
from serving import CALIBRATION, in_thread, send, timeless, until


def test_a_prediction_and_its_label(api):
    assert api.ok("calibrate", CALIBRATION) == {"accepted": 19, "rejected": 0, "reasons": {}}
    answer = {"id": "a", "lower": 82, "upper": 118, "threshold": 18, "method": "split", "regime": None}
    assert api.ok("predict", [{"id": "a", "prediction": 100}]) == {"rows": [answer]}
    assert api.ok("labels", [{"id": "a", "label": 118}])["accepted"] == 1
    assert api.summary()["coverage"] == 1
    assert api.get("/v1/monitors").json() == {"monitors": [{"name": "m", "verdict": "unknown"}]}


@pytest.mark.parametrize("task", traffic.TASKS)
def test_any_batches_give_the_answers_of_a_monitor(tmp_path, task):
    rows = traffic.log(task, 500)
    monitor = cpmon.Monitor("m")
    monitor.calibrate(rows[:300])
    expected = monitor.predict(rows[300:]).to_dicts()
    with in_thread(tmp_path) as api:
        api.ok("calibrate", rows[:300].to_dicts())
        cuts = [300, 301, 302, 350, 351, 500]
        parts = [api.ok("predict", rows[a:b].to_dicts())["rows"] for a, b in pairwise(cuts)]
        assert [row for part in parts for row in part] == expected
        assert timeless(api.summary()) == timeless(monitor.status())


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({}, {"Model_Version": "2"}),
        ({"alpha": [0.1, 0.2]}, {}),
        ({"id": ["id", "shop"]}, {}),
        ({"by": "shop"}, {}),
        ({"segment": "shop", "calibrate_per": "segment"}, {}),
    ],
    ids=str,
)
def test_one_row_has_the_result_columns_of_many(tmp_path, settings, extra):
    with Registry(tmp_path, Settings(defaults=settings | {"method": "split"})) as registry:
        send(registry, "calibrate", [row | {"id": row["label"], "shop": "s"} | extra for row in CALIBRATION])
        rows = [{"id": id, "prediction": 0, "shop": "s"} | extra for id in "ab"]
        assert send(registry, "predict", rows[:1])["rows"] == send(registry, "predict", rows)["rows"][:1]


@pytest.mark.slow
def test_a_public_log_shows_the_counts_of_its_replay(tmp_path, shared):
    log = pl.read_parquet(shared / "data" / "logs" / "bike_hourly.parquet")
    expected = cpmon.replay(log, warmup=1000).summary
    with in_thread(tmp_path) as api:
        api.ok("calibrate", log[:1000].to_dicts())
        for part in log[1000:].iter_slices(777):
            api.ok("predict", part.to_dicts())
        metrics = api.metrics()
    assert metrics["cpmon_predictions_total", "m"] == expected["predictions"] == len(log) - 1000
    for method in "auto", "baseline":
        assert metrics["cpmon_labels_total", method, "m"] == expected["methods"][method]["labelled"]
        assert metrics["cpmon_misses_total", method, "m"] == expected["methods"][method]["misses"]


def test_without_calibration_it_warms_up_and_says_so(api):
    row = api.ok("predict", [{"id": 1, "prediction": 0}])["rows"][0]
    assert (row["lower"], row["upper"]) == ("-Infinity", "Infinity")
    assert "Warming up" in api.summary()["notes"][0]
    assert api.metrics()["cpmon_warming_up", "m"] == 1


def test_a_bad_row_keeps_its_place(api):
    api.ok("calibrate", CALIBRATION)
    rows = [
        {"id": i, "prediction": value} for i, value in enumerate([1, math.nan, "many", None, math.inf, 2])
    ]
    assert [row["upper"] for row in api.ok("predict", rows)["rows"]] == [19, None, None, None, None, 20]
    assert api.ok("predict", rows[1:2])["rows"][0]["upper"] is None
    assert api.metrics()["cpmon_rejected_rows_by_reason_total", "m", "bad_prediction"] == 5


def test_recorded_rows_leave_the_verdict_with_the_baseline(api):
    api.ok("calibrate", CALIBRATION)
    assert api.ok("record", [{"id": 1, "prediction": 0}, {"id": 2, "prediction": None}])["rejected"] == 1
    assert api.summary()["served"] == "baseline"


def test_labels_of_the_old_model_teach_the_new_one_nothing(tmp_path):
    with in_thread(tmp_path, defaults={"method": "aci"}) as api:
        api.ok("calibrate", CALIBRATION)
        api.ok("predict", [{"id": i, "prediction": 0} for i in range(200)])
        api.ok("calibrate", [{"prediction": 0, "label": row["label"] / 10} for row in CALIBRATION])
        assert api.ok("predict", [{"id": "a", "prediction": 0}])["rows"][0]["upper"] == 1.8
        api.ok("labels", [{"id": i, "label": 1000} for i in range(200)])
        assert api.ok("predict", [{"id": "b", "prediction": 0}])["rows"][0]["upper"] == 1.8
        # They did miss the sets that were served, and the new calibration has no labels to show otherwise.
        assert api.summary()["verdict"] == "failing"


def test_deleting_frees_the_name_and_empties_a_configured_monitor(tmp_path):
    with in_thread(tmp_path, monitors={"kept": {}}, limits={"monitors": 2}) as api:
        for name in "kept", "m":
            api.ok("record", [{"id": 1, "prediction": 0}], name)
        assert api.rows("record", [], "third").status_code == 409
        assert [api.delete(f"/v1/monitors/{name}").status_code for name in ("kept", "m", "m")] == [
            204,
            204,
            404,
        ]
        assert api.summary("kept")["predictions"] == 0
        assert api.ok("record", [{"id": 1, "p_a": 0.4, "p_b": 0.6}], "third")["accepted"] == 1
    with in_thread(tmp_path) as api:
        assert [each["name"] for each in api.get("/v1/monitors").json()["monitors"]] == ["third"]


def test_a_refused_first_call_creates_nothing(tmp_path):
    with in_thread(tmp_path, limits={"monitors": 1}) as api:
        assert api.rows("predict", [{"guess": 1}], "typo").status_code == 422
        assert api.get("/v1/monitors/typo").status_code == 404
        until(lambda: api.rows("predict", [{"prediction": 1}]).is_success, 5)


def test_creation_can_be_switched_off(tmp_path):
    with in_thread(tmp_path, create_monitors=False, monitors={"m": {}}) as api:
        assert [api.rows("record", [], name).status_code for name in ("m", "other")] == [200, 404]


def test_a_repeated_key_gets_the_first_answer_and_counts_once(api):
    rows = [{"prediction": 0, "label": 1}, {"prediction": None}]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: api.ok("predict", rows, idempotency_key="k"), range(8)))
    assert answers == answers[:1] * 8
    assert [api.summary()[key] for key in ("predictions", "rejected", "repeats")] == [1, 1, 0]
    assert api.rows("record", rows, idempotency_key="k").status_code == 422
    assert api.rows("record", rows, "other", idempotency_key="k").status_code == 200


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with in_thread(tmp_path_factory.mktemp("small"), limits={"rows": 100, "body_bytes": 400_000}) as api:
        yield api


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not JSON"),
        (b'[{"prediction": 1}', 400, "not JSON"),
        (b'[{"id": "\xff"}]', 400, "UTF-8"),
        (b"[" * 300 + b"]" * 300, 400, "200 deep"),
        ({"prediction": 1}, 422, "array of objects"),
        ([1, 2], 422, "array of objects"),
        ([{}, {}], 422, "empty"),
        ([{"guess": 1}], 422, "'prediction'"),
        ([{"prediction": 1}] * 101, 413, "limits.rows"),
        ([{}] * 5000, 413, "limits.rows"),
        ([{f"{i}.{j}": 0 for j in range(20)} for i in range(100)], 413, "too many cells"),
        ([dict.fromkeys(range(batches.MAX_COLUMNS + 1), 0)], 413, "different keys"),
        ([{"prediction": 0} | {f"x_{i}": 0 for i in range(5001)}], 422, "limit of 5,000"),
        ([{f"p_{i}": 0 for i in range(10_001)}], 422, "limit of 10,000"),
        (b" " * 400_001, 413, "limits.body_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_body_gets_a_problem_document(small, body, status, words):
    refused = "cpmon_ingest_requests_total", "refused", "predict"
    before, answer, after = small.metrics(), small.rows("predict", body), small.metrics()
    assert answer.headers["content-type"] == "application/problem+json"
    assert answer.status_code == answer.json()["status"] == status
    assert words in answer.json()["detail"]
    assert (after["cpmon_monitors",], after[refused]) == (0, before[refused] + 1)


def test_a_body_of_unstated_length_is_cut_off(small):
    assert small.post("/v1/monitors/m/record", content=iter([b" " * 300_000] * 2)).status_code == 413


def test_wrong_routes_get_problem_documents(api):
    assert api.get("/v2").json()["status"] == 404
    answer = api.get("/v1/monitors/m/predict")
    assert (answer.json()["status"], answer.headers["allow"]) == (405, "POST")


def test_the_openapi_document_lists_every_route(api):
    paths = api.get("/openapi.json").json()["paths"]
    described = {(path, method.upper()) for path in paths for method in paths[path] if method != "parameters"}
    routes = Routes(api.registry, None, Sources(api.registry)).application().routes
    assert described == {(route.path, method) for route in routes for method in route.methods - {"HEAD"}}


@pytest.mark.parametrize("name", ['a"} 1 b\\', "<script>alert(1)<", "..\\..\\up", "größe 100%", "x'; DROP--"])
def test_names_stay_text(api, name):
    api.ok("record", [{"prediction": 1}], name)
    assert api.summary(name)["name"] == name
    assert api.metrics()["cpmon_predictions_total", name] == 1
    assert "<script" not in api.get("/").text
    assert not [path for path in api.registry.store.folder.parent.rglob("*") if name in path.name]


@pytest.mark.parametrize("name", ["a\nb", "a\0", "x" * 201, "...", "a/b"])
def test_names_that_cannot_be_text_everywhere_are_refused(api, name):
    assert api.rows("record", [{"prediction": 1}], name).status_code in (404, 422)
    assert api.registry.summaries() == []


def test_a_stuck_monitor_holds_up_nothing_else(tmp_path, monkeypatch):
    entered, release, record = threading.Event(), threading.Event(), Runtime.record

    def stuck(monitor, rows):
        receipt = record(monitor, rows)
        entered.set()
        release.wait(30)
        return receipt

    monkeypatch.setattr(Runtime, "record", stuck)
    padded = json.dumps([{"prediction": 1}]).encode().ljust(1024)
    with in_thread(tmp_path, limits={"body_bytes": 1024}) as api:
        api.ok("predict", [{"prediction": 1}], "slow")
        api.summary("slow")
        waiting = [api.registry.submit("slow", batches.Batch("record", padded))]
        assert entered.wait(30)
        waiting += [api.registry.submit("slow", batches.Batch("record", padded)) for _ in range(4)]
        try:
            assert api.rows("record", padded, "slow").status_code == 503
            assert api.ok("predict", [{"prediction": 1}], "other")
            assert api.metrics()["cpmon_predictions_total", "slow"] == 1
        finally:
            release.set()
        assert [json.loads(each.result())["accepted"] for each in waiting] == [1] * 5
        assert api.metrics()["cpmon_predictions_total", "slow"] == 6


@pytest.mark.parametrize("error", [RuntimeError, cpmon.PluginError, pl.exceptions.PanicException])
def test_a_call_that_fails_midway_is_undone(api, monkeypatch, caplog, error):
    def fail(monitor, rows):
        monitor.predict(rows)
        raise error("out of order")

    api.ok("calibrate", CALIBRATION)
    with monkeypatch.context() as patch:
        patch.setattr(Runtime, "record", fail)
        assert api.rows("record", [{"id": 1, "prediction": 1}]).json()["status"] == 500
    assert "out of order" in caplog.text
    assert api.summary()["predictions"] == 0
    assert api.ok("predict", [{"id": 1, "prediction": 2}])["rows"][0]["upper"] == 20


def test_incidents_are_listed_and_read_by_id(api):
    path = "/v1/monitors/m/incidents"
    assert api.get(path).status_code == 404
    api.ok("calibrate", CALIBRATION)
    assert api.get(path).json() == {"incidents": []}
    api.ok("record", [{"id": f"r{row}", "prediction": 0, "label": 99} for row in range(300)])
    [incident] = until(lambda: api.summary()["incidents"])
    assert api.get(f"{path}/{incident['id']}").json() == incident
    assert {(each["id"][0], each["label"]) for each in incident["examples"]} == {("r", 99)}
    listed = [api.get(path + query).json()["incidents"] for query in ("", "?state=open", "?state=closed")]
    assert listed == [[incident], [incident], []]
    assert [api.get(path + end).status_code for end in ("/99", "/first", "?state=new")] == [404, 404, 422]
    described = api.get("/openapi.json").json()["components"]["schemas"]["Incident"]
    assert set(described["required"]) == set(incident)
