"""Finds plugins by name, in the entry-point group `cpmon`. Only those asked for are imported."""

from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

from cpmon.errors import InputError, PluginError
from cpmon.plugin.kinds import Plugin

Kind = TypeVar("Kind", bound=Plugin)


@cache
def _installed() -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group="cpmon"):
        found.setdefault(entry.name, []).append(entry)
    return found


class Catalogue:
    """The installed plugins, and any that were handed to one monitor. It holds classes, never state."""

    def __init__(self, extra: Iterable[type[Plugin]] = ()) -> None:
        self._extra: dict[str, type[Plugin]] = {}
        for plugin in extra:
            name = _checked(plugin, repr(plugin)).name
            if self._extra.setdefault(name, plugin) is not plugin or (
                name in _installed() and _load(name) is not plugin
            ):
                raise PluginError(f"two plugins are named {name!r}; rename {plugin.__qualname__}")

    def names(self) -> list[str]:
        return sorted({*_installed(), *self._extra})

    def load(self, name: str) -> type[Plugin]:
        return self._extra.get(name) or _load(name)

    def find(self, name: str, word: str, *kinds: type[Kind]) -> type[Kind]:
        """Return the plugin of this name, which must be of one of the kinds that `word` describes."""
        if name in self._extra or name in _installed():
            plugin = self.load(name)
            if issubclass(plugin, kinds):
                return plugin
        known = [name for name, plugin in self.survey()[0].items() if issubclass(plugin, kinds)]
        guess = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name.lower(), known, 1))
        raise InputError(f"unknown {word} {name!r}; choose from {', '.join(known)}.{guess}")

    def survey(self) -> tuple[dict[str, type[Plugin]], dict[str, str]]:
        """Import everything. Return the plugins that load, and for the others why they do not."""
        loaded, failed = {}, {}
        for name in self.names():
            try:
                loaded[name] = self.load(name)
            except PluginError as error:
                failed[name] = str(error)
        return loaded, failed


@cache
def _load(name: str) -> type[Plugin]:
    entry, *others = _installed()[name]
    if others:
        homes = " and ".join(each.value for each in (entry, *others))
        raise PluginError(f"two plugins are named {name!r}: {homes}. Uninstall or rename one")
    try:
        loaded = entry.load()
    except Exception as error:
        raise PluginError(f"plugin {name!r} ({entry.value}) failed to import: {error!r}") from error
    plugin = _checked(loaded, entry.value)
    if plugin.name != name:
        raise PluginError(
            f"the entry point {name!r} leads to a plugin named {plugin.name!r}; make them agree"
        )
    return plugin


def _checked(plugin: object, origin: str) -> type[Plugin]:
    if not (isinstance(plugin, type) and issubclass(plugin, Plugin) and hasattr(plugin, "name")):
        raise PluginError(
            f"{origin} is not a plugin: subclass one of the kinds in cpmon.plugin and give it a name"
        )
    return plugin
