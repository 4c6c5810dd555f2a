import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from clusters import cluster
from cpmon.plugin import Method, hookimpl

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(scope="session")
def spark(require, tmp_path_factory):
    """Two executor processes. They alone have the example plugin installed, and Arrow batches are short."""
    require(importlib.util.find_spec("pyspark"), "needs the extra spark")
    require(shutil.which("java") or os.environ.get("JAVA_HOME"), "needs Java 17 or later")
    folder = tmp_path_factory.mktemp("spark")
    (home := folder / "site" / "cpmon_tracker-1.dist-info").mkdir(parents=True)
    (home / "METADATA").write_text("Name: cpmon-tracker\nVersion: 1\n")
    (home / "entry_points.txt").write_text("[cpmon]\ntracker = cpmon_tracker:Tracker\n")
    shutil.copy(EXAMPLE / "cpmon_tracker.py", home.parent)
    settings = {
        "spark.executorEnv.PYTHONPATH": str(home.parent),
        "spark.sql.shuffle.partitions": "3",
        "spark.sql.adaptive.coalescePartitions.enabled": "false",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "777",
        "spark.sql.session.timeZone": "America/New_York",
    }
    with cluster(2, folder, **settings) as session:
        yield session


@pytest.fixture(scope="session")
def adapter(spark):
    return importlib.import_module("cpmon.spark")


@pytest.fixture
def picky():
    """A method that fails on huge outputs. Being local, the class itself is sent to the workers."""

    class Picky(Method):
        name = "picky"

        @hookimpl
        def threshold_correction(self, block, threshold):
            if (block.outputs > 1e6).any():
                raise RuntimeError("too large")
            return threshold

    return Picky
