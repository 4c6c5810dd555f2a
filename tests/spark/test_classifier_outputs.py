"""Logits, lists and the top few reach Spark's workers whole."""

import polars as pl
import pytest

from clusters import collected, shuffled
from outputs import logged, plain, sets_of

pytestmark = pytest.mark.slow
FIRST = 150


def keyed(form):
    rows, settings = logged(form)
    log = pl.DataFrame(rows).with_columns(model=pl.lit("m"), timestamp=1.8e9 + pl.col("id"))
    return log, settings | {"method": "split"}


@pytest.mark.parametrize("form", ["logit list", "logit mapping", "top few"])
def test_a_replay(spark, adapter, form):
    log, settings = keyed(form)
    found = collected(adapter.replay(shuffled(spark, log), warmup=FIRST, **settings))
    assert found["set"].to_list() == sets_of(plain(form), FIRST)


@pytest.mark.parametrize("form", ["logit columns", "top few"])
def test_a_stream(spark, adapter, form, tmp_path):
    log, settings = keyed(form)
    log[FIRST:].write_parquet(tmp_path / "in" / "0.parquet", mkdir=True)
    events = spark.readStream.schema(shuffled(spark, log).schema).parquet(str(tmp_path / "in"))
    writer = adapter.stream(events, calibration=log[:FIRST], **settings).writeStream.trigger(
        availableNow=True
    )
    query = writer.option("checkpointLocation", str(tmp_path / "kept")).start(
        str(tmp_path / "out"), "parquet"
    )
    try:
        assert query.awaitTermination(240)
    finally:
        query.stop()
    found = collected(spark.read.parquet(str(tmp_path / "out"))).sort("id")
    assert found["set"].to_list() == sets_of(plain(form), FIRST)
