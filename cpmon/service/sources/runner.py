"""Runs the sources, with a thread for each monitor that has any, and shows their metrics."""

import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, Self

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from cpmon.config import configure
from cpmon.errors import CpmonError
from cpmon.inputs.names import Names
from cpmon.logs.reading import settle
from cpmon.service.problems import Refusal
from cpmon.service.registry import Registry
from cpmon.service.sources.dead_letters import FOLDER, write_dead_letters
from cpmon.service.sources.feed import Feed
from cpmon.service.sources.files import Files
from cpmon.service.sources.settings import SourceSettings
from cpmon.service.sources.sink import Sink, Spool
from cpmon.service.sources.source import Source
from cpmon.service.store import log

PAUSE, PAUSE_AFTER_FAILURE = 0.2, 2.0
_METRICS = {
    "up": "0 while the source cannot be read, or its monitor refuses all its rows.",
    "records_total": "Records read since the service started.",
    "dead_letters_total": "Records put in the dead-letter file.",
    "incomplete_total": "Records without their other half, or about no prediction.",
    "waiting_records": "Requests and responses that wait for their other half.",
}
"""Each is an attribute of `Runner`."""
QUIET = 60
"""Seconds between two warnings of one source."""


class Runner:
    """Keeps one source going through failures."""

    def __init__(self, name: str, settings: SourceSettings, registry: Registry) -> None:
        self.name, self.settings, self._registry = name, settings, registry
        self._config = configure(registry.settings.of(settings.monitor))
        self._dead_letter_file = registry.store.folder / FOLDER / f"{name}.jsonl"
        self.spool = Spool(registry.store.folder / "spool" / name) if settings.sink else None
        self.records = self.dead_letters = self.incomplete = self.waiting_records = 0
        self.up = True
        self._retry_at = self._quiet_until = 0.0
        self._source: Source | None = self._open()

    def read(self, stop: threading.Event) -> bool:
        """Read what is new, and return whether that was all."""
        if time.monotonic() < self._retry_at:
            return False
        try:
            source = self._source = self._source or self._open()
            for count in source.steps():
                self.records += count
                self._report(source)
                if stop.is_set():
                    return False
        except Exception as error:
            self._warn("cannot go on, and will try again: %s", error, fault=not isinstance(error, CpmonError))
            self.close()
            self.up, self._retry_at = False, time.monotonic() + PAUSE_AFTER_FAILURE
            return False
        self.up = not source.refused
        return self.up and not source.feed.behind

    def close(self) -> None:
        if self._source:
            self._source.feed.close()
        self._source = None

    def _open(self) -> Source:
        return Source(self.name, self.settings, self._config, self._registry, self._feed)

    def _feed(self, position: dict[str, Any]) -> Feed:
        settings, names = self.settings, Names(self._config)
        if self.spool:
            return Sink(position, self.spool, names)
        if settings.files:
            return Files(position, settings.files, names, settle(settings.format, settings.read)[0])
        from cpmon.service.sources.kafka import Kafka

        return Kafka(position, settings.topics, settings.kafka)

    def _report(self, source: Source) -> None:
        findings, self.waiting_records = source.findings, len(source.waiting)
        self.incomplete += findings.counts.total()
        if records := findings.examples:
            self.dead_letters += len(records)
            write_dead_letters(self._dead_letter_file, records)
            self._warn("put records in %s. The first is %r: %r", self._dead_letter_file, *records[0][:2])
        findings.counts.clear()
        findings.examples.clear()

    def _warn(self, message: str, *values: object, fault: bool = False) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + QUIET
            log.warning(f"Source %r {message}", self.name, *values, exc_info=fault)


class Sources:
    """All sources of a service. They run inside a `with` block."""

    def __init__(self, registry: Registry) -> None:
        self._runners = {
            name: Runner(name, each, registry) for name, each in registry.settings.sources.items()
        }
        self._stop = threading.Event()
        monitors = {runner.settings.monitor for runner in self._runners.values()}
        self._threads = [
            threading.Thread(target=self._run, args=[each], name="cpmon-source") for each in monitors
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def spool(self, name: str) -> Spool:
        if (runner := self._runners.get(name)) is None or runner.spool is None:
            detail = f"there is no source {name[:200]!r} with sink = true; add it to the configuration"
            raise Refusal(HTTPStatus.NOT_FOUND, detail)
        return runner.spool

    def collect(self) -> Iterator[Metric]:
        for name, meaning in _METRICS.items() if self._runners else ():
            field = name.removesuffix("_total")
            kind = GaugeMetricFamily if field == name else CounterMetricFamily
            family = kind(f"cpmon_source_{name}", meaning, labels=["monitor", "source"])
            for runner in self._runners.values():
                family.add_metric([runner.settings.monitor, runner.name], getattr(runner, field))
            yield family

    def _run(self, monitor: str) -> None:
        """Labels are read once the predictions have been, since only so many can wait for theirs."""
        runners = [runner for runner in self._runners.values() if runner.settings.monitor == monitor]
        labels = [runner for runner in runners if runner.settings.holds == "labels"]
        while not self._stop.is_set():
            start, before = time.thread_time(), sum(runner.records for runner in runners)
            done = [runner.read(self._stop) for runner in runners if runner not in labels]
            for runner in labels if all(done) else ():
                runner.read(self._stop)
            # Looking through a folder of very many files should not keep a core busy.
            idle = before == sum(runner.records for runner in runners)
            self._stop.wait(max(PAUSE, 10 * (time.thread_time() - start) * idle))
        for runner in runners:
            runner.close()
