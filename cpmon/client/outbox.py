"""Logging in the background."""

import logging
import math
import os
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cpmon.client.link import CONNECTIONS, Link, array, encode, listed

BATCH_ROWS, BATCH_BYTES = 2000, 4 * 2**20
LINGER = 0.2
"""Seconds for which rows gather before they are sent."""
QUIET = 60
"""Seconds between two warnings of one kind."""

log = logging.getLogger("cpmon.client")


class Outbox:
    """A bounded queue of encoded rows, and the thread that sends them in order."""

    def __init__(self, link: Link, room: int) -> None:
        self.link, self.process = link, os.getpid()
        self.pool = ThreadPoolExecutor(CONNECTIONS, "cpmon-predict")
        self._room, self._held, self._hurry = room, 0, 0
        self._queue: deque[tuple[str, bytes]] = deque()
        self._counts = Counter(dict.fromkeys(("sent", "rejected", "dropped", "fallbacks"), 0))
        self._changed = threading.Condition()
        self._warned: dict[str, float] = {}
        threading.Thread(target=self._run, name="cpmon-client", daemon=True).start()

    def put(self, route: str, rows: Any) -> None:
        try:
            given = listed(rows)
        except Exception as error:
            given = []
            self._drop(1, error)
        for row in given:
            try:
                self._append(route, encode(row))
            except Exception as error:
                self._drop(1, error)

    def count(self, name: str, rows: int) -> None:
        with self._changed:
            self._counts[name] += rows

    def counts(self) -> dict[str, int]:
        with self._changed:
            return {**self._counts, "waiting": self._held}

    def warn(self, message: str, *values: object) -> None:
        if time.monotonic() - self._warned.get(message, -math.inf) > QUIET:
            self._warned[message] = time.monotonic()
            log.warning(message, *values)

    def flush(self, timeout: float) -> bool:
        with self._changed:
            self._hurry += 1
            self._changed.notify_all()
            try:
                return self._changed.wait_for(lambda: not self._held, timeout)
            finally:
                self._hurry -= 1

    def close(self, timeout: float) -> None:
        self.flush(timeout)
        with self._changed:
            self.link.closed.set()
            left, self._held = self._held, 0
            self._queue.clear()
            self._changed.notify_all()
        if left:
            self._warned.clear()
            self._drop(left, "the client was closed before they could be sent")
        self.pool.shutdown(wait=False)
        self.link.http.clear()

    def _append(self, route: str, text: bytes) -> None:
        with self._changed:
            if self.link.closed.is_set():
                raise BufferError("the client is closed")
            if len(text) > self._room:
                raise BufferError("the buffer is full")
            self._queue.append((route, text))
            self._room, self._held = self._room - len(text), self._held + 1
            if len(self._queue) in (1, BATCH_ROWS):
                self._changed.notify_all()

    def _run(self) -> None:
        closed = self.link.closed.is_set
        while not closed():
            batches: dict[str, list[bytes]] = {"record": [], "labels": []}
            with self._changed:
                self._changed.wait_for(lambda: self._queue or closed())
                self._changed.wait_for(lambda: self._hurry or len(self._queue) >= BATCH_ROWS, LINGER)
                size = 0
                for _ in range(min(len(self._queue), BATCH_ROWS)):
                    route, text = self._queue.popleft()
                    batches[route].append(text)
                    if (size := size + len(text)) >= BATCH_BYTES:
                        break
            for route, texts in batches.items():
                if texts:
                    self._send(route, texts)

    def _send(self, route: str, texts: list[bytes]) -> None:
        receipt, failure = {}, None
        try:
            receipt = self.link.ask(route, array(texts), math.inf)
        except Exception as error:
            failure = error
        with self._changed:
            if self.link.closed.is_set():
                return
            self._room, self._held = self._room + sum(map(len, texts)), self._held - len(texts)
            if failure:
                self._drop(len(texts), failure)
            else:
                self._counts.update(sent=len(texts), rejected=receipt.get("rejected", 0))
            self._changed.notify_all()

    def _drop(self, rows: int, why: object) -> None:
        self.count("dropped", rows)
        self.warn("Rows for cpmon were dropped, %d so far: %s", self._counts["dropped"], why)
