"""What cpmon raises and warns of."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

Result = TypeVar("Result")


class CpmonError(Exception):
    """The base of every error that cpmon raises on purpose."""


class InputError(CpmonError, ValueError):
    """A call, setting or file has the wrong shape. Nothing was changed."""


class EmptyLog(InputError):
    """A log's files are sound, but hold no rows."""


class PluginError(CpmonError):
    """A plugin failed to load, raised, or broke its contract. The monitor's state is whole."""


class CalibrationWarning(UserWarning):
    """There are too few calibration rows: sets are infinite, or the calibration before them stays in use."""


def blame(name: str, action: str, error: Exception) -> NoReturn:
    """Raise what went wrong in a plugin as an error that names it."""
    if isinstance(error, CpmonError):
        raise error
    raise PluginError(f"plugin {name!r} failed in {action}: {error!r}") from error


def guarded(name: str, action: Callable[..., Result], *arguments: Any) -> Result:
    """Call into the plugin of this name."""
    try:
        return action(*arguments)
    except Exception as error:
        blame(name, action.__name__, error)
