"""The saved form of a monitor: a NumPy zip of arrays, with one JSON document that says where each belongs."""

import json
import math
import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import polars as pl

from cpmon.engine.jit import read_only
from cpmon.errors import InputError
from cpmon.state import format_1

FORMAT = 2
_CODE = {"$code": True}
Place: TypeAlias = str | os.PathLike[str] | IO[bytes]


def write(place: Place, tree: dict[str, Any]) -> None:
    """Write a tree of arrays and JSON values. A file is replaced whole or not at all."""
    arrays: dict[str, Any] = {}
    names: dict[int, str] = {}

    def flatten(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            # Versions may share one sample, which is then stored once.
            name = (
                str(len(arrays)) if value.flags.writeable else names.setdefault(id(value), str(len(arrays)))
            )
            arrays[name] = value
            return {"$array": name}
        if isinstance(value, dict):
            return {key: flatten(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [flatten(item) for item in value]
        value = value.item() if isinstance(value, np.generic) else value
        return {"$float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value

    document = json.dumps({"format": FORMAT, "monitor": flatten(tree)}, allow_nan=False)
    arrays["document"] = np.frombuffer(document.encode(), np.uint8)
    if not isinstance(place, str | os.PathLike):
        np.savez(place, allow_pickle=False, **arrays)
        return
    path = Path(place)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read(place: Place) -> dict[str, Any]:
    """Read what `write` wrote, in any release, as a tree of today's format. Nothing in the file is ever run."""
    try:
        with np.lib.npyio.NpzFile(place) as arrays:  # type: ignore[arg-type]
            loaded: dict[str, Any] = {}

            def revive(value: dict[str, Any]) -> Any:
                if "$array" in value:
                    if (name := value["$array"]) in loaded:
                        return read_only(loaded[name])
                    return loaded.setdefault(name, arrays[name])
                return float(value["$float"]) if "$float" in value else value

            document = json.loads(arrays["document"].tobytes(), object_hook=revive)
        version, tree = int(document["format"]), dict(document["monitor"])
    except (
        zipfile.BadZipFile,
        zlib.error,
        ValueError,
        KeyError,
        TypeError,
        EOFError,
        NotImplementedError,
    ) as error:
        raise InputError(f"{place} is damaged, or is not a saved monitor: {error}") from error
    if version > FORMAT:
        raise InputError(f"{place} has format {version}, and this cpmon reads up to {FORMAT}; upgrade cpmon")
    return format_1.migrated(tree) if version == 1 else tree


def storable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _storable(value) for key, value in options.items()}


def with_code(stored: Mapping[str, Any], code: Mapping[str, Any]) -> dict[str, Any]:
    """Return saved options, with the functions put back that could not be saved."""
    if (missing := {key for key, value in stored.items() if value == _CODE}) != set(code):
        wanted = ", ".join(f"{key!r}: ..." for key in sorted(missing))
        raise InputError(f"load takes just the options that were functions, which is options={{{wanted}}}")
    return {**stored, **code}


def _storable(option: Any) -> Any:
    """Return an option as JSON values and arrays, or a mark where it holds code."""
    if isinstance(option, pl.DataFrame):
        option = option.to_dict(as_series=False)
    if isinstance(option, Mapping):
        items = {key: _storable(item) for key, item in option.items()}
        return _CODE if any(item is _CODE for item in items.values()) else items
    if isinstance(option, list | tuple | range):
        values = [_storable(item) for item in option]
        return _CODE if any(item is _CODE for item in values) else values
    if isinstance(option, os.PathLike | Decimal):
        return str(option)
    if isinstance(option, np.ndarray):
        return _storable(option.tolist())
    return option if option is None or isinstance(option, str | int | float | np.generic) else _CODE
