"""What a replay and a stream have in common: their keys, their options and the shape of their results."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import polars as pl
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from cpmon.config import Config, configure
from cpmon.errors import CpmonError, InputError
from cpmon.inputs import cells
from cpmon.inputs.columns import Header
from cpmon.inputs.tables import to_frame
from cpmon.replays import Replayer

ERROR = pa.field("error", pa.string())
"""The last column of every result. It is null, except in the row that reports a key's failure."""
SAMPLE = 100
TRANSIENT = (MemoryError, OSError, EOFError, pa.ArrowException)
"""Faults of the task rather than of a key. They are left to Spark's retries."""
_LOCAL = {
    "state": "cpmon.spark.stream keeps state between runs",
    "out": "write the frame that is returned",
    "keep_rows": "cpmon.spark.summaries returns no rows",
    "progress": "Spark shows its own",
}

Names = str | Sequence[str]


class Job:
    """The part of a call that goes to the workers. A key is a frame of one row."""

    def __init__(self, frame: DataFrame, by: Names, order: Names, options: dict[str, Any]) -> None:
        if not isinstance(frame, DataFrame):
            kind = type(frame)
            raise InputError(f"give a Spark frame, not a {kind.__module__}.{kind.__name__}; see cpmon.replay")
        if refused := [name for name in _LOCAL if name in options]:
            raise InputError(f"{refused[0]}= has no meaning on Spark; {_LOCAL[refused[0]]}")
        self.options = options
        self.config = configure(
            {name: options[name] for name in options.keys() & Config.model_fields.keys() - {"warmup"}}
        )
        self.schema = schema_of(frame)
        self.header = Header(frame.columns, self.config)
        self.by, self.order = self._find(by, "by"), self._find(order, "order")
        if not self.by:
            raise InputError("by= must name at least one column; its values are monitored apart")
        self.keys = pa.schema([self.schema.field(name).with_nullable(True) for name in self.by])
        if nested := [field.name for field in self.keys if pa.types.is_nested(field.type)]:
            raise InputError(f"the key {nested[0]!r} is nested; select its parts as columns, and name those")

    def _find(self, names: Names, option: str) -> list[str]:
        found = {name: self.header.find(name) for name in ([names] if isinstance(names, str) else names)}
        if missing := [name for name, column in found.items() if column is None]:
            raise InputError(f"no column {missing[0]!r}, which {option}= names; {self.header.listing()}")
        return [*dict.fromkeys(filter(None, found.values()))]

    def keys_in(self, columns: Iterable[str]) -> list[str]:
        """Return how other rows spell the key's columns, or nothing if they lack one."""
        found = [*filter(None, map(Header(columns, self.config).find, self.by))]
        return found if len(found) == len(self.by) else []

    def name(self, key: pl.DataFrame) -> str:
        """Return the name of a key's monitor, as in `eta|berlin`. A `name` among the options comes first."""
        parts = ["(null)" if text is None else text for text in _texts(key)]
        return "|".join([*filter(None, [self.options.get("name")]), *parts])

    def shares(self, rows: Any) -> Callable[[pl.DataFrame], pl.DataFrame]:
        """Return what gives a key its share of some rows, which is all of them if they name no key."""
        frame = local(rows)
        if not (names := self.keys_in(frame.columns)):
            return lambda _: frame
        parts = {_texts(part[:1].select(names)): part for part in frame.partition_by(names)}
        nothing = frame.clear()
        return lambda key: parts.get(_texts(key), nothing)

    def results(self, frame: DataFrame, **options: Any) -> pa.Schema:
        """Return the result columns, or refuse options and columns that no key could run on.

        The frame's schema mostly shows them. Only lists, JSON and loggers' records need a look at some rows.
        """
        found = self._on_worker(frame, self.schema.empty_table(), options)
        if isinstance(found, InputError) and not frame.isStreaming:
            found = self._on_worker(frame, frame.limit(SAMPLE).toArrow(), options)
        if isinstance(found, CpmonError):
            raise found
        echoed = self.header.known()
        return pa.schema([field for field in found if field.name not in self.by or field.name not in echoed])

    def _on_worker(self, frame: DataFrame, sample: pa.Table, options: dict[str, Any]) -> Any:
        """Try the options where the plugins are installed, which the driver need not be."""

        def attempt(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            list(batches)  # Spark keeps a worker only if it has read its input.
            try:
                found = arrow(Replayer(**options).columns(pl.DataFrame(sample))).schema
            except CpmonError as error:
                found = error
            yield pa.record_batch({"found": [pickle.dumps(found)]})

        task = frame.sparkSession.range(1, numPartitions=1).mapInArrow(attempt, "found binary")
        return pickle.loads(task.collect()[0].found)

    def output(self, fields: Iterable[pa.Field]) -> StructType:
        """Return the schema of the key, these columns and the error."""
        fields = [*fields, ERROR]
        if taken := [field.name for field in fields if field.name.casefold() in map(str.casefold, self.by)]:
            raise InputError(f"the key {taken[0]!r} has the name of a result column; rename it")
        return from_arrow_schema(pa.schema([*self.keys, *fields]), prefer_timestamp_ntz=True)


def schema_of(frame: DataFrame, columns: StructType | None = None) -> pa.Schema:
    """Return the Arrow types in which Spark takes and gives a frame's columns, or these. Times are in UTC."""
    return frame.sparkSession.createDataFrame([], columns or frame.schema).limit(0).toArrow().schema


def local(rows: Any) -> pl.DataFrame:
    """Return a Spark frame, or rows of any kind that cpmon takes, as a frame on the driver."""
    if isinstance(rows, str | os.PathLike):
        raise InputError(f"workers may not see the file {rows}; read it with spark.read, and give the frame")
    return pl.DataFrame(rows.toArrow()) if isinstance(rows, DataFrame) else to_frame(rows)


def keyed(rows: pl.DataFrame, key: pl.DataFrame, schema: pa.Schema) -> pa.Table:
    """Return a key's rows in the schema of the output, with nulls for the columns that they lack."""
    table = arrow(rows.with_columns(part.new_from_index(0, len(rows)) for part in key))
    columns = [table[name] if name in table.schema.names else pa.nulls(len(rows)) for name in schema.names]
    return pa.table(columns, schema.names).cast(schema)


def failure(error: Exception) -> pl.DataFrame:
    """Return the row that reports a key's failure."""
    return pl.DataFrame({ERROR.name: [str(error) if isinstance(error, CpmonError) else repr(error)]})


def _texts(key: pl.DataFrame) -> tuple[str | None, ...]:
    return tuple(cells.texts(part)[0] for part in key)


def arrow(rows: pl.DataFrame) -> pa.Table:
    return rows.to_arrow(compat_level=pl.CompatLevel.oldest())


def quoted(name: str) -> str:
    """Return a column's name so that Spark takes no dot in it for a path."""
    return "`" + name.replace("`", "``") + "`"
