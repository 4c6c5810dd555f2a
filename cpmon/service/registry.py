"""The registry of a service's monitor workers: resumed at the start, created on first use, and compacted as they go."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from cpmon.errors import CpmonError, InputError, Result
from cpmon.monitor import Monitor
from cpmon.service.batches import ARGUMENTS, Batch
from cpmon.service.problems import Refusal, StateError, Unavailable
from cpmon.service.settings import Settings, check_name
from cpmon.service.store import Saved, Store, log
from cpmon.service.worker import Worker

TURN_THREADS = 16
"""How many monitors can be in the middle of a turn."""
UPKEEP, UPKEEP_AFTER_FAILURE = 0.25, 30.0
"""Seconds between looks at the journal."""


class Registry:
    """The service without its HTTP. Routes and sources both `submit` batches to it, from any thread."""

    def __init__(self, folder: Path, settings: Settings, reset: Sequence[str] = ()) -> None:
        """Resume from `folder`. Monitors that match `reset` start afresh if they cannot be resumed."""
        self.settings, self.store = settings, Store(folder)
        self._workers: dict[str, Worker] = {}
        try:
            self._resume(reset)
        except BaseException:
            self.store.close()
            raise
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._pool = ThreadPoolExecutor(TURN_THREADS, "cpmon-turn")
        self._upkeep = threading.Thread(target=self._keep_up, name="cpmon-upkeep", daemon=True)
        self._upkeep.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, name: str, batch: Batch) -> Future[bytes]:
        """Hand a batch to a monitor. Batches for one monitor are applied in the order of these calls.

        The future has the reply as JSON once the batch is durable. This call or the future may raise
        `Unavailable`, after which the batch can be sent again, or another `CpmonError` if it is at fault.
        """
        with self._lock:
            if self._closing.is_set():
                raise Unavailable("the service is stopping")
            find = self._find if batch.kind in ARGUMENTS else self._create
            worker = self._workers.get(name) or find(name)
            return worker.submit(batch, self._pool)

    def summary(self, name: str) -> dict[str, Any]:
        return self._find(name).summary(patience=1.0)

    def summaries(self) -> list[dict[str, Any]]:
        """Return every monitor's summary, by name, without waiting for busy ones."""
        workers = sorted(self._workers.copy().items())
        return [worker.summary(patience=0.01) for _, worker in workers if self._exists(worker)]

    def look(self, name: str, reader: Callable[[Monitor], Result]) -> Result:
        return self._find(name).look(reader)

    def delete(self, name: str) -> None:
        """Erase a monitor's state. One that the configuration names starts again, empty."""
        self._find(name).erase()

    def close(self) -> None:
        """Finish the waiting batches, and take snapshots, so that the next start replays nothing."""
        with self._lock:
            self._closing.set()
        self._upkeep.join()
        while any(worker.busy for worker in self._workers.values()):
            time.sleep(0.01)
        self._pool.shutdown()
        for worker in self._workers.values():
            if worker.debt:
                self._snapshot(worker)
        self.store.close()

    def _resume(self, reset: Sequence[str]) -> None:
        """Read everything before writing anything, so that a refusal leaves the folder as it was."""
        lost: list[Saved] = []
        for name, saved in self.store.monitors().items():
            try:
                self._workers[name] = self._resumed(name, saved)
            except Exception as error:
                cause = str(error) if isinstance(error, CpmonError | OSError) else repr(error)
                if not any(name == pattern or fnmatchcase(name, pattern) for pattern in reset):
                    raise StateError(
                        f"monitor {name!r} cannot be resumed: {cause}. Nothing was changed. "
                        "To give up its state and start it afresh, pass its name to --reset"
                    ) from error
                log.warning("Monitor %r starts afresh: %s", name, cause)
                lost.append(saved)

        self.store.open_for_writing()
        for saved in lost:
            self.store.delete(saved)
        for name, worker in self._workers.items():
            if worker.saved and worker.saved.settings != worker.settings:
                worker.snapshot()
                log.info("Monitor %r has taken its changed settings.", name)
        for name in self.settings.monitors.keys() - self._workers.keys():
            self._workers[name] = self._worker(name, None)

    def _resumed(self, name: str, saved: Saved) -> Worker:
        worker = self._worker(name, saved)
        old, new = saved.settings, worker.settings
        if changed := {key for key in old | new if old.get(key, ...) != new.get(key, ...)}:
            try:
                worker.adjust(changed)
            except InputError as error:
                raise StateError(f"its state was made with the settings {old}, and {error}") from error
        return worker

    def _worker(self, name: str, saved: Saved | None) -> Worker:
        return Worker(name, self.settings.of(name), saved, self.store, self.settings.limits)

    def _create(self, name: str) -> Worker:
        check_name(name)
        if not self.settings.create_monitors:
            detail = f"there is no monitor {name!r}, and create_monitors is off; add it to the configuration"
            raise Refusal(HTTPStatus.NOT_FOUND, detail)
        self._sweep()
        if len(self._workers) >= (most := self.settings.limits.monitors):
            detail = f"there are {most:,} monitors already; delete one, or raise limits.monitors"
            raise Refusal(HTTPStatus.CONFLICT, detail)
        self._workers[name] = worker = self._worker(name, None)
        return worker

    def _exists(self, worker: Worker) -> bool:
        """A monitor that the configuration does not name exists from its first stored batch."""
        return worker.saved is not None or worker.name in self.settings.monitors

    def _sweep(self) -> None:
        """Let go of monitors that were deleted, or whose first batch was refused."""
        for name in [n for n, worker in self._workers.items() if not (worker.busy or self._exists(worker))]:
            del self._workers[name]

    def _find(self, name: str) -> Worker:
        if (worker := self._workers.get(name)) is None or not self._exists(worker):
            raise Refusal(HTTPStatus.NOT_FOUND, f"there is no monitor {name[:200]!r}")
        return worker

    def _keep_up(self) -> None:
        """Let idle monitors rest. While a restart would replay too much, save the one with most to replay."""
        pause = UPKEEP
        while not self._closing.wait(pause):
            workers, pause = list(self._workers.copy().values()), UPKEEP
            for worker in workers:
                worker.rest()
            if sum(worker.debt for worker in workers) > self.settings.limits.replay_seconds:
                worst = max(workers, key=lambda worker: worker.debt)
                pause = 0 if self._snapshot(worst) else UPKEEP_AFTER_FAILURE

    def _snapshot(self, worker: Worker) -> bool:
        try:
            worker.snapshot()
        except Exception as error:
            log.error("Monitor %r keeps its journal, since its snapshot failed: %r", worker.name, error)
            # Its debt starts anew, so that one failing monitor does not hold up the others' snapshots.
            worker.debt = 1e-9
            return False
        return True
