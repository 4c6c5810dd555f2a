"""Brings each key's rows to one task, in order, from several frames whose columns differ."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from itertools import groupby
from typing import TypeAlias

import polars as pl
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from cpmon.inputs.columns import Header
from cpmon.spark.job import Job, schema_of

Pieces: TypeAlias = Iterator[tuple[str, pl.DataFrame]]
"""One key's rows, each piece with the name of its source."""
Keys: TypeAlias = Callable[[Iterable[pa.RecordBatch]], Iterator[tuple[pl.DataFrame, Pieces]]]


def shuffled(job: Job, sources: Mapping[str, DataFrame]) -> tuple[DataFrame, Keys]:
    """Return the sources as one frame, sorted by key, source and time, and what parts a task's batches again.

    Columns go by their place meanwhile, so that no two sources need agree on a type. The last source sets the
    type of the key.
    """
    keys = [f"key_{place}" for place in range(len(job.by))]
    kinds = [[*sources.values()][-1].schema[name].dataType for name in job.by]
    names: list[tuple[str, dict[str, str]]] = []
    frames, order = [], []
    for number, (source, frame) in enumerate(sources.items()):
        inner = {name: f"column_{number}_{place}" for place, name in enumerate(frame.columns)}
        own = job.keys_in(frame.columns)
        frame = frame.toDF(*inner.values())
        frames.append(
            frame.select(
                *(
                    sql.col(inner[name]).try_cast(kind).alias(key)
                    for name, kind, key in zip(own, kinds, keys, strict=True)
                ),
                *(inner[name] for name in inner if name not in own),
                sql.lit(number).cast("byte").alias("source"),
            )
        )
        inner |= dict(zip(own, keys, strict=True))
        names.append((source, {alias: name for name, alias in inner.items()}))
        order += _order(job, frames[-1], inner)

    union = reduce(lambda one, other: one.unionByName(other, allowMissingColumns=True), frames)
    schema = schema_of(union)

    def pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[pl.DataFrame, str, pl.DataFrame]]:
        for batch in batches:
            # The cast names UTC in place of the session's zone, which Polars may not know.
            rows, start = pl.DataFrame(batch.cast(schema)), 0
            for length in rows.select(*keys, "source").to_struct().rle().struct.field("len"):
                piece, start = rows.slice(start, length), start + length
                source, columns = names[piece["source"][0]]
                key = pl.DataFrame({name: piece[alias][:1] for name, alias in zip(job.by, keys, strict=True)})
                yield key, source, pl.DataFrame({name: piece[alias] for alias, name in columns.items()})

    def by_key(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[pl.DataFrame, Pieces]]:
        for key, group in groupby(pieces(batches), lambda piece: _Key(piece[0])):
            yield key.frame, (piece[1:] for piece in group)

    return union.repartition(*keys).sortWithinPartitions(*keys, "source", *order), by_key


def _order(job: Job, frame: DataFrame, inner: Mapping[str, str]) -> list[Column]:
    """Return what one source is sorted by. A hash settles the last ties, so that a retry agrees."""
    header = Header(inner, job.config)
    names = [header.role("timestamp"), *map(header.find, (*job.order, *job.config.id))]
    hashed = [
        field.name
        for field in frame.schema
        if not any(word in field.dataType.simpleString() for word in ("map<", "variant"))
    ]
    return [*(sql.asc_nulls_last(inner[name]) for name in names if name), sql.xxhash64(*hashed)]


class _Key:
    """A key that equals itself even if it is NaN, as it does to Spark."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.frame.equals(other.frame)
