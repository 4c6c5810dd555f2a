"""Carries rows through pandas unharmed, since Spark's operator for keyed state speaks nothing else.

pandas rounds long integers beside a null, shifts times to the session's zone, and takes null for NaN. So only
floats and bytes travel as they are, and the other columns as text.
"""

from collections.abc import Collection, Iterable
from typing import Any

import pandas as pd
import polars as pl
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from cpmon.spark.job import quoted


def packed(frame: DataFrame, schema: pa.Schema, exact: Collection[str | None]) -> DataFrame:
    """Return the frame as it travels, its columns named by their place. NaN survives in those `exact`."""
    columns = [_packed(field, field.name in exact) for field in schema]
    return frame.select([column.alias(f"column_{place}") for place, column in enumerate(columns)])


def _packed(field: pa.Field, exact: bool) -> Column:
    column = sql.col(quoted(field.name))
    if pa.types.is_binary(field.type) or (pa.types.is_floating(field.type) and not exact):
        return column
    if pa.types.is_nested(field.type):
        return sql.to_json(column)
    if getattr(field.type, "tz", None):
        return sql.date_format(column, "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX")
    return column.cast("string")


def unpacked(columns: Iterable[Any], schema: pa.Schema) -> pl.DataFrame:
    """Return the columns that have travelled in their own types. Lists stay JSON, which cpmon reads."""
    arrays = [pa.array(column, from_pandas=True) for column in columns]
    typed = [
        array.cast(pa.string() if pa.types.is_nested(kind) or pa.types.is_null(kind) else kind)
        for array, kind in zip(arrays, schema.types, strict=True)
    ]
    return pl.DataFrame(pa.table(typed, schema.names))


def for_spark(table: pa.Table) -> pd.DataFrame:
    """Return results with their integers as objects, which Spark can pad with nulls without rounding them."""
    return table.to_pandas(integer_object_nulls=True)
