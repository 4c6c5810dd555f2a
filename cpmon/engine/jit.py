"""The decorators and array types of compiled scans."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Array: TypeAlias = NDArray[Any]

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile a function on first use, and cache the result on disk.

    Division by zero gives infinity or NaN, as in NumPy.
    """
    return cast(Function, numba.njit(cache=True, error_model="numpy", _nrt=True)(function))


def scan(function: Function) -> Function:
    """Compile a kernel that makes no array and returns none, so that it need not count references.

    Its caller allocates the outputs. That halves the cost of a call, and of a helper that takes arrays.
    """
    return cast(Function, numba.njit(cache=True, error_model="numpy", _nrt=False)(function))


def inline(function: Function) -> Function:
    """Compile a small helper into each kernel that calls it, which saves passing its arrays."""
    return cast(Function, numba.njit(cache=True, error_model="numpy", inline="always")(function))


def reduction(function: Function) -> Function:
    """Compile a kernel whose sums may be reordered to use vector instructions.

    The order depends on the length alone, so equal inputs still give equal bits.
    """
    return cast(Function, numba.njit(cache=True, error_model="numpy", fastmath={"reassoc"})(function))
