"""The rows in the body of a request or a response, in the shapes that model servers use."""

import csv
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

_LISTS = ("instances", "predictions", "dataframe_records", "inputs", "outputs")


def parse_body(body: Any) -> Any:
    """Parse a body that is JSON, with NaN and Infinity, or CSV. One that is parsed already stays as it is.

    >>> parse_body('{"upper": Infinity}'), parse_body("1.5,a\\n2,b\\n")
    ({'upper': inf}, [['1.5', 'a'], ['2', 'b']])
    """
    if not isinstance(body, str | bytes):
        return body
    text = (body if isinstance(body, str) else body.decode()).strip()
    if text.startswith(("{", "[")):
        try:
            return from_json(text)
        except ValueError as error:
            raise ValueError(f"its body is not JSON: {error}") from None
    return [row for row in csv.reader(text.splitlines(), skipinitialspace=True) if row]


def rows_of(body: Any) -> list[Any]:
    """Return a value for each row of a body, or raise ValueError.

    It reads the V1 and V2 inference protocols, TensorFlow Serving's and MLflow's bodies, bare JSON and CSV.

    >>> rows_of({"outputs": [{"name": "band", "shape": [2, 2], "data": [2, 4, 6, 8]}]})
    [{'band': [2, 4]}, {'band': [6, 8]}]
    >>> rows_of('{"dataframe_split": {"columns": ["a", "b"], "data": [[1, 2]]}}')
    [{'a': 1, 'b': 2}]
    """
    body = parse_body(body)
    if isinstance(body, list):
        return body if all(isinstance(row, list | dict) for row in body) else [body]
    if not isinstance(body, dict):
        return [body]
    table = body.get("dataframe_split", body)
    if isinstance(table.get("data"), list) and ("columns" in table or table is not body):
        return [named(table["columns"], row) if "columns" in table else row for row in table["data"]]

    key = next((key for key in _LISTS if isinstance(body.get(key), list | dict)), None)
    if key is None:
        return [body]
    listed = body[key]
    if isinstance(listed, dict):
        return by_row(listed) or [listed]
    if key in ("inputs", "outputs") and listed and all(map(_is_tensor, listed)):
        return _tensors(listed)
    if key == "predictions":
        # Lists beside the predictions, such as their probabilities, belong to the same rows.
        beside = {name: each for name, each in body.items() if name != key and _has_length(each, len(listed))}
        if beside:
            return [as_fields(row) | more for row, more in zip(listed, by_row(beside) or (), strict=True)]
    return list(listed)


def as_fields(output: Any) -> dict[str, Any]:
    """Return a row of outputs as a dict. One that has no name is called `output`."""
    return output if isinstance(output, dict) else {"output": output}


def by_row(columns: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Turn lists of one length into rows. Return None if the values are anything else."""
    first = next(iter(columns.values()), None)
    if not (isinstance(first, list) and all(_has_length(each, len(first)) for each in columns.values())):
        return None
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _has_length(value: Any, length: int) -> bool:
    return isinstance(value, list) and len(value) == length


def named(columns: Sequence[Any], row: list[Any]) -> dict[str, Any]:
    if len(columns) != len(row):
        raise ValueError(f"a row has {len(row)} values for {len(columns)} columns")
    return dict(zip(map(str, columns), row, strict=True))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and "name" in value and ("shape" in value or "datatype" in value)


def _tensors(tensors: list[dict[str, Any]]) -> list[Any]:
    columns = {str(tensor["name"]): _tensor(tensor) for tensor in tensors}
    if (rows := by_row(columns)) is None:
        counts = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise ValueError(f"the tensors differ in their number of rows: {counts}")
    return rows


def _tensor(tensor: dict[str, Any]) -> list[Any]:
    """Return a tensor's values by row. Its first dimension counts the rows."""
    if "data" not in tensor:
        raise ValueError(f"the tensor {tensor['name']!r} has no data; binary tensors are not read")
    values = list(_leaves(tensor["data"]))
    shape = tensor.get("shape") or [len(values)]
    whole = len(shape) <= 32 and all(type(size) is int and 0 < size <= len(values) for size in shape)
    if not whole or math.prod(shape) != len(values):
        raise ValueError(f"the tensor {tensor['name']!r} has {len(values)} values, but the shape {shape}")
    width = len(values) // shape[0]
    return values if width == 1 else [values[start : start + width] for start in range(0, len(values), width)]


def _leaves(value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, list):
            yield from _leaves(item)
        else:
            yield item
