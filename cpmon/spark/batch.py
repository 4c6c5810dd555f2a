"""Replays each key of a Spark frame. Spark sorts the rows, on disk if need be, and they pass in chunks."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import polars as pl
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from cpmon.errors import InputError
from cpmon.inputs.columns import Header
from cpmon.replays import Replayer
from cpmon.replays.replayer import chunks
from cpmon.replays.run import OutOfOrder
from cpmon.spark.job import TRANSIENT, Job, Names, arrow, failure, keyed, local, quoted, schema_of
from cpmon.spark.shuffle import Pieces, shuffled

FIGURES = pa.schema(
    {
        **dict.fromkeys(("verdict", "served", "regime", "method"), pa.string()),
        **dict.fromkeys(("coverage", "mean_size", "infinite"), pa.float64()),
        **dict.fromkeys(("predictions", "labelled", "pending", "rejected"), pa.int64()),
        "summary": pa.string(),
    }
)
"""The keys of a summary that get a column, and the whole of it as JSON."""
_BATCH = 10_000


def replay(frame: DataFrame, by: Names = "model", *, order: Names = (), **options: Any) -> DataFrame:
    """Run `cpmon.replay` with these options on each key. Returns the key, the result columns and `error`.

    `by` names the key's column, or several. Rows count in the order of their timestamps, then of the columns
    that `order` names, then of their ids. `labels` and `calibration` may be Spark frames. A key that fails
    ends with a row whose `error` says why, and the others finish.
    """
    return _run(frame, by, order, options, summarise=False)


def summaries(frame: DataFrame, by: Names = "model", *, order: Names = (), **options: Any) -> DataFrame:
    """As `replay`, but return one row for each key: its main figures, its `summary` as JSON, and `error`."""
    return _run(frame, by, order, options, summarise=True)


def _run(frame: DataFrame, by: Names, order: Names, options: dict[str, Any], summarise: bool) -> DataFrame:
    labels, calibration = options.pop("labels", None), options.pop("calibration", None)
    job = Job(frame, by, order, options)
    if frame.isStreaming:
        raise InputError("the frame is a stream; use cpmon.spark.stream")
    if not (job.order or job.header.role("timestamp")):
        raise InputError(
            f"a Spark frame's rows have no order, and there is no column {job.config.timestamp!r}; "
            f"{job.header.listing()}. Name the time with timestamp=, or columns to sort by with order="
        )
    if options.get("warmup") and calibration is not None:
        raise InputError("give either a warm-up or calibration rows, not both")
    results = job.results(frame, **options, labels=None if labels is None else pl.DataFrame())
    output = job.output(FIGURES if summarise else results)
    schema = schema_of(frame, output)

    sources, shared = {}, None
    if isinstance(calibration, DataFrame) and job.keys_in(calibration.columns):
        sources["calibration"] = calibration
    elif calibration is not None:
        shared = job.shares(calibration)
    if labels is not None:
        sources["labels"] = _labels(job, frame, labels)
    beside = list(sources)

    def replay_key(key: pl.DataFrame, pieces: Pieces) -> Iterator[pl.DataFrame]:
        given, log = _apart(pieces, beside)
        if shared is not None:
            given["calibration"] = shared(key)
        replayer = Replayer(**job.options, **given)
        # Each part is read by itself, so parts must not follow Arrow's batches.
        for rows in replayer.rows(part for part, _ in chunks(log)):
            if not summarise:
                yield rows
        if summarise:
            summary = replayer.summary() | {"name": job.name(key)}
            summary["summary"] = json.dumps(summary)
            yield pl.DataFrame({name: [summary[name]] for name in FIGURES.names})

    rows, keys = shuffled(job, sources | {"log": frame})

    def work(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for key, pieces in keys(batches):
            for found in _reported(replay_key(key, pieces)):
                yield from keyed(found, key, schema).to_batches(_BATCH)

    return rows.mapInArrow(work, output)


def _labels(job: Job, log: DataFrame, labels: Any) -> DataFrame:
    """Return the labels with their key. One that names none goes to each key that has its id."""
    if not isinstance(labels, DataFrame):
        labels = log.sparkSession.createDataFrame(arrow(local(labels)))
    if job.keys_in(labels.columns):
        return labels
    purpose = "it joins a label to its prediction"
    theirs, ours = Header(labels.columns, job.config).ids(purpose), job.header.ids(purpose)
    if (time := job.header.role("timestamp")) in ours and len(ours) > 1:
        place = ours.index(time)
        if log.schema[time].dataType != labels.schema[theirs[place]].dataType:
            # Spark would spell the times differently, so it is left to each key to compare them.
            del theirs[place], ours[place]
    owners = log.select(
        sql.struct(*map(quoted, job.by)).alias("cpmon key"), _text(ours).alias("cpmon id")
    ).distinct()
    others = [quoted(name) for name in labels.columns if name.casefold() not in map(str.casefold, job.by)]
    joined = labels.withColumn("cpmon id", _text(theirs)).join(owners, "cpmon id")
    return joined.select("`cpmon key`.*", *others)


def _text(names: list[str]) -> Column:
    return sql.array(*(sql.trim(sql.col(quoted(name)).cast("string")) for name in names))


def _apart(pieces: Pieces, beside: list[str]) -> tuple[dict[str, Any], Iterator[pl.DataFrame]]:
    """Return the sources that come before a key's log, each whole, and the log, which is still unread."""
    gathered: dict[str, list[pl.DataFrame]] = {source: [] for source in beside}
    log = []
    for source, rows in pieces:
        if source not in gathered:
            log.append(rows)
            break
        gathered[source].append(rows)
    given = {source: pl.concat(parts) if parts else pl.DataFrame() for source, parts in gathered.items()}
    return given, chain(log, (rows for _, rows in pieces))


def _reported(results: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Turn a key's failure into its last row."""
    try:
        yield from results
    except OutOfOrder:
        yield failure(InputError("Spark's order is not that of the times; cast them to a timestamp"))
    except TRANSIENT:
        raise
    except Exception as error:
        yield failure(error)
