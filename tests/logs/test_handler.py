import json
import logging
import runpy
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import cpmon
from cpmon.handler import MonitorHandler
from serving import samples


class Recorder:
    def __init__(self):
        self.predictions, self.labels = [], []
        self.record, self.observe = self.predictions.extend, self.labels.extend


def logger_to(target, **columns):
    logger = logging.Logger("application")
    logger.addHandler(MonitorHandler(target, **columns))
    return logger


@pytest.mark.parametrize(
    "write",
    [
        lambda logger, row: logger.info("served", extra=row),
        lambda logger, row: logger.info(row),
        lambda logger, row: logger.info("served %(order)s", row),
        lambda logger, row: logger.info(json.dumps(row)),
        lambda logger, row: logger.info("%s", json.dumps(row)),
    ],
)
def test_each_way_to_log_reaches_the_monitor(write):
    monitor = cpmon.Monitor(method="split", id="order", prediction="eta", label="took")
    monitor.calibrate({"eta": [0] * 19, "took": range(1, 20)})
    logger = logger_to(monitor)
    for order, took in enumerate([5, 18, 19]):
        write(logger, {"order": order, "eta": 0})
        write(logger, {"order": order, "took": took})
    logger.info("{no json}, nor a prediction", extra={"order": 9})
    status = monitor.status()
    assert (status["predictions"], status["labelled"], status["rejected"]) == (3, 3, 0)
    assert status["coverage"] == pytest.approx(2 / 3)


def test_a_record_without_a_time_gets_that_of_its_logging():
    logger = logger_to(target := Recorder(), probabilities="score_")
    record = logging.makeLogRecord({"msg": {"id": 1, "score_cat": 0.5}, "levelno": logging.INFO})
    logger.handle(record)
    logger.info({"id": 1, "label": "cat", "Timestamp": 7})
    assert target.predictions == [{"id": 1, "score_cat": 0.5, "timestamp": record.created}]
    assert target.labels == [{"id": 1, "label": "cat", "Timestamp": 7}]


def test_a_refused_row_never_raises_into_the_application(capsys):
    logger_to(cpmon.Monitor(method="split")).info({"prediction": 1.5, "p_a": 0.5, "p_b": 0.5})
    assert "the task is unclear" in capsys.readouterr().err


@pytest.mark.slow
def test_the_scikit_learn_example():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sklearn_service.py"))
    features, minutes = example["deliveries"](150, seed=2)
    hits = 0
    with TestClient(example["create_app"]()) as client:
        for order, ((distance, stops), took) in enumerate(
            zip(features.tolist(), minutes.tolist(), strict=True)
        ):
            answer = client.post(
                "/predict", json={"id": str(order), "distance": distance, "stops": stops}
            ).json()
            hits += answer["lower"] <= took <= answer["upper"]
            client.post("/labels", json={"id": str(order), "minutes": took})
        assert client.post("/predict", json={"id": "x"}).status_code == 422
        metrics = samples(client.get("/metrics").text)
    assert hits >= 0.82 * 150
    assert metrics["cpmon_labels_total", "auto", "eta"] == 150
    assert metrics["cpmon_misses_total", "auto", "eta"] == 150 - hits
