import math
import multiprocessing
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import urllib3

from cpmon.client import Client, ServiceError
from serving import CALIBRATION, free_port, in_thread


@pytest.fixture
def client(api):
    with Client(api.url, "m", timeout=30) as client:
        yield client


@pytest.fixture
def silent():
    """The address of a server that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_sets_logging_and_status(client):
    assert client.predict_one({"id": "Infinity", "prediction": 0}).upper == math.inf
    assert client.calibrate(pl.DataFrame(CALIBRATION))["accepted"] == 19
    result = client.predict_one({"id": "a", "prediction": np.float32(100)})
    assert (result.id, result.lower, result.upper, result.set, result.method) == ("a", 82, 118, None, "split")
    client.record(pd.DataFrame({"id": ["b", "c"], "prediction": [1, math.nan]}))
    client.record({"id": "d\ud800", "prediction": np.int64(1), "timestamp": datetime.now(UTC)})
    client.observe([{"id": "a", "label": 200}, {"id": "b", "label": 2}])
    assert client.flush()
    assert [client.status()[key] for key in ("predictions", "labelled", "coverage")] == [4, 2, 0.5]
    assert client.counts() == {"sent": 5, "rejected": 1, "dropped": 0, "fallbacks": 0, "waiting": 0}


@pytest.mark.slow
def test_the_answer_comes_from_the_service_and_a_fallback_defers(tmp_path, silent):
    row = {"p_a": 0.9, "p_b": 0.1}
    with in_thread(tmp_path, defaults={"max_error": 0.1}) as api, Client(api.url, "m", timeout=30) as client:
        client.calibrate([row | {"label": "a"}] * 50)
        assert client.predict_one(row).answer == "a"
    client = Client(silent, "m", timeout=0.05)
    assert client.predict_one(row).answer is None
    client.close(0)


def test_replicas_share_a_monitor(api):
    def replica(number):
        with Client(api.url, "m") as client:
            for row in range(1500):
                client.record({"id": f"{number}-{row}", "prediction": 0})
                client.observe({"id": f"{(number + 1) % 3}-{row}", "label": row})
            assert client.flush()

    api.ok("calibrate", CALIBRATION)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(replica, range(3)))
    assert [api.summary()[key] for key in ("predictions", "labelled", "pending")] == [4500, 4500, 0]


def test_a_lost_answer_counts_nothing_twice(api, client, monkeypatch):
    request, calls = urllib3.PoolManager.request, []

    def lossy(*given, **options):
        calls.append(answer := request(*given, **options))
        if len(calls) % 2:
            raise urllib3.exceptions.ProtocolError("the answer was lost")
        return answer

    monkeypatch.setattr(urllib3.PoolManager, "request", lossy)
    client.calibrate(CALIBRATION)
    assert client.predict_one({"prediction": 0, "label": 1}).upper == 18
    client.record({"prediction": 0, "label": 1})
    assert client.flush()
    assert len(calls) == 6
    assert [api.summary()[key] for key in ("calibration", "predictions", "labelled")] == [19, 2, 2]


def test_rows_wait_out_an_outage_and_labels_find_those_that_got_the_fallback(tmp_path):
    port = free_port()
    fallback = lambda row: {"lower": row["prediction"] - 5, "upper": row["prediction"] + 5}  # noqa: E731
    with Client(f"http://127.0.0.1:{port}", "m", timeout=0.05, fallback=fallback) as client:
        result = client.predict_one({"id": "a", "prediction": 10})
        assert (result.id, result.lower, result.upper, result.method) == ("a", 5, 15, "fallback")
        client.observe({"id": "a", "label": 11})
        assert not client.flush(0.05)
        with in_thread(tmp_path, port=port) as api:
            assert client.flush()
            assert (api.summary()["labelled"], client.counts()["fallbacks"]) == (1, 1)


def test_a_service_that_hangs_costs_one_time_out(silent, monkeypatch):
    release, asked = threading.Event(), []

    def hang(_, method, url, **options):
        asked.append(url)
        release.wait(30)

    monkeypatch.setattr(urllib3.PoolManager, "request", hang)
    monkeypatch.setattr("cpmon.client.REST", 60)
    client = Client(silent, "m", timeout=0.1, fallback=lambda row: 1 / 0)
    results = [client.predict_one({"id": row, "prediction": 0}) for row in range(20)]
    client.close(0)
    release.set()
    assert {(result.lower, result.upper) for result in results} == {(-math.inf, math.inf)}
    assert sum(url.endswith("predict") for url in asked) == 1


def test_what_does_not_fit_is_dropped_and_counted(silent, caplog):
    client = Client(silent, "m", buffer_bytes=160)
    client.record([{"prediction": 0}] * 25)
    assert [client.counts()[key] for key in ("waiting", "dropped")] == [10, 15]
    assert caplog.text.count("the buffer is full") == 1
    client.close(0)
    client.record({"prediction": 0})
    assert [client.counts()[key] for key in ("waiting", "dropped")] == [0, 26]


def test_nothing_is_raised_into_the_caller(client, caplog):
    loop = {}
    loop["self"] = loop
    for rows in None, [3], loop, {(1, 2): 0}, {"guess": 1}:
        client.record(rows)
    assert client.flush()
    assert client.counts()["dropped"] == 5
    assert client.predict(None) == []
    assert client.predict_one({"guess": 1}).method == client.predict_one(None).method == "fallback"
    assert client.flush()
    assert client.predict_one({"prediction": 1}).method == "split"
    with pytest.raises(ServiceError, match=r"422.*label"):
        client.calibrate([{"prediction": 1}])


def test_the_token_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CPMON_TOKEN", "sesame")
    with in_thread(tmp_path, token="sesame") as api, Client(api.url, "größe?") as client:
        client.calibrate(CALIBRATION)
        assert client.status()["name"] == "größe?"


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_log_and_exit_sends_the_rest_without_loading_the_engine(api):
    program = f"""
import os, sys
from cpmon.client import Client
client = Client({api.url!r}, "m")
client.record({{"prediction": 0}})
child = os.fork()
client.record({{"prediction": 0}})
if child:
    os.waitpid(child, 0)
assert not {{"numpy", "polars", "numba"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    assert api.summary()["predictions"] == 3
