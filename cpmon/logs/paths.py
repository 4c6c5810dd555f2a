"""Finds the files that a path, a folder or a pattern stands for."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cpmon.errors import InputError

# Rotation adds a number or a date to a name, as in data.log.1 or data.log.2026-03-01.
_LOG = re.compile(r"\.(parquet|pq|csv|tsv|jsonl?|ndjson|log)([.-]\d[\d_.-]*)?(\.gz)?$", re.IGNORECASE)


def expand(place: str | os.PathLike[str]) -> list[Path]:
    """Return the files in the order of their names, with 2 before 10. A folder is searched in depth."""
    path = Path(place).expanduser()
    found = [path] if path.exists() else [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    files = {file for each in found for file in (_logs_in(each) if each.is_dir() else [each])}
    return sorted(files, key=_order)


def files_of(source: Any) -> list[Path] | None:
    """Return the files of a path or a list of paths, each once, or None if the source is rows in memory."""
    places = [source] if isinstance(source, str | os.PathLike) else source
    if not (
        isinstance(places, Sequence) and places and all(isinstance(p, str | os.PathLike) for p in places)
    ):
        return None
    files: list[Path] = []
    for place in places:
        if not (found := expand(place)):
            if Path(place).is_dir():
                raise InputError(f"the folder {place} has no Parquet, CSV, JSON Lines or .log file")
            raise InputError(f"there is no file {place}")
        files += found
    if odd := [file for file in files if not file.is_file()]:
        raise InputError(f"{odd[0]} is not a regular file; save its rows to one first")
    return list(dict.fromkeys(files))


def _logs_in(folder: Path) -> list[Path]:
    """Names that start with a dot or an underscore are drafts and bookkeeping, such as Spark's _SUCCESS."""
    if (folder / "_delta_log").is_dir():
        raise InputError(
            f"{folder} is a Delta table, whose files may hold deleted rows; export it as plain Parquet"
        )
    return [
        file
        for file in folder.rglob("*")
        if _LOG.search(file.name)
        and not any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
        and file.is_file()
    ]


def _order(path: Path) -> tuple[list[Any], list[Any]]:
    """A log comes after those that were rotated out of it, of which app.log.2 is older than app.log.1."""
    if not (rotated := re.fullmatch(r"(.*\.log)[.-]([0-9][0-9_.-]*?)(\.gz)?", str(path))):
        return _natural(str(path)), [1]
    name, age = rotated.group(1, 2)
    return _natural(name), [0, -int(age) if age.isdigit() and len(age) < 4 else 0, age]


def _natural(name: str) -> list[Any]:
    parts = re.split("([0-9]+)", name)
    return [(int(part), part) if place % 2 else part for place, part in enumerate(parts)]
