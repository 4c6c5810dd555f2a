import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def require():
    """Skip a test whose outside resource is missing, except in CI, where it must run."""

    def check(present, reason):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def shared(require):
    """The folder of public logs and samples that lies beside the checkout."""
    folder = ROOT.parent / "shared"
    require((folder / "data").is_dir(), "needs the public data in ../shared")
    return folder


@pytest.fixture(scope="session")
def golden():
    """Load a file of expected numbers, with its infinities as floats."""

    def load(name):
        text = (ROOT / "tests" / "golden" / f"{name}.json").read_text()
        return json.loads(text.replace('"inf"', "Infinity").replace('"-inf"', "-Infinity"))

    return load


@pytest.fixture(scope="session")
def command():
    """Run `cpmon` in a process of its own."""

    def run(*words, **options):
        line = [sys.executable, "-m", "cpmon", *map(str, words)]
        return subprocess.run(line, capture_output=True, text=True, check=False, **options)

    return run


@pytest.fixture
def reviewer(monkeypatch):
    """Have each review keep an incident open while the monitor has an odd number of predictions, or is past 2100."""
    from cpmon.flow import Flow

    review = Flow.review

    def judge(incidents, broken, clock):
        incidents.now = clock if clock == clock else incidents.now
        odd = [each["id"] for each in incidents.shown() if each["what"] == "Odd." and each["closed"] is None]
        if broken and not odd:
            incidents.open("data", "Odd.")
        elif odd and not broken:
            incidents.close(*odd)

    def reviewed(flow, serves, clock):
        review(flow, serves, clock)
        broken = flow.ledger.predictions % 2 or clock > 4.2e9
        flow._transaction.run(flow.watch, judge, flow.watch.incidents, broken, clock)

    monkeypatch.setattr(Flow, "review", reviewed)
