"""The state folder: a journal of whole batches in SQLite, and each monitor's latest snapshot beside it.

A monitor is its snapshot followed by its journal. A new snapshot is a new file, which counts from the
transaction that empties the journal; so a crash at any moment leaves one whole version.
"""

import contextlib
import json
import logging
import os
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from cpmon.service.problems import StateError, Unavailable

FORMAT = 2
"""A folder of format 1 takes this number with its first write, after which release 0.1.0 refuses it."""
APPLICATION = int.from_bytes(b"cpmn")
REPLY_BYTES = 32 * 2**20
"""Replies to batches with a key are kept until this many bytes of later ones have come."""

_SCHEMA = f"""
BEGIN;
CREATE TABLE monitors (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, settings TEXT NOT NULL,
    snapshot INTEGER NOT NULL DEFAULT 0);
CREATE TABLE journal (
    number INTEGER PRIMARY KEY AUTOINCREMENT, monitor INTEGER NOT NULL, checksum INTEGER NOT NULL,
    kind TEXT NOT NULL, arrived REAL NOT NULL, encoding TEXT NOT NULL,
    rows BLOB NOT NULL, tape BLOB NOT NULL);
CREATE INDEX journal_by_monitor ON journal (monitor);
CREATE TABLE replies (
    position INTEGER PRIMARY KEY, monitor INTEGER NOT NULL, key TEXT NOT NULL, request INTEGER NOT NULL,
    body BLOB NOT NULL, UNIQUE (monitor, key));
CREATE TABLE positions (source TEXT PRIMARY KEY, position BLOB NOT NULL);
CREATE TABLE probe (bytes BLOB NOT NULL);
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
log = logging.getLogger("cpmon.service")


class Entry(NamedTuple):
    """One call in the journal."""

    kind: str
    arrived: float
    encoding: str
    rows: bytes
    answers: bytes
    """The answers that the call issued."""

    def checksum(self) -> int:
        """SQLite checks its own structure, but not what it holds."""
        head = f"{self.kind} {self.arrived:.6f} {self.encoding}".encode()
        return zlib.crc32(self.rows, zlib.crc32(self.answers, zlib.crc32(head)))


class Reply(NamedTuple):
    request: int
    """A checksum of the batch that got this reply."""
    body: bytes


class Saved(NamedTuple):
    """Where a monitor's state is. Files are named by number, never by what a user chose."""

    id: int
    settings: dict[str, Any]
    snapshot: int
    """The number of its snapshot, or 0 for none."""


class Store:
    """The folder of one service. It is only read until `open_for_writing`. Threads may share it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "state.sqlite"
        self._mark = folder / "last-entry"
        """Holds the number of the last entry, since SQLite takes a harmed log for a short one."""
        self.writable = True
        """Whether the latest write succeeded."""
        self._lock = threading.RLock()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo, self._reading():
            self._claim = undo.enter_context(contextlib.closing(_connect(folder / "lock", "rwc")))
            # The system drops this lock when its process ends, however that happens.
            self._claim.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            if not self._path.exists():
                self._create()
            self._db = undo.enter_context(contextlib.closing(_connect(self._path, "ro")))
            self._check()
            undo.pop_all()

    def _create(self) -> None:
        if self._mark.exists() or any(self.folder.glob("monitor-*.npz")):
            raise self._damaged("state.sqlite is missing")
        draft = self.folder / "draft.sqlite"
        draft.unlink(missing_ok=True)
        with contextlib.closing(_connect(draft, "rwc")) as db:
            db.executescript(f"{_SCHEMA} PRAGMA journal_mode = WAL;")
        draft.replace(self._path)
        sync_folder(self.folder)
        sync_folder(self.folder.resolve().parent)

    def _check(self) -> None:
        application, version, soundness = (
            self._db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "quick_check(1)")
        )
        if application != APPLICATION:
            raise self._damaged("state.sqlite is not a database of cpmon's")
        if version > FORMAT:
            raise StateError(
                f"{self.folder} has format {version}, and this cpmon reads up to {FORMAT}; "
                "upgrade cpmon. Nothing was changed"
            )
        self._outdated: bool = version < FORMAT
        if soundness != "ok":
            raise self._damaged(soundness)
        query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'journal'"
        written = int.from_bytes(self._mark.read_bytes()[:8]) if self._mark.exists() else 0
        if (lost := written - self._db.execute(query).fetchone()[0]) > 0:
            raise self._damaged(
                f"its last {lost:,} batches are missing; delete {self._mark.name} to accept that"
            )

    def open_for_writing(self) -> None:
        """Call this once all is read and found good. It clears away what a crash left half done."""
        self._db.close()
        self._db = _connect(self._path, "rw")
        self._db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = OFF")
        self._mark.touch()
        current = {self.snapshot_of(saved) for saved in self.monitors().values()}
        for path in set(self.folder.glob("monitor-*.npz")) - current:
            path.unlink()

    def close(self) -> None:
        with self._lock:
            self._db.close()
            self._claim.close()

    def monitors(self) -> dict[str, Saved]:
        with self._reading():
            rows = self._db.execute("SELECT name, id, settings, snapshot FROM monitors").fetchall()
            return {name: Saved(id, json.loads(settings), snapshot) for name, id, settings, snapshot in rows}

    def positions(self) -> dict[str, bytes]:
        """Return how far each source had read at its last stored batch."""
        with self._reading():
            return dict(self._db.execute("SELECT source, position FROM positions").fetchall())

    def snapshot_of(self, saved: Saved) -> Path:
        return self.folder / f"monitor-{saved.id}-{saved.snapshot}.npz"

    def journal(self, saved: Saved) -> Iterator[Entry]:
        """Yield the calls since the snapshot, reading one at a time."""
        query = "SELECT number, checksum, kind, arrived, encoding, rows, tape FROM journal"
        query, number = f"{query} WHERE monitor = ? AND number > ? ORDER BY number LIMIT 1", 0
        while True:
            with self._reading():
                if (row := self._db.execute(query, (saved.id, number)).fetchone()) is None:
                    return
                number, checksum, entry = row[0], row[1], Entry(*row[2:])
                if entry.checksum() != checksum:
                    raise StateError(f"entry {number} of the journal in {self._path} is damaged")
            yield entry

    def reply(self, saved: Saved, key: str) -> Reply | None:
        query = "SELECT request, body FROM replies WHERE monitor = ? AND key = ?"
        with self._reading():
            row = self._db.execute(query, (saved.id, key)).fetchone()
        return Reply(*row) if row else None

    def commit(
        self,
        monitor: Saved | tuple[str, dict[str, Any]],
        entries: Sequence[Entry],
        replies: Mapping[str, Reply],
        positions: Mapping[str, bytes | None],
    ) -> Saved:
        """Make calls durable, all or none. A new monitor is given by its name and settings."""
        with self._writing() as db:
            if not isinstance(monitor, Saved):
                name, settings = monitor
                query = "INSERT INTO monitors (name, settings) VALUES (?, ?)"
                monitor = Saved(db.execute(query, (name, _text(settings))).lastrowid or 0, settings, 0)
            db.executemany(
                "INSERT INTO journal VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
                [(monitor.id, entry.checksum(), *entry) for entry in entries],
            )
            number = db.execute("SELECT last_insert_rowid()").fetchone()[0]
            for key, reply in replies.items():
                last = db.execute("SELECT max(position) FROM replies").fetchone()[0] or 0
                position = last + len(reply.body) + 2 * len(key) + 64
                db.execute("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", (position, monitor.id, key, *reply))
                db.execute("DELETE FROM replies WHERE position < ?", (last - REPLY_BYTES,))
            for source, place in positions.items():
                db.execute("DELETE FROM positions WHERE source = ?", (source,))
                if place is not None:
                    db.execute("INSERT INTO positions VALUES (?, ?)", (source, place))
        # Written after the commit, the mark may lag and is never ahead. So it needs neither lock nor sync.
        with contextlib.suppress(OSError), self._mark.open("r+b", buffering=0) as mark:
            mark.write(number.to_bytes(8))
        return monitor

    def draft(self, after: Saved, write: Callable[[Any], None]) -> int:
        """Have `write` fill a new snapshot, and return the number of the last entry that it holds."""
        with self._snapshot(after, "wb") as file:
            write(file)
        with self._reading():
            return int(self._db.execute("SELECT coalesce(max(number), 0) FROM journal").fetchone()[0])

    def sync(self, after: Saved) -> None:
        with self._snapshot(after, "r+b") as file:
            os.fsync(file.fileno())
            sync_folder(self.folder)

    def adopt(self, after: Saved, last: int) -> None:
        """Put a synced snapshot in the place of the monitor's journal, up to the entry `last`."""
        with self._writing() as db:
            query = "UPDATE monitors SET settings = ?, snapshot = ? WHERE id = ?"
            db.execute(query, (_text(after.settings), after.snapshot, after.id))
            db.execute("DELETE FROM journal WHERE monitor = ? AND number <= ?", (after.id, last))

    @contextlib.contextmanager
    def _snapshot(self, after: Saved, mode: str) -> Iterator[IO[bytes]]:
        try:
            with self.snapshot_of(after).open(mode) as file:
                yield file
        except OSError as error:
            self.snapshot_of(after).unlink(missing_ok=True)
            raise Unavailable(f"a snapshot cannot be written: {error.strerror}") from error

    def delete(self, saved: Saved) -> None:
        with self._writing() as db:
            for table, column in ("journal", "monitor"), ("replies", "monitor"), ("monitors", "id"):
                db.execute(f"DELETE FROM {table} WHERE {column} = ?", (saved.id,))
        self.snapshot_of(saved).unlink(missing_ok=True)

    def probe(self, size: int) -> None:
        """After a failed write, see whether so many bytes fit, before a monitor takes rows in vain."""
        if not self.writable:
            with self._writing() as db:
                db.execute("INSERT INTO probe VALUES (zeroblob(?))", (size + 2**18,))
            with self._writing() as db:
                db.execute("DELETE FROM probe")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    if self._outdated:
                        self._db.execute(f"PRAGMA user_version = {FORMAT}")
                    yield self._db
            except sqlite3.Error as error:
                if self.writable:
                    log.error("Writes to %s fail, and get 503 until that ends: %s", self.folder, error)
                self.writable = False
                raise Unavailable(f"the state cannot be written ({error}); free disk space") from error
            if not self.writable:
                log.warning("Writes to %s succeed again.", self.folder)
            self.writable, self._outdated = True, False

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.Error, ValueError, TypeError) as error:
                code = getattr(error, "sqlite_errorname", "")
                if code.startswith("SQLITE_BUSY"):
                    raise StateError(
                        f"{self.folder} is in use by another process; stop it, or give another --state"
                    ) from None
                if code.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_FULL", "SQLITE_IOERR")):
                    raise StateError(
                        f"{self.folder} cannot be used ({error}); check its permissions and free space"
                    ) from None
                raise self._damaged(str(error)) from None

    def _damaged(self, how: str) -> StateError:
        return StateError(
            f"the state in {self.folder} is damaged ({how}). Nothing was changed: "
            "restore the folder from a backup, or give another --state to start afresh"
        )


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    address = f"{path.resolve().as_uri()}?mode={mode}"
    return sqlite3.connect(address, uri=True, timeout=1, isolation_level=None, check_same_thread=False)


def _text(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, default=str)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a loss of power. Windows has no such call."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
