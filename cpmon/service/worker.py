"""Keeps one monitor and its stored state in step.

Batches wait in a queue and are applied in turns, each of which ends in one transaction. Nobody hears of a
batch, by reply or by summary, before it is on disk. If it cannot get there, the monitor is read back.

A summary may open or close incidents. One that does is journalled too, so that their ids outlast a crash.
"""

import contextlib
import math
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from http import HTTPStatus
from typing import Any

from cpmon.errors import InputError, Result
from cpmon.monitor import Monitor, monitor_of
from cpmon.runtime import Runtime
from cpmon.service import batches
from cpmon.service.batches import Batch
from cpmon.service.problems import Refusal, Unavailable
from cpmon.service.settings import Limits
from cpmon.service.store import Entry, Reply, Saved, Store, log
from cpmon.state import archive

TURN_BYTES = 2**20
"""A turn takes waiting batches until it has this much."""
BACKLOG = 4
"""A monitor's queue holds this many bodies of the largest size."""
FRESH = 0.1
"""Seconds by which the summary of a monitor that is never idle may trail the start of its turn."""
FEW_PARTS = 32
"""With more parts a summary costs more than a request, so a turn makes one only if a reader had to go without."""
REVIEW, REVIEW_OF_MANY = 1.0, 60.0
"""Seconds after which a summary is made anew for a reader although no rows have come: with few parts, and with more."""
IDLE = 1.0
"""Seconds without a turn after which a monitor frees its working memory."""
JOURNAL_SPEED = 32 * 2**20
"""Bytes of journal that count as a second of replay. This bounds the journal's size too."""


class Worker:
    """One monitor of a service. Any thread may call it."""

    def __init__(
        self, name: str, settings: dict[str, Any], saved: Saved | None, store: Store, limits: Limits
    ) -> None:
        self.name, self.settings, self.saved = name, settings, saved
        self.debt = 0.0
        """About how many seconds it would take to replay the journal."""
        self._store, self._limits = store, limits
        self._lock, self._queue_lock = threading.Lock(), threading.Lock()
        self._queue: deque[tuple[Batch, Future[bytes]]] = deque()
        self._backlog = 0
        self.busy = False
        """Whether a turn is under way or due."""
        self._complaint, self._wanted = "", False
        self._rests_at = math.inf
        self._monitor: Runtime | None = None
        # The store cannot be written yet, so the first reader's summary makes the first review.
        self._summary = self._whole().summary(review=False)
        self._summarised, self._reviewed, self._stale = time.monotonic(), -math.inf, False
        self._journalled = _incidents(self._summary)
        """The incidents that replaying the journal would give."""

    def submit(self, batch: Batch, pool: Executor) -> Future[bytes]:
        """Queue a batch. The future has its reply as JSON once it is durable."""
        future: Future[bytes] = Future()
        with self._queue_lock:
            if self._backlog and self._backlog + batch.size > BACKLOG * self._limits.body_bytes:
                raise Unavailable("this monitor has too many rows waiting; send again shortly")
            self._queue.append((batch, future))
            self._backlog += batch.size
            if not self.busy:
                self.busy = True
                pool.submit(self._take_turn, pool)
        return future

    def summary(self, patience: float) -> dict[str, Any]:
        """Return the summary, from before the present turn if that goes on for `patience` seconds."""
        if abs(batches.now() - self._reviewed) > (REVIEW if self._is_cheap() else REVIEW_OF_MANY):
            self._stale = True
        self._wanted = self._stale
        if self._stale and self._lock.acquire(timeout=patience):
            try:
                self._summarise()
            finally:
                self._lock.release()
        return self._summary

    def look(self, reader: Callable[[Monitor], Result]) -> Result:
        """Let `reader` look at the monitor between two turns."""
        with self._lock:
            # The reader may ask for a summary of its own, which then finds nothing new.
            monitor, self._stale = self._whole(), True
            self._summarise()
            return reader(monitor_of(monitor))

    def snapshot(self) -> None:
        """Replace the journal with a snapshot. Turns go on while the disk takes it. One caller at a time."""
        with self._lock:
            if (before := self.saved) is None:
                self.debt = 0.0
                return
            after = Saved(before.id, self.settings, before.snapshot + 1)
            last, paid = self._store.draft(after, self._whole().save), self.debt
        self._store.sync(after)
        with self._lock:
            if still_there := self.saved == before:
                self._store.adopt(after, last)
                self.saved, self.debt = after, max(self.debt - paid, 0.0)
        self._store.snapshot_of(before if still_there else after).unlink(missing_ok=True)

    def rest(self) -> None:
        if time.monotonic() > self._rests_at and self._lock.acquire(blocking=False):
            try:
                self._rests_at = math.inf
                if self._monitor:
                    self._monitor.rest()
            except Exception as error:
                self._complain(error)
            finally:
                self._lock.release()

    def adjust(self, keys: set[str]) -> None:
        """Apply the present values of these settings to the resumed monitor, or raise `InputError`."""
        wanted = Monitor(self.name, **self.settings).config
        self._whole().adjust({key: getattr(wanted, key) for key in keys})
        self._stale = True

    def erase(self) -> None:
        """Forget all that the monitor has seen."""
        with self._lock:
            if self.saved:
                self._store.delete(self.saved)
            self.saved, self._monitor, self.debt = None, None, 0.0
            self._summary, self._journalled = self._whole().summary(), []

    def _whole(self) -> Runtime:
        """Return the monitor, reading it from the store if there is none that agrees with it."""
        if self._monitor is None:
            saved, debt = self.saved, 0.0
            if saved and saved.snapshot:
                monitor = Runtime.resume(archive.read(self._store.snapshot_of(saved)), {}, ())
            else:
                monitor = Runtime(name=self.name, **(saved.settings if saved else self.settings))
            for entry in self._store.journal(saved) if saved else ():
                start = time.thread_time()
                batches.repeat(monitor, entry)
                debt += _debt(start, entry)
            monitor.rest()
            self._monitor, self.debt = monitor, debt
        return self._monitor

    def _is_cheap(self) -> bool:
        flow = (monitor := self._monitor) and monitor.flow
        return not flow or len(flow.router.numbered) <= FEW_PARTS

    def _summarise(self) -> None:
        if self._stale and (monitor := self._monitor):
            monitor.clock = clock = batches.now()
            try:
                start, summary = time.thread_time(), monitor.summary()
                self._journal_review(summary, batches.review(clock), start)
                self._summary = summary
            except Exception as error:
                self._complain(error)
            self._summarised, self._reviewed = time.monotonic(), clock
            self._stale = self._wanted = False

    def _journal_review(self, summary: dict[str, Any], entry: Entry, start: float) -> None:
        """If the disk is full the incidents are shown all the same, and the next summary tries again."""
        if self.saved and (incidents := _incidents(summary)) != self._journalled:
            with contextlib.suppress(Unavailable):
                self._store.probe(0)
                self._store.commit(self.saved, [entry], {}, {})
                self._journalled = incidents
                self.debt += _debt(start, entry)

    def _take_turn(self, pool: Executor) -> None:
        turn, size = [], 0
        with self._queue_lock:
            while self._queue and size < TURN_BYTES:
                batch, future = self._queue.popleft()
                size += batch.size
                if future.set_running_or_notify_cancel():
                    turn.append((batch, future))
            self._backlog -= size

        with self._lock:
            if size >= TURN_BYTES or (
                (self._is_cheap() or self._wanted) and time.monotonic() - self._summarised > FRESH
            ):
                self._summarise()
            try:
                self._store.probe(size)
                outcomes = self._apply([batch for batch, _ in turn])
            except Exception as error:
                outcomes = [error] * len(turn)
                self._complain(error)
            self._rests_at = time.monotonic() + IDLE
        for (_, future), outcome in zip(turn, outcomes, strict=True):
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

        with self._queue_lock:
            self.busy = bool(self._queue)
            if self.busy:
                # Going to the back of the pool's queue lets other monitors in.
                pool.submit(self._take_turn, pool)

    def _apply(self, turn: list[Batch]) -> list[bytes | Exception]:
        """Apply and store batches, and return the reply or the error of each."""
        monitor, whole = self._whole(), True
        outcomes: list[bytes | Exception] = []
        entries: list[Entry] = []
        replies: dict[str, Reply] = {}
        positions: dict[str, bytes | None] = {}
        for batch in turn:
            try:
                if not whole:
                    raise Unavailable("the monitor is recovering from a failed call; send again")
                if (reply := self._earlier_reply(batch, replies)) is None:
                    rows, start = batches.parse(batch, self._limits), time.thread_time()
                    reply, entry = batches.apply(monitor, batch, rows)
                    self.debt += _debt(start, entry)
                    entries.append(entry)
                    positions |= batch.positions
                    if batch.key is not None:
                        replies[batch.key] = Reply(_fingerprint(batch), reply)
                outcomes.append(reply)
            except BaseException as error:
                # Any other error may have left a trace that the journal lacks.
                whole &= isinstance(error, InputError | Refusal)
                # A panic in Polars is no `Exception`, and would end the caller too.
                outcomes.append(error if isinstance(error, Exception) else RuntimeError(repr(error)))
                self._complain(error)

        # Until the commit has succeeded, the monitor is ahead of the store.
        self._monitor, self._stale = None, True
        try:
            if entries:
                place = self.saved or (self.name, self.settings)
                self.saved = self._store.commit(place, entries, replies, positions)
            self._monitor = monitor if whole else None
        except Unavailable as error:
            outcomes = [error] * len(turn)
        if self._monitor is None:
            del monitor
            self._read_back()
        return outcomes

    def _read_back(self) -> None:
        """If this fails, the last summary stays, and the next turn tries again."""
        try:
            self._whole()
        except Exception as error:
            self._complain(error)
        if self.debt and self._store.writable:
            # The failure may well come again, so ask for the snapshot that makes reading back quick.
            self.debt += self._limits.replay_seconds

    def _earlier_reply(self, batch: Batch, replies: dict[str, Reply]) -> bytes | None:
        if batch.key is None:
            return None
        reply = replies.get(batch.key) or (self.saved and self._store.reply(self.saved, batch.key))
        if reply and reply.request != _fingerprint(batch):
            detail = "this Idempotency-Key was used for another request; give each request its own"
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, detail)
        return reply.body if reply else None

    def _complain(self, error: BaseException) -> None:
        """Log an error, unless it is the same as the last one."""
        if (complaint := str(error)) != self._complaint:
            self._complaint = complaint
            fault = not isinstance(error, InputError | Refusal)
            log.warning("Monitor %r refused a call: %r", self.name, complaint, exc_info=fault and error)


def _incidents(summary: dict[str, Any]) -> list[tuple[int, str | None]]:
    return [(each["id"], each["closed"]) for each in summary["incidents"]]


def _debt(start: float, entry: Entry) -> float:
    return time.thread_time() - start + (len(entry.rows) + len(entry.answers)) / JOURNAL_SPEED


def _fingerprint(batch: Batch) -> int:
    rows = batch.rows if isinstance(batch.rows, bytes) else batch.rows.write_json().encode()
    return zlib.crc32(rows, zlib.crc32(batch.call.encode()))
