import json
import threading

import pytest

from cpmon.service.roster import Roster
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
        self.roster = Roster(self.folder, settings)
        self.runners = {name: Runner(name, each, self.roster) for name, each in settings.sources.items()}

    def read(self):
        for runner in self.runners.values():
            runner.read(threading.Event())
        return self.roster.summary("m")

    def counts(self):
        """A row that is read twice shows among the repeats."""
        summary = self.read()
        assert (summary["repeats"], summary["rejected"]) == (0, 0)
        return summary["predictions"]

    def letters(self, name):
        lines = (self.folder / "dead-letters" / f"{name}.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    def stop(self):
        for runner in self.runners.values():
            runner.close()
        crash(self.roster)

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
