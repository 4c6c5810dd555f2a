"""How a step is sent to each store. The script that makes the fixtures and the tests both go through here.

A step is a dict of JSON values with a `call` and its `rows`. Its result is a list of rows, or a receipt.
"""

import os
from datetime import UTC, datetime

import numpy as np
import polars as pl
from pydantic import Field

import cpmon
from cpmon.plugin import Guarantee, Method, SlidingOptions, covers, hookimpl

START = datetime(2024, 1, 1, tzinfo=UTC).timestamp()
"""When the simulated rows begin. The service's clock stands there too, so that no row expires with the years."""
RESULTS = ("id", "lower", "upper", "set", "threshold", "method", "regime", "pooled")
CELLS_AT_ONCE = 2**9
"""The size of a step in the fixture `journals`, so that small calls take several."""
SPARK = {"spark.master": "local[1]", "spark.sql.shuffle.partitions": "1"}
EVENTS = {
    "model": (pl.String, "string"),
    "id": (pl.String, "string"),
    "model_version": (pl.String, "string"),
    **dict.fromkeys(("timestamp", "x_a", "prediction", "label"), (pl.Float64, "double")),
}


class NudgeOptions(SlidingOptions):
    step: float = Field(0.05, gt=0)


class Nudge(Method):
    """A third party's method, with a number and an array for state, and pending columns of two shapes."""

    name, Options, state = "nudge", NudgeOptions, ("offset", "misses")
    guarantee = Guarantee("None.", "Nothing.")

    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.offset, self.misses = 0.0, np.zeros(3, np.int64)
        self.issued, self.turn = setup.column("threshold"), setup.column("turn", 2, np.int32)

    @hookimpl
    def threshold_correction(self, block, threshold, fit):
        issued, turn, result = self.issued.values, self.turn.values, np.zeros(len(block))
        for i, slot in enumerate(block.slot):
            if block.is_label[i]:
                miss = not covers(fit, i, issued[slot], block.label[i], self.setup.classify)
                self.offset += self.options.step * turn[slot, 1] * (miss - self.setup.alpha)
                self.misses[turn[slot, 0]] += miss
            else:
                result[i] = issued[slot] = threshold[i] + self.offset
                turn[slot] = block.row[i] % 3, 1 + block.row[i] % 2
        return result

    def report(self):
        return {"offset": self.offset, "misses": self.misses.tolist()}


def plugins(settings):
    return [Nudge] if "nudge" in settings.get("method", "") else []


def to_monitor(monitor, step):
    call, rows = step["call"], step["rows"]
    if call == "predict_one":
        answers = [monitor.predict_one(row) for row in rows]
        return [{name: getattr(answer, name) for name in RESULTS} for answer in answers]
    if call == "observe_one":
        return [monitor.observe_one(row["id"], row["label"]) for row in rows]
    if call == "predict":
        return monitor.predict(rows).to_dicts()
    receipt = getattr(monitor, call)(rows)
    return {name: getattr(receipt, name) for name in ("accepted", "rejected", "reasons")}


def to_service(send, step):
    """`send` takes a route's last word and rows, and returns the reply."""
    call, rows = step["call"].removesuffix("_one"), step["rows"]
    bodies = [[row] for row in rows] if call != step["call"] else [rows]
    replies = [send("labels" if call == "observe" else call, body) for body in bodies]
    return [row for reply in replies for row in reply["rows"]] if call == "predict" else replies


def to_replay(folder, settings, step):
    """Return a run's result rows and its summary."""
    apart = {name: step[name] for name in ("labels", "calibration") if step.get(name)}
    result = cpmon.replay(step["rows"], state=folder, plugins=plugins(settings), **apart, **settings)
    return result.rows.to_dicts(), result.summary


def events(step):
    return pl.DataFrame(step["rows"], {name: kind for name, (kind, _) in EVENTS.items()})


def to_stream(spark, folder, settings, step):
    """Run one micro-batch on the checkpoint in `folder`. Return its result rows and each key's summary."""
    import cpmon.spark

    path, found = folder / "events" / f"{step['batch']}.parquet", []
    path.parent.mkdir(exist_ok=True)
    events(step).write_parquet(path)
    os.utime(path, (START + step["batch"],) * 2)
    source = spark.readStream.schema(", ".join(f"{name} {kind}" for name, (_, kind) in EVENTS.items()))
    metrics = cpmon.spark.Metrics(spark)
    results = cpmon.spark.stream(source.parquet(str(path.parent)), metrics=metrics, **settings)
    writer = results.writeStream.foreachBatch(lambda frame, _: found.extend(frame.toArrow().to_pylist()))
    query = writer.option("checkpointLocation", str(folder / "checkpoint")).trigger(availableNow=True).start()
    try:
        assert query.awaitTermination(300)
    finally:
        query.stop()
    return in_order(found), metrics.summaries()


def in_order(results):
    return sorted(results, key=lambda row: (row["model"], row["id"], row["model_version"]))
