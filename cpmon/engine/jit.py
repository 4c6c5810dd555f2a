"""The decorators and array types of compiled scans."""

import contextlib
import itertools
import weakref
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
_OFTEN = 200


def _compiled(function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    # numba caches beside the source, or else in the user's cache folder. With neither, each process compiles.
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(Function, dispatcher)


def kernel(function: Function) -> Function:
    """Compile a function on first use, and cache the result on disk.

    Division by zero gives infinity or NaN, as in NumPy.
    """
    return _compiled(function, _nrt=True)


def scan(function: Function) -> Function:
    """Compile a kernel that makes no array and returns none, so that it need not count references.

    Its caller allocates the outputs. That halves the cost of a call, and of a helper that takes arrays.
    """
    return _compiled(function, _nrt=False)


def direct(owner: object, name: str, compiled: Function) -> Function:
    """Return a scan to keep as `owner.name`. Once it is called often, its entry point takes its place there.

    That skips numba's check of types, which costs as much as the scan does on one event. So this owner's
    arguments must always have the same types, and its arrays must be contiguous.
    """
    dispatcher: Any = compiled
    calls, home = itertools.count(), weakref.ref(owner)

    def call(*arguments: Any) -> Any:
        if next(calls) == _OFTEN:
            setattr(home(), name, dispatcher.compile(tuple(map(numba.typeof, arguments))))
        return dispatcher(*arguments)

    return cast(Function, call)


def inline(function: Function) -> Function:
    """Compile a small helper into each kernel that calls it, which saves passing its arrays."""
    return _compiled(function, inline="always")


def reduction(function: Function) -> Function:
    """Compile a kernel whose sums may be reordered to use vector instructions.

    The order depends on the length alone, so equal inputs still give equal bits.
    """
    return _compiled(function, fastmath={"reassoc"})
