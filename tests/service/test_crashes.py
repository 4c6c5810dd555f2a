"""The real command, killed, stopped and starved of disk."""

import os
import random
import socket
import sys
import threading
import time

import pytest

import traffic
from cpmon.client import Client
from serving import CALIBRATION, Process, samples, timeless, until

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("CPMON_KILLS", "5"))
CONFIG = """
[limits]
replay_seconds = 0.05
[defaults]
warmup = 300
[monitors.regression]
max_pending = 500
"""


def stream(url, task, goes_on):
    """Send rows of every kind while `goes_on(step)`, and return all answers and the last summary."""
    answers, step, late = [], 0, []
    with Client(url, task, timeout=600) as client:
        while goes_on(step):
            rows = traffic.log(task, 120, seed=step, change=0 if step % 60 > 40 else None).to_dicts()
            if step % 150 == 70:
                answers.append(client.calibrate(rows * 2, timeout=600))
            for row in rows:
                row["id"] = f"{step}-{row['id']}"
            labels = [{"id": row["id"], "label": row.pop("label")} for row in rows]
            # Rows without an id and bad rows would count twice if a retry were applied again.
            rows[5]["id"], rows[6]["x_a"], rows[99]["x_a"] = None, "?", "?"
            answers += [client.predict_one(rows[0]), *client.predict(rows[1:80])]
            for log, part in (client.record, rows[80:]), (client.observe, late):
                log(part)
                assert client.flush(600)
            late, step = labels[10:], step + 1
        assert client.counts()["dropped"] == client.counts()["fallbacks"] == 0
        return step, answers, timeless(client.status(600))


def test_kills_at_random_moments_change_nothing(tmp_path):
    chance, done, results, counted = random.Random(0), threading.Event(), {}, {}

    def load(task):
        results[task] = stream(service.url, task, lambda _: not done.is_set())

    def scrape():
        now = {key: value for key, value in samples(service.get("/metrics").text).items() if counts(key[0])}
        assert all(now[key] >= value for key, value in counted.items())
        counted.update(now)

    def counts(name):
        return name.startswith("cpmon_") and name.endswith("_total") and "ingest" not in name

    with Process(tmp_path / "killed", CONFIG) as service:
        loads = [threading.Thread(target=load, args=[task], daemon=True) for task in traffic.TASKS]
        for thread in loads:
            thread.start()
        for _ in range(KILLS):
            # Clients may be waiting up to a second to try again, and the kill must find them at work.
            until(lambda: service.metrics()["cpmon_ingest_requests_total", "ok", "labels"] > 1)
            time.sleep(chance.uniform(0, 1))
            scrape()
            time.sleep(chance.uniform(0, 0.02))
            service.kill()
            if chance.random() < 0.2:
                service.start(wait=False)
                time.sleep(chance.uniform(0, 2))
                service.kill()
            service.start()
            scrape()
        done.set()
        for thread in loads:
            thread.join()

    with Process(tmp_path / "calm", CONFIG) as service:
        for task in traffic.TASKS:
            steps, answers, summary = results[task]
            _, calm_answers, calm_summary = stream(service.url, task, steps.__gt__)
            for pair in zip(answers, calm_answers, strict=True):
                assert pair[0] == pair[1]
            assert summary == calm_summary
            assert summary["predictions"] == 118 * steps > 0
            print(f"{task}: {KILLS} kills in {summary['predictions']:,} predictions")


def test_sigterm_finishes_the_request_under_way(tmp_path, command):
    with Process(tmp_path) as service, socket.create_connection(("127.0.0.1", service.port)) as connection:
        second = command("serve", "--state", service.state, "--port", 0, timeout=120)
        assert (second.returncode, "in use by another process" in second.stderr) == (2, True)

        body = b'[{"id": 1, "prediction": 1}]'
        head = f"POST /v1/monitors/m/record HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in connection.recv(1000)
        service.process.terminate()
        time.sleep(0.5)
        connection.sendall(body)
        assert b" 200 " in connection.recv(1000)
        assert service.process.wait(60) == 0
        assert list(service.state.glob("*.npz"))
        assert service.start().summary()["pending"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_when_the_system_refuses_to_write_nothing_answered_is_lost(tmp_path):
    import resource

    with Process(tmp_path, "[defaults]\nmethod = 'split'") as service:
        service.ok("calibrate", CALIBRATION)
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
        statuses = [
            service.rows("record", [{"id": f"{step}-{i}", "prediction": i} for i in range(1000)]).status_code
            for step in range(30)
        ]
        assert set(statuses) == {200, 503}
        assert service.metrics()["cpmon_predictions_total", "m"] == 1000 * statuses.count(200)
        service.kill()
        assert service.start().summary()["predictions"] == 1000 * statuses.count(200)
