"""Rows as JSON, and requests that are safe to send again."""

import json
import random
import threading
import time
import uuid
from collections.abc import Mapping
from typing import Any

import urllib3

from cpmon.errors import CpmonError

Row = Mapping[str, Any]

ATTEMPT = 60.0
"""Seconds after which an unanswered request is sent again."""
CONNECTIONS = 16
_TRANSIENT = (408, 429, 502, 503, 504)
_JITTER = random.SystemRandom()


class ServiceError(CpmonError):
    """The service refused a request, or did not answer in time."""


class NoAnswer(ServiceError, TimeoutError):
    """The service did not answer in time, and may or may not have taken the rows."""


class Link:
    """Requests to one monitor, each repeated until it is answered."""

    def __init__(self, url: str, token: str) -> None:
        self._url, self.closed = url, threading.Event()
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {token}"} if token else {}
        self.http = urllib3.PoolManager(maxsize=CONNECTIONS + 1, retries=False)

    def ask(self, route: str | None, body: bytes | None, deadline: float) -> dict[str, Any]:
        """Return the answer, or raise `ServiceError`."""
        method, url = ("POST", f"{self._url}/{route}") if route else ("GET", self._url)
        headers = self._headers | {"Idempotency-Key": uuid.uuid4().hex}
        pause, failure = 0.01, Exception("no attempt was made")
        while (left := deadline - time.monotonic()) > 0 and not self.closed.is_set():
            try:
                answer = self.http.request(
                    method, url, body=body, headers=headers, timeout=min(left, ATTEMPT), redirect=False
                )
            except urllib3.exceptions.HTTPError as error:
                failure = error
            else:
                if answer.status == 200:
                    return dict(answer.json())
                failure = ServiceError(f"{answer.status}: {answer.data[:1000].decode(errors='replace')}")
                if answer.status not in _TRANSIENT:
                    raise failure
            # The jitter keeps replicas from coming back all at once.
            self.closed.wait(min(pause * _JITTER.uniform(0.5, 1), left))
            pause = min(2 * pause, 1.0)
        raise NoAnswer(f"no answer from {url}: {failure}") from failure


def listed(rows: Any) -> list[Any]:
    if isinstance(rows, Mapping):
        return [rows]
    if hasattr(rows, "iloc"):
        return list(rows.to_dict("records"))
    return list(rows.to_dicts() if hasattr(rows, "to_dicts") else rows)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, set | frozenset) else str(value)


def encode(row: Row) -> bytes:
    """Encode a row at once, so that the caller is free to change it. The service reads NaN and Infinity."""
    text = json.dumps({**row}, default=_plain, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace")


def array(texts: list[bytes]) -> bytes:
    return b"[" + b",".join(texts) + b"]"
