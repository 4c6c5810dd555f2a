"""The decorators and array types of compiled functions."""

import contextlib
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Array: TypeAlias = NDArray[Any]

Function = TypeVar("Function", bound=Callable[..., Any])
Values = TypeVar("Values", bound=Array)

_CALLED_BY_PLUGINS = ("block", "jit", "keys", "quantiles", "sets")


@cache
def _source_checksum(core: bool) -> int:
    """Return a checksum of the source that a kernel of the core, or else of a plugin, may have compiled into it."""
    engine = Path(__file__).parent
    paths = [engine / f"{name}.py" for name in _CALLED_BY_PLUGINS]
    if core:
        paths = [*engine.glob("*.py"), *engine.with_name("labels").glob("*.py")]
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(paths)))


def _compiled(function: Function, **options: Any) -> Function:
    # numba renews its cache only when a kernel's own file changes, and names the cache after the function. With the
    # checksum in that name, no kernel keeps the code of an earlier cpmon.
    function.__qualname__ += f"_{_source_checksum(function.__module__.startswith('cpmon.')):08x}"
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
    """Compile a kernel that makes no array and returns none. Its caller allocates the outputs.

    Such a kernel need not count references to its arrays. That takes a private option of numba's, and saves 29%
    of an `aci` replay and 16% of a single event. A scan that another calls is compiled into it.
    """
    return _compiled(function, _nrt=False, forceinline=True)


def search(function: Function) -> Function:
    """Compile a scan that is called from many places, and stays a call, since each copy of it takes time to compile."""
    return _compiled(function, _nrt=False)


def inline(function: Function) -> Function:
    """Compile a small helper into each kernel that calls it, which saves passing its arrays."""
    return _compiled(function, inline="always")


def reduction(function: Function) -> Function:
    """Compile a kernel whose sums may be reordered to use vector instructions.

    The order depends on the length alone, so equal inputs still give equal bits.
    """
    return _compiled(function, fastmath={"reassoc"})


class Direct(Generic[Function]):
    """Calls a kernel without numba's check of types, which saves 46% of a single event under `aci`.

    The kernel is compiled for the arguments of the first `call`. All later ones must have the same types, and
    their arrays must be contiguous. So it is for the core only, on arrays that the core has made or checked.
    """

    def __init__(self, compiled: Function) -> None:
        self._dispatcher: Any = compiled
        self.call = cast(Function, self._first_call)

    def _first_call(self, *arguments: Any) -> Any:
        self.call = self._dispatcher.compile(tuple(map(numba.typeof, arguments)))
        return self.call(*arguments)


def read_only(values: Values) -> Values:
    """Lock an array against writing, and return it. numba compiles a kernel apart for locked arrays and for others."""
    values.setflags(False)  # type: ignore[call-arg]
    return values
