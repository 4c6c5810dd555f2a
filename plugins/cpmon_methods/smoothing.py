"""The serving side of `rscp`, under the name that users import. It imports NumPy alone."""

from cpmon_shared.smoothing import noised_outputs

__all__ = ["noised_outputs"]
