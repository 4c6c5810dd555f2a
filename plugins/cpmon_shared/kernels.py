"""How the built-in plugins hand their data to compiled kernels.

A kernel that needs many values takes them as records: NamedTuples, which it reads by name. Each record is
passed as a plain tuple, and the kernel names it again in its first lines, as in `Rule(*packed_rule)`. The
reason is that numba takes about a microsecond longer to check the types of a NamedTuple, at every call.
"""

from typing import Any, TypeAlias, TypeVar

from cpmon.plugin import Array

Packed: TypeAlias = tuple[Any, ...]
"""The fields of a record, in its order, as a plain tuple."""

SomeArray = TypeVar("SomeArray", bound=Array)


def read_only(array: SomeArray) -> SomeArray:
    """Mark an array of the plugin's own making as read-only, and return it.

    The arrays of a block are read-only. numba would compile a kernel a second time for writable ones.
    """
    array.setflags(write=False)
    return array
