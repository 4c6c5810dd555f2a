"""The folder in which a batch job's monitor lives between runs.

`state.npz` holds the monitor and the labels not yet due. Each run adds a fingerprint of every row and label that
it took, and the result rows, so that whatever comes again counts once and gets its first answer.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from cpmon.engine.events import GROUP, KEY, KIND, LABEL, LABEL_TIME, VERSION
from cpmon.engine.jit import Array, Bools, Floats, kernel
from cpmon.engine.keys import digest, mix
from cpmon.errors import InputError
from cpmon.inputs.layout import Layout
from cpmon.state import archive

FINGERPRINT = "cpmon fingerprint"


@kernel
def _digests(events: Floats, chained: bool) -> Array:
    digests, previous = np.empty(len(events), np.uint64), np.uint64(0)
    for i in range(len(events)):
        content = previous
        for field in range(events.shape[1]):
            content += digest(events[i, field], field)
        digests[i] = mix(content)
        previous = digests[i] if chained else previous
    return digests


def row_prints(fields: Floats, layout: Layout, named: bool) -> Array:
    """Return a fingerprint of each prediction. A row without an id is known by all the rows up to it."""
    skipped = {KIND, LABEL, LABEL_TIME, *layout.derived} | (set() if named else {KEY, KEY + 1})
    return _digests(
        fields[[field for field in range(len(fields)) if field not in skipped]].T.copy(), not named
    )


def label_prints(fields: Floats) -> Array:
    return _digests(fields[[KEY, KEY + 1, GROUP, VERSION, LABEL]].T.copy(), False)


class Folder:
    """A state folder, held by one process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.saved: dict[str, Any] | None = None
        if (path / "state.npz").exists():
            self.saved = archive.read(path / "state.npz")
        self._runs: int = self.saved["runs"] if self.saved else 0

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator["Folder"]:
        (path / "runs").mkdir(parents=True, exist_ok=True)
        # SQLite's lock is portable, and ends with the process.
        with contextlib.closing(sqlite3.connect(path / "lock", timeout=0)) as lock:
            try:
                lock.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                raise InputError(
                    f"{path} is in use by another replay ({error}); wait for it to end"
                ) from error
            yield cls(path)

    def _earlier(self, kind: str, prints: Array) -> pl.DataFrame | None:
        """Return what earlier runs kept under these fingerprints. A file that was deleted is passed over."""
        paths = (self._path / "runs" / f"{run}.{kind}.parquet" for run in range(self._runs))
        scans = [pl.scan_parquet(path, glob=False) for path in paths if path.exists()]
        wanted = pl.LazyFrame({FINGERPRINT: prints})
        return (
            pl.concat(scans, how="diagonal_relaxed")
            .join(wanted, FINGERPRINT, "semi")
            .collect(engine="streaming")
            if scans
            else None
        )

    def seen(self, prints: Array) -> Bools:
        found = self._earlier("seen", prints)
        return (
            np.zeros(len(prints), np.bool_)
            if found is None
            else np.isin(prints, found[FINGERPRINT].to_numpy())
        )

    def results(self, prints: Array) -> pl.DataFrame | None:
        """Return the result rows that were issued under these fingerprints."""
        return self._earlier("rows", prints)

    def save(self, tree: dict[str, Any], prints: Array, rows: pl.DataFrame) -> None:
        """Add a run. It counts only once the state, which is written last, has been replaced."""
        if len(prints):
            pl.DataFrame({FINGERPRINT: prints}).write_parquet(
                self._path / "runs" / f"{self._runs}.seen.parquet"
            )
            rows.write_parquet(self._path / "runs" / f"{self._runs}.rows.parquet")
        archive.write(self._path / "state.npz", tree | {"runs": self._runs + (len(prints) > 0)})
