"""A Spark cluster on this machine, bound to loopback, and logs to run on it."""

import contextlib
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import polars as pl

from cpmon.testing import example_rows


@contextlib.contextmanager
def cluster(executors, folder, **settings):
    """Yield a session whose executors are processes of their own, with one core each. Its Java ends with it."""
    import pyspark
    from pyspark.sql import SparkSession

    environment = {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_HOME": str(Path(pyspark.__file__).parent),
        "SPARK_LOCAL_DIRS": str(folder),
        "PYSPARK_PYTHON": sys.executable,
    }
    settings = {
        "spark.master": f"local-cluster[{executors},1,2048]",
        "spark.executor.memory": "2g",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.master.rest.enabled": "false",
        "spark.log.level": "ERROR",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.executorEnv.POLARS_MAX_THREADS": "1",
        "spark.executorEnv.OPENBLAS_NUM_THREADS": "1",
    } | settings
    with mock.patch.dict(os.environ, environment):
        session = SparkSession.builder.config(map=settings).getOrCreate()
        try:
            yield session
        finally:
            gateway = pyspark.SparkContext._gateway
            session.stop()
            gateway.shutdown()
            gateway.proc.stdin.close()
            gateway.proc.wait(60)
            pyspark.SparkContext._gateway = pyspark.SparkContext._jvm = None


def fleet(keys, rows, task="regression"):
    """Return each model's log, a row a minute over a night on which clocks go back. Ids recur across keys."""
    start = pl.lit(datetime(2026, 11, 1, tzinfo=UTC))
    return pl.concat(
        example_rows(task, rows, seed=key, change=rows * 2 // 3 if key % 2 else None).with_columns(
            model=pl.lit(f"m{key}"), timestamp=start + pl.duration(minutes=pl.int_range(rows))
        )
        for key in range(keys)
    )


def shuffled(spark, rows):
    return spark.createDataFrame(rows.sample(fraction=1, shuffle=True, seed=0).to_arrow())


def collected(frame):
    return pl.DataFrame(frame.toArrow())
