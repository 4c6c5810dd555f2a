"""CI runs the engine's tests once with NUMBA_BOUNDSCHECK=1. That pass must really check."""

import os

import numpy as np
import pytest

from cpmon.engine.jit import kernel, scan


@scan
def read(values, place):
    return values[place]


@kernel
def read_through_a_scan(values, place):
    return read(values, place)


@pytest.mark.parametrize("compiled", [read, read_through_a_scan])
def test_an_index_past_the_end_raises_just_when_bounds_are_checked(compiled):
    """numba's cache ignores the setting, so this also fails if the two passes share a cache."""
    view = np.arange(9.0)[:3]
    if os.environ.get("NUMBA_BOUNDSCHECK") == "1":
        with pytest.raises(IndexError):
            compiled(view, 3)
    else:
        assert compiled(view, 3) == 3
