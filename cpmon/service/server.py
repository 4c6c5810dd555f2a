"""Starts the service and stops it."""

import contextlib
import gc
import itertools
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import uvicorn

from cpmon.errors import CpmonError, InputError
from cpmon.monitor import Monitor
from cpmon.plugin.kinds import Task
from cpmon.service import auth
from cpmon.service.registry import Registry
from cpmon.service.routes import Routes
from cpmon.service.settings import Settings
from cpmon.service.sources.runner import Sources
from cpmon.service.store import log
from cpmon.testing import example_rows

DRAIN_SECONDS = 20
"""After SIGTERM, how long requests that are under way may take."""
IDLE_SECONDS = 75
"""An idle connection stays open for longer than proxies usually keep theirs."""


def serve(
    settings: Settings, state: Path, host: str, port: int, token: str | None, reset: Sequence[str]
) -> None:
    """Serve until SIGTERM or SIGINT."""
    if token is None and not auth.is_loopback(host):
        raise InputError(f"other machines could reach {host!r}, so set CPMON_TOKEN or give --token-file")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.captureWarnings(True)
    # uvicorn raises the signal again once it has drained, and the default action would skip the snapshots.
    for stop in signal.SIGTERM, signal.SIGINT:
        signal.signal(stop, lambda *_: sys.exit(0))

    with _bind(host, port) as listener:
        _rehearse(settings)
        with Registry(state, settings, reset) as registry, Sources(registry) as sources:
            config = uvicorn.Config(
                Routes(registry, token, sources).application(),
                log_config=None,
                log_level="warning",
                access_log=False,
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=DRAIN_SECONDS,
            )
            config.load()
            # A full collection would otherwise walk all of numba, and a long batch keep others waiting.
            gc.freeze()
            sys.setswitchinterval(0.001)
            listener.listen()
            address = f"[{host}]" if ":" in host else host
            log.info("Serving on http://%s:%d, with state in %s", address, listener.getsockname()[1], state)
            uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Take the port at once, but refuse connections until the service is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host!r}, port {port}: {error}; see --host and --port") from None
    return listener


def _rehearse(settings: Settings) -> None:
    """Run each configured method on made-up rows, so that no request waits while its code is compiled."""
    log.info("Starting. The first start on a machine compiles the engine, and takes longer.")
    given = [settings.of(name) for name in ("", *settings.monitors)]
    recipes = {(each.get("method"), each.get("score")) for each in given}
    for (method, score), task in itertools.product(recipes, get_args(Task)):
        rows = example_rows(task, 1500, change=1000)
        # What does not fit the task, or needs options or columns of its own, is compiled at its first batch.
        with contextlib.suppress(CpmonError):
            monitor = Monitor(method=method, score=score)
            monitor.calibrate(rows[:500])
            monitor.predict(rows[500:-1])
            monitor.predict_one(rows.row(-1, named=True))
            monitor.status()
