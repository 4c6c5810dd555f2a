"""A real BentoML service writes the logs that a running `cpmon serve` follows."""

import contextlib
import os
import shutil
import subprocess

import httpx
import numpy as np
import pytest

import logger_traffic as traffic
from serving import Process, free_port, until

SERVICE = """
import logging
import math

import bentoml


@bentoml.service(workers=1, metrics={"enabled": False}, monitoring={"options": {"log_path": "monitoring"}})
class Eta:
    @bentoml.api
    def predict(self, distances: list[float]) -> list[float]:
        with bentoml.monitor("eta") as monitor:
            for distance in distances:
                upper = math.inf if distance > 9 else 3 * distance + 1
                monitor.log(distance, name="distance", role="feature", data_type="numerical")
                monitor.log(3 * distance - 1, name="lower", role="prediction", data_type="numerical")
                monitor.log(upper, name="upper", role="prediction", data_type="numerical")
        return [3 * distance for distance in distances]

    @bentoml.api
    def next_day(self) -> None:
        logging.getLogger("bentoml_monitor_data").handlers[0].doRollover()
"""
CONFIG = """
[monitors.eta]
method = "split"
features = "distance"

[sources.bento]
monitor = "eta"
files = "bento/monitoring/eta"
format = "bentoml"

[sources.outcomes]
monitor = "eta"
files = "labels.jsonl"
holds = "labels"
"""


@contextlib.contextmanager
def bento(folder, program):
    folder.mkdir()
    (folder / "service.py").write_text(SERVICE)
    port = free_port()
    environment = os.environ | {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(folder / "home")}
    line = [program, "serve", "service:Eta", "--host", "127.0.0.1", "--port", str(port)]
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(line, cwd=folder, env=environment, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            until(lambda: process.poll() is not None or client.get("/readyz").is_success, 180)
            assert process.poll() is None, (folder / "output").read_text()
            yield client
        finally:
            process.terminate()


@pytest.mark.slow
def test_coverage_from_bentoml_across_a_rotation_and_a_kill(tmp_path, require):
    program = shutil.which(os.environ.get("CPMON_BENTOML", "bentoml"))
    require(program, "needs bentoml, on the PATH or named by CPMON_BENTOML")
    rng, missed = np.random.default_rng(0), []

    def serve_requests(count):
        for _ in range(count):
            distances = rng.uniform(1, 10, rng.integers(1, 4)).tolist()
            answer = model.post("/predict", json={"distances": distances}).raise_for_status()
            request, labels = answer.headers["x-bentoml-request-id"], []
            for place, distance in enumerate(distances):
                label = 3 * distance + rng.normal(0, 0.7)
                missed.append(label < 3 * distance - 1 or (distance <= 9 and label > 3 * distance + 1))
                labels.append({"id": f"{request}:{place}" if place else request, "label": label})
            traffic.write(tmp_path / "labels.jsonl", labels)

    def assert_counted():
        until(lambda: service.metrics().get(("cpmon_labels_total", "logged", "eta")) == len(missed))
        metrics, summary = service.metrics(), service.summary("eta")
        assert metrics["cpmon_predictions_total", "eta"] == len(missed)
        assert metrics["cpmon_misses_total", "logged", "eta"] == sum(missed) > 0
        assert metrics["cpmon_coverage_ratio", "logged", "eta"] == pytest.approx(1 - np.mean(missed))
        assert (summary["repeats"], summary["rejected"], summary["pending"]) == (0, 0, 0)

    with bento(tmp_path / "bento", program) as model, Process(tmp_path, CONFIG) as service:
        serve_requests(40)
        assert_counted()

        serve_requests(10)
        model.post("/next_day", json={}).raise_for_status()
        serve_requests(30)
        assert_counted()

        serve_requests(20)
        service.kill()
        serve_requests(20)
        service.start()
        serve_requests(20)
        assert_counted()
    assert len(list((tmp_path / "bento" / "monitoring" / "eta" / "data").iterdir())) == 2
    assert not (service.state / "dead-letters").exists()
