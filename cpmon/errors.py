"""What cpmon raises and warns of."""


class CpmonError(Exception):
    """The base of every error that cpmon raises on purpose."""


class InputError(CpmonError, ValueError):
    """A call, setting or file has the wrong shape. Nothing was changed."""


class PluginError(CpmonError):
    """A plugin failed to load, raised, or broke its contract. The monitor's state is whole."""


class CalibrationWarning(UserWarning):
    """The calibration set is too small for finite sets."""
