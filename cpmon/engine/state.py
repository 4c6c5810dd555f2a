"""State as a tree of arrays and JSON values, which is all that cpmon ever stores."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from cpmon.engine.jit import Array
from cpmon.errors import PluginError

_PLAIN = (np.ndarray, int, float, str, type(None), np.generic)


class Stateful:
    """An object whose changing attributes are listed in `state`.

    Each holds an array, a JSON value, another `Stateful`, or a list or dict of those. To resume, the object is
    constructed afresh and these attributes are set.

    `state` maps the name under which each is stored to the attribute, so an attribute can be renamed without a
    change to saved files. A tuple of names stores each attribute under its own. Records are restored field by field.
    """

    state: ClassVar[Mapping[str, str] | tuple[str, ...]] = ()

    def _stored(self) -> Iterable[tuple[str, str]]:
        return (
            zip(self.state, self.state, strict=True)
            if not isinstance(self.state, Mapping)
            else self.state.items()
        )

    def export(self) -> dict[str, Any]:
        """Return the state. Its arrays are the live ones: see `duplicate`."""
        try:
            return {key: _export(getattr(self, name)) for key, name in self._stored()}
        except (TypeError, AttributeError) as error:
            raise PluginError(
                f"the state of {getattr(self, 'name', self)!r} cannot be kept: {error}"
            ) from error

    def restore(self, saved: dict[str, Any]) -> None:
        """Take over what `export` returned."""
        for key, name in self._stored():
            setattr(self, name, _restore(getattr(self, name, None), saved[key]))


def duplicate(tree: Any) -> Any:
    """Copy exported state, so that it stays as it is while its owner moves on. Read-only arrays need no copy."""
    if isinstance(tree, dict):
        return {key: duplicate(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [duplicate(value) for value in tree]
    return tree.copy() if isinstance(tree, np.ndarray) and tree.flags.writeable else tree


def conformed(saved: Array, dtype: np.dtype[Any]) -> Array:
    """Return saved records in today's layout: fields are matched by name, and new ones are zero."""
    if not (saved.dtype.names and dtype.names):
        return saved
    if saved.dtype == dtype:
        # A file does not say that its records are aligned, and numba would compile again for them.
        return saved.view(dtype)
    records = np.zeros(saved.shape, dtype)
    for name in set(saved.dtype.names) & set(dtype.names):
        records[name] = saved[name]
    return records


def _export(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Stateful):
        return value.export()
    if isinstance(value, dict):
        return {key: _export(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_export(item) for item in value]
    raise TypeError(f"it holds a {type(value).__name__}, where only arrays and JSON values may be")


def _restore(current: Any, saved: Any) -> Any:
    if isinstance(current, Stateful) and saved is not None:
        current.restore(saved)
        return current
    if isinstance(current, np.ndarray) and isinstance(saved, np.ndarray):
        return conformed(saved, current.dtype)
    if isinstance(current, list | tuple) and isinstance(saved, list) and len(current) == len(saved):
        return [_restore(*pair) for pair in zip(current, saved, strict=True)]
    if isinstance(current, dict) and isinstance(saved, dict):
        return {key: _restore(current.get(key), item) for key, item in saved.items()}
    return saved
