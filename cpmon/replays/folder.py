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

from cpmon.engine.events import GROUP, KEY, KIND, LABEL, LABEL_TIME, TIME, VERSION, codes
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


def label_prints(fields: Floats, *more: Floats) -> Array:
    return _digests(np.column_stack([*fields[[KEY, KEY + 1, GROUP, VERSION, LABEL]], *more]), False)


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
            else np.isin(prints, found[FINGERPRINT].to_numpy(), kind="sort")
        )

    def new_labels(self, labels: Floats, apart: int, awaited: Floats) -> tuple[Bools, Array]:
        """Return which labels no earlier run has seen, and the fingerprints to keep.

        The first so many were logged `apart`, and `awaited` has the keys of predictions that lack a label. An id that
        comes again may get the same label again, so a label is known by its time too. Release 0.1.0 knew none so.
        """
        times = np.where(np.isnan(labels[TIME]), labels[LABEL_TIME], labels[TIME])
        plain, untimed = label_prints(labels), np.isnan(times)
        prints, beginnings = np.where(untimed, plain, label_prints(labels, times)), ~plain[:apart].cumsum()
        seen, seen_plain, grew = np.split(
            self.seen(np.concatenate([prints, plain, beginnings])), [len(plain), 2 * len(plain)]
        )
        wanted = np.isin(labels[KEY], awaited)
        new = ~seen & (wanted | ~seen_plain)
        if not grew.any():
            # Without a time, an id's only label is new if it is awaited, unless the table extends an earlier one.
            _, which, counts = np.unique(
                labels[KEY, :apart] + codes(labels[GROUP, :apart]), return_inverse=True, return_counts=True
            )
            new[:apart] |= (untimed & wanted)[:apart] & (counts[which] == 1)
        return new, np.concatenate([prints[new], beginnings[-1:][: int(new.any())]])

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
