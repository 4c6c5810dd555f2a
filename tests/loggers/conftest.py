import json
import threading
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from cpmon.service.registry import Registry
from cpmon.service.settings import Settings
from cpmon.service.sources.runner import Runner
from serving import crash


class Following:
    """The sources of one monitor, read step by step in this thread."""

    def __init__(self, folder, monitor, sources):
        self.folder, self.monitor, self.sources = folder, monitor, sources
        self._start()

    def _start(self):
        sources = {name: {"monitor": "m"} | each for name, each in self.sources.items()}
        settings = Settings(monitors={"m": {"method": "split"} | self.monitor}, sources=sources)
        self.registry = Registry(self.folder, settings)
        self.runners = {name: Runner(name, each, self.registry) for name, each in settings.sources.items()}

    def read(self):
        for runner in self.runners.values():
            runner.read(threading.Event())
        return self.registry.summary("m")

    def counts(self):
        """A row that is read twice shows among the repeats."""
        summary = self.read()
        assert (summary["repeats"], summary["rejected"]) == (0, 0)
        return summary["predictions"]

    def dead_letters(self, name):
        lines = (self.folder / "dead-letters" / f"{name}.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    def stop(self):
        for runner in self.runners.values():
            runner.close()
        crash(self.registry)

    def restart(self):
        self.stop()
        self._start()


@pytest.fixture
def follow(tmp_path):
    started = []

    def start(monitor=None, **sources):
        started.append(Following(tmp_path / "state", monitor or {}, sources))
        return started[0]

    yield start
    for following in started:
        following.stop()


@pytest.fixture
def broker(require):
    """The mock broker that librdkafka runs on loopback."""
    require(find_spec("confluent_kafka"), "needs the extra kafka")
    from confluent_kafka import Producer

    producer = Producer({"test.mock.num.brokers": 1, "enable.metrics.push": False, "log_level": 0})
    (address,) = producer.list_topics(timeout=10).brokers.values()

    def send(records):
        for record in records:
            producer.produce(**record)
        assert producer.flush(10) == 0

    settings = {"bootstrap.servers": f"{address.host}:{address.port}", "fetch.wait.max.ms": 10}
    return SimpleNamespace(settings=settings, send=send)
