"""How the built-in plugins hand their data to compiled kernels.

A kernel that needs many values takes them as records: NamedTuples, which it reads by name. Each record is
passed as a plain tuple, and the kernel names it again in its first lines, as in `Rule(*packed_rule)`. The
reason is that numba takes about a microsecond longer to check the types of a NamedTuple, at every call.
"""

from typing import Any, TypeAlias

Packed: TypeAlias = tuple[Any, ...]
"""The fields of a record, in its order, as a plain tuple."""
