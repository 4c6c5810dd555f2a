"""A client of `cpmon serve` for the serving path. It loads none of the engine."""

import atexit
import math
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self
from urllib.parse import quote

from cpmon.client.link import Link, Row, ServiceError, array, encode, listed
from cpmon.client.outbox import Outbox
from cpmon.errors import InputError

__all__ = ["Client", "ServiceError"]

REST = 1.0
"""Seconds after an unanswered `predict` in which the fallback answers at once."""
_UNBOUNDED = {"lower": -math.inf, "upper": math.inf, "set": None, "threshold": math.inf, "regime": None}


class Client:
    """One monitor of a service. Threads and forked workers may share a client, and replicas a monitor.

    Rows are a dict, a list of dicts, or a Polars or pandas frame. `record`, `observe` and `predict` never
    raise. Every request has an idempotency key, so that sending it again counts nothing twice.
    """

    def __init__(
        self,
        url: str,
        monitor: str,
        *,
        token: str | None = None,
        timeout: float = 0.25,
        fallback: Callable[[Row], Row] | None = None,
        buffer_bytes: int = 64 * 2**20,
    ) -> None:
        """`timeout` and `fallback` are for `predict`. The token defaults to `CPMON_TOKEN`."""
        if not url.startswith(("http://", "https://")):
            raise InputError(f"the service's address must start with http:// or https://, but is {url!r}")
        self._url = f"{url.rstrip('/')}/v1/monitors/{quote(monitor, safe='')}"
        self._token = (token or os.environ.get("CPMON_TOKEN", "")).strip()
        self._timeout, self._fallback, self._buffer_bytes = timeout, fallback, buffer_bytes
        self._rest_until = 0.0
        self._own: Outbox | None = None
        self._outbox()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def record(self, rows: Any) -> None:
        """Log predictions in the background."""
        self._outbox().put("record", rows)

    def observe(self, labels: Any) -> None:
        """Log labels, as rows of id and label, in the background."""
        self._outbox().put("labels", labels)

    def predict(self, rows: Any) -> list[SimpleNamespace]:
        """Return each row's result columns as attributes, within the time-out.

        If the service gives none, they come from `fallback(row)`, or else rule nothing out, and `method` is
        `fallback`. The rows are then logged in the background, so that their labels still find them.
        """
        outbox, given = self._outbox(), []
        try:
            given = listed(rows)
            if time.monotonic() >= self._rest_until:
                deadline, body = time.monotonic() + self._timeout, array([encode(row) for row in given])
                # A socket's time-out covers neither looking up a name nor an answer that trickles in.
                asking = outbox.pool.submit(outbox.link.ask, "predict", body, deadline)
                return [_result(row) for row in asking.result(self._timeout)["rows"]]
        except Exception as error:
            outbox.warn("No sets from cpmon, so the fallback answers: %r", error)
            if isinstance(error, TimeoutError):
                self._rest_until = time.monotonic() + REST
        outbox.count("fallbacks", len(given))
        outbox.put("record", given)
        return [self._fall_back(row) for row in given]

    def predict_one(self, row: Row) -> SimpleNamespace:
        return self.predict([row])[0]

    def calibrate(
        self, rows: Any, timeout: float = 120, piece: tuple[int, int] | None = None
    ) -> dict[str, Any]:
        """Calibrate, after what was logged so far, and return the receipt. Raises `ServiceError`.

        `piece` numbers the calls of one calibration, as in `Monitor.calibrate`.
        """
        query = "" if piece is None else f"?piece={quote('/'.join(map(str, piece)))}"
        return self._after_flush(f"calibrate{query}", array([*map(encode, listed(rows))]), timeout)

    def recalibrate(self, last: int | None = None, timeout: float = 120) -> dict[str, Any]:
        """Calibrate on the latest labelled rows, and return `calibrated` and `too_few`. Raises `ServiceError`."""
        return self._after_flush("recalibrate", encode({"last": last}), timeout)

    def retire(self, version: Any, timeout: float = 120) -> None:
        """End a model version, after what was logged so far. Raises `ServiceError`."""
        self._after_flush("retire", encode({"version": version}), timeout)

    def status(self, timeout: float = 10) -> dict[str, Any]:
        """Return the monitor's summary. Raises `ServiceError`."""
        return self._outbox().link.ask(None, None, time.monotonic() + timeout)

    def counts(self) -> dict[str, int]:
        """Return how many of this process's rows are sent, rejected, dropped, waiting, or fallbacks."""
        return self._outbox().counts()

    def flush(self, timeout: float = 30) -> bool:
        """Wait for the logged rows to be sent, and return whether none is left."""
        return self._outbox().flush(timeout)

    def close(self, timeout: float = 5) -> None:
        """Send what can be sent in this time, and drop the rest. It is also called when Python exits."""
        atexit.unregister(self.close)
        self._outbox().close(timeout)

    def _after_flush(self, route: str, body: bytes, timeout: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout
        if not self.flush(timeout):
            raise ServiceError(f"rows that were logged earlier could not be sent in {timeout:g} s")
        return self._outbox().link.ask(route, body, deadline)

    def _outbox(self) -> Outbox:
        """Return this process's outbox: threads, locks and sockets are of no use after a fork."""
        if self._own is None or self._own.process != os.getpid():
            self._own = Outbox(Link(self._url, self._token), self._buffer_bytes)
        return self._own

    def _fall_back(self, row: Any) -> SimpleNamespace:
        result: dict[str, Any] = {"id": None, "answer": None, **_UNBOUNDED}
        try:
            result["id"] = row.get("id")
            result |= self._fallback(row) if self._fallback else {}
        except Exception as error:
            self._outbox().warn("The fallback failed, so its result rules nothing out: %r", error)
        return SimpleNamespace(**result | {"method": "fallback"})


def _result(row: dict[str, Any]) -> SimpleNamespace:
    """Infinite bounds and thresholds come as text."""
    infinite = (name for name, value in row.items() if value in ("Infinity", "-Infinity"))
    numbers = {
        name: float(row[name]) for name in infinite if name.startswith(("lower", "upper", "threshold"))
    }
    return SimpleNamespace(**dict.fromkeys(("lower", "upper", "set", "answer")) | row | numbers)
