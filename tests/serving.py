"""Ways to run the service on loopback and to talk to it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import quote

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from cpmon.service.batches import Batch
from cpmon.service.registry import Registry
from cpmon.service.routes import Routes
from cpmon.service.settings import Settings
from cpmon.service.sources.runner import Sources

CALIBRATION = [{"prediction": 0, "label": score} for score in range(1, 20)]
"""With alpha 0.1, `split` has the threshold 18 on these."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=60):
    """Wait for a condition, and return its value. A server that does not answer yet is waited for too."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.02)
    raise TimeoutError(f"waited for {seconds} s")


def install_plugins(folder, source, *classes):
    """Make these classes of `source` installed plugins, for a process that has `folder` on its path."""
    (home := folder / "extras-1.dist-info").mkdir(parents=True)
    (home / "METADATA").write_text("Name: extras\nVersion: 1\n")
    (home / "entry_points.txt").write_text(
        "\n".join(["[cpmon]", *(f"{name.lower()} = extras:{name}" for name in classes)])
    )
    (folder / "extras.py").write_text(source)


def samples(text):
    """Return a metrics page as a dict. A key is a name, then the values of its labels, sorted by label."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def send(registry, kind, rows, name="m", **extra):
    return json.loads(registry.submit(name, Batch(kind, json.dumps(rows).encode(), **extra)).result())


def crash(registry):
    """Stop a registry without the snapshots of an orderly stop."""
    registry._snapshot = lambda worker: True
    registry.close()


def timeless(summary):
    """Return a summary without what depends on the time of day."""
    if isinstance(summary, dict):
        timed = re.compile("time|delay|^(verified_until|start|end|since|raised|closed|what|examples)$")
        return {key: timeless(value) for key, value in summary.items() if not timed.search(key)}
    return [timeless(each) for each in summary] if isinstance(summary, list) else summary


class Api(httpx.Client):
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        super().__init__(base_url=self.url, timeout=120, trust_env=False, verify=False)

    def rows(self, kind, rows, name="m", **headers):
        body = rows if isinstance(rows, bytes) else json.dumps(rows, default=str)
        headers = {"content-type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        return self.post(f"/v1/monitors/{quote(name, safe='')}/{kind}", content=body, headers=headers)

    def ok(self, kind, rows, name="m", **headers):
        return self.rows(kind, rows, name, **headers).raise_for_status().json()

    def summary(self, name="m"):
        return self.get(f"/v1/monitors/{quote(name, safe='')}").raise_for_status().json()

    def metrics(self):
        return samples(self.get("/metrics").raise_for_status().text)


@contextlib.contextmanager
def in_thread(folder, token=None, port=0, **settings):
    """Serve from this process. The `Api` has the registry as an attribute."""
    with (
        Registry(folder, Settings(**settings)) as registry,
        Sources(registry) as sources,
        socket.socket(proto=socket.IPPROTO_TCP) as listener,
    ):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen()
        config = uvicorn.Config(
            Routes(registry, token, sources).application(), log_config=None, lifespan="off", ws="none"
        )
        server = uvicorn.Server(config)
        api, thread = Api(listener.getsockname()[1]), threading.Thread(target=server.run, args=([listener],))
        api.registry = registry
        thread.start()
        try:
            with api:
                yield api
        finally:
            server.should_exit = True
            thread.join()


class Process(Api):
    """`cpmon serve` as users run it, with its state, configuration and log in one folder."""

    def __init__(self, folder, config="", port=None):
        super().__init__(port or free_port())
        folder.mkdir(exist_ok=True)
        self.folder, self.state, self.log = folder, folder / "cpmon-state", folder / "log"
        (folder / "cpmon.toml").write_text(config)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.close()

    def start(self, wait=True):
        line = [sys.executable, "-m", "cpmon", "serve", "--config", "cpmon.toml", "--port", str(self.port)]
        environment = {key: value for key, value in os.environ.items() if key != "CPMON_TOKEN"}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(line, cwd=self.folder, stderr=log, env=environment)
        if wait:
            until(self.ready, 180)
        return self

    def ready(self):
        assert self.process.poll() is None, self.log.read_text()
        return self.get("/healthz").is_success

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(120)
