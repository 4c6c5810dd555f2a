"""State as a tree of arrays and JSON values, which is all that cpmon ever stores."""

from typing import Any, ClassVar

import numpy as np

from cpmon.errors import PluginError

_PLAIN = (np.ndarray, int, float, str, type(None), np.generic)


class Stateful:
    """An object whose changing attributes are named in `state`.

    Each holds an array, a JSON value, another `Stateful`, or a list or dict of those. To resume,
    the object is constructed afresh and these attributes are set.
    """

    state: ClassVar[tuple[str, ...]] = ()

    def export(self) -> dict[str, Any]:
        """Return the state. Its arrays are the live ones: see `duplicate`."""
        try:
            return {name: _export(getattr(self, name)) for name in self.state}
        except (TypeError, AttributeError) as error:
            raise PluginError(
                f"the state of {getattr(self, 'name', self)!r} cannot be kept: {error}"
            ) from error

    def restore(self, saved: dict[str, Any]) -> None:
        """Take over what `export` returned."""
        for name in self.state:
            setattr(self, name, _restore(getattr(self, name, None), saved[name]))


def duplicate(tree: Any) -> Any:
    """Copy exported state, so that it stays as it is while its owner moves on."""
    if isinstance(tree, dict):
        return {key: duplicate(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [duplicate(value) for value in tree]
    return tree.copy() if isinstance(tree, np.ndarray) else tree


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
    if isinstance(current, list | tuple) and current and isinstance(current[0], Stateful):
        return [_restore(*pair) for pair in zip(current, saved, strict=True)]
    if isinstance(current, dict) and any(isinstance(item, Stateful) for item in current.values()):
        return {key: _restore(current.get(key), item) for key, item in saved.items()}
    return saved
