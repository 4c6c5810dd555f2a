"""Conformal intervals and sets, regime detection and coverage alarms for deployed models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cpmon.errors import CalibrationWarning, CpmonError, InputError, PluginError

if TYPE_CHECKING:
    from cpmon.monitor import Monitor
    from cpmon.replays import Replay, replay
    from cpmon.watch.metrics import Collector

__all__ = [
    "CalibrationWarning",
    "Collector",
    "CpmonError",
    "InputError",
    "Monitor",
    "PluginError",
    "Replay",
    "replay",
]

# These load numba and Polars, so they are imported on first use.
_HOMES = {"Collector": "watch.metrics", "Monitor": "monitor", "Replay": "replays", "replay": "replays"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cpmon' has no attribute {name!r}")
    return getattr(import_module(f"cpmon.{_HOMES[name]}"), name)
