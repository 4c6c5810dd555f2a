"""Monitors in Structured Streaming. Between micro-batches each key's monitor lies in Spark's state store."""

import io
import json
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import pandas as pd
import polars as pl
import pydantic
from pyspark.sql import DataFrame
from pyspark.sql.streaming.state import GroupState, GroupStateTimeout

from cpmon.config import Seconds, configure, validated
from cpmon.errors import InputError
from cpmon.inputs import cells
from cpmon.inputs.tables import Rows
from cpmon.replays.replayer import resumed
from cpmon.replays.run import Run
from cpmon.replays.schedule import Delay
from cpmon.runtime import Runtime
from cpmon.spark import transit
from cpmon.spark.job import TRANSIENT, Job, Names, failure, keyed, schema_of
from cpmon.spark.metrics import Metrics, Report
from cpmon.state import archive

STATE = "monitor binary, name string, time long, summary string"
"""What is kept for a key: the monitor as `Monitor.save` spells it, and its latest `Report`."""
_FOR_REPLAYS = ("labels", "label_delay", "format", "reading")
_OUTPUTS = ("prediction", "lower", "upper", "set")


def stream(
    events: DataFrame,
    by: Names = "model",
    *,
    order: Names = (),
    calibration: Rows | None = None,
    idle: str | float | timedelta | None = None,
    serves: bool = False,
    metrics: Metrics | None = None,
    **settings: Any,
) -> DataFrame:
    """Run a `Monitor` with these settings on each key. Returns the key, the result columns and `error`.

    An event is a prediction, or a label if it has one and no model output. Within a micro-batch events count
    in the order of their times, as in a replay, with ties by `order` and then by id. Micro-batches count as
    they come, and no event is dropped for being late.

    A new key starts from its share of `calibration`, or else warms up on its first labels. A key that gets no
    event for the duration `idle` is forgotten. `serves` says that the model's users get these sets, so that
    the verdict follows them. `metrics` is kept up to date with each key's summary.
    """
    job = Job(events, by, order, settings)
    if not events.isStreaming:
        raise InputError("the frame is not a stream; use cpmon.spark.replay, or read it with readStream")
    if refused := [name for name in _FOR_REPLAYS if name in settings]:
        raise InputError(
            f"{refused[0]}= is for replays; a stream takes predictions and labels as plain columns"
        )
    job.header.require("timestamp", "it orders a micro-batch")
    job.header.require("label", "labels come as rows of the same stream")
    configure({"warmup": settings.get("warmup")})
    timeout = _milliseconds(idle)

    results = job.results(events, **settings | {"warmup": 0})
    output = job.output(field for field in results if not field.name.startswith("covered"))
    schema = schema_of(events, output)
    worker = KeyWorker(job, pl.DataFrame() if calibration is None else calibration, serves)
    reports = metrics.reports if metrics else None

    def update(
        texts: tuple[Any, ...], parts: Iterator[pd.DataFrame], state: GroupState
    ) -> Iterator[pd.DataFrame]:
        key, now = transit.unpacked(([text] for text in texts), job.keys), state.getCurrentProcessingTimeMs()
        name, summary = job.name(key), None
        if state.hasTimedOut:
            state.remove()
        else:
            batch = pl.concat(transit.unpacked((part[c] for c in part), job.schema) for part in parts)
            rows, run = worker.step(state.get[0] if state.exists else None, key, batch)
            summary, saved = json.dumps(run.runtime.summary() | {"name": name}), io.BytesIO()
            archive.write(saved, run.export())
            state.update((saved.getvalue(), name, now, summary))
            if timeout:
                state.setTimeoutDuration(timeout)
            yield transit.for_spark(keyed(rows, key, schema))
        if reports is not None:
            reports.add({name: Report(now, summary)})

    packed = transit.packed(events, job.schema, {*job.by, *map(job.header.role, ("lower", "upper"))})
    return packed.groupBy(
        *(packed.columns[events.columns.index(name)] for name in job.by)
    ).applyInPandasWithState(
        update,
        output,
        STATE,
        "append",
        GroupStateTimeout.ProcessingTimeTimeout if timeout else GroupStateTimeout.NoTimeout,
    )


def _milliseconds(idle: Any) -> int | None:
    return None if idle is None else max(round(1000 * validated(_Expiry, {"idle": idle}).idle), 1)


class _Expiry(pydantic.BaseModel, allow_inf_nan=False):
    idle: Seconds = pydantic.Field(gt=0)


class KeyWorker:
    """Takes one key's monitor through one micro-batch."""

    def __init__(self, job: Job, calibration: Rows, serves: bool) -> None:
        self._job, self._calibration, self._serves = job, job.shares(calibration), serves

    def step(self, saved: bytes | None, key: pl.DataFrame, events: pl.DataFrame) -> tuple[pl.DataFrame, Run]:
        """Return the result rows and the new state. If the key fails, its events only count as rejected.

        A state that cannot be resumed stops the query instead, before it has consumed anything.
        """
        run = self._resume(saved)
        try:
            if run.runtime.flow is None and len(own := self._calibration(key)):
                run.calibrate(own)
            return run.step(*self._apart(events)), run
        except TRANSIENT:
            raise
        except Exception as error:
            run = self._resume(saved)
            run.runtime.count_rejected({"key_failed": len(events)})
            return failure(error), run

    def _resume(self, saved: bytes | None) -> Run:
        tree = archive.read(io.BytesIO(saved)) if saved else None
        run = Run(resumed(tree, self._job.options) if tree else Runtime(**self._job.options), 0, Delay())
        if tree:
            run.restore(tree)
        run.runtime.serves = self._serves
        return run

    def _apart(self, events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the predictions and the labels, each in an order that does not depend on how they came."""
        header = self._job.header
        events = events.sort(*self._job.order, *header.ids(), pl.lit(events.hash_rows()), nulls_last=True)
        outputs = [*header.outputs().values(), *filter(None, map(header.role, _OUTPUTS))]
        lone = events.select(outputs).select(pl.all_horizontal(pl.all().is_null())).to_series()
        lone &= events[header.require("label")].is_not_null()
        labels = events.filter(lone)
        if (stamp := header.role("label_timestamp")) is not None:
            times = (cells.times(labels[name]) for name in (stamp, header.require("timestamp")))
            known, sent = (pl.Series(each.values, nan_to_null=True) for each in times)
            labels = labels.with_columns(known.fill_null(sent).alias(stamp))
        return events.filter(~lone), labels
