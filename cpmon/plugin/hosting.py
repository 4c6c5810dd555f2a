"""How plugins are built, registered with pluggy, fed at their own pace, and blamed."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import pluggy

from cpmon.engine.block import Block
from cpmon.engine.jit import Array, Floats
from cpmon.engine.state import Stateful
from cpmon.errors import PluginError, guarded
from cpmon.plugin import hookspecs
from cpmon.plugin.kinds import Plugin, Setup
from cpmon.plugin.recipe import HOOKS, PluginSpec

Kind = TypeVar("Kind", bound=Plugin)
OBSERVER_HOOKS = ("observe", "set_aside", "restart", "forget", "review", "assess")
_ARRAY, _FLOAT = np.ndarray, np.dtype(np.float64)


class _Hooks:
    """Shows pluggy these functions and nothing else, since it inspects every name that it is shown."""

    def __init__(self, functions: dict[str, Any]) -> None:
        vars(self).update(functions)

    def __dir__(self) -> list[str]:
        return list(vars(self))


_KNOWN = ("score", *HOOKS, *OBSERVER_HOOKS)


def build(spec: PluginSpec[Kind], setup: Setup) -> Kind:
    """Make an instance whose pending columns are its own."""
    own = replace(setup, owner=f"{setup.owner}/{spec.plugin.name}")
    return guarded(spec.plugin.name, spec.plugin, own, spec.options)


def register(specified: tuple[str, ...], plugins: list[tuple[Plugin, tuple[str, ...]]]) -> pluggy.HookRelay:
    """Register the chosen hooks of each plugin with a manager of their own, which has the `specified` ones."""
    manager = pluggy.PluginManager("cpmon")
    specifications: Any = _Hooks({name: getattr(hookspecs, name) for name in specified})
    manager.add_hookspecs(specifications)
    for plugin, hooks in plugins:
        members = {name: getattr(type(plugin), name) for name in dir(type(plugin)) if name[0] != "_"}
        marked = {name for name, member in members.items() if hasattr(member, "cpmon_impl")}
        for name in set(hooks) - marked:
            raise PluginError(f"plugin {plugin.name!r} has a method {name} without @hookimpl; add it")
        # Misspelt hooks are registered too, for `check_pending` to find.
        chosen = {name: getattr(plugin, name) for name in marked if name in hooks or name not in _KNOWN}
        try:
            manager.register(_Hooks(chosen), plugin.name)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise PluginError(f"plugin {plugin.name!r} does not fit the hooks: {error}") from error
    return manager.hook


def bound(hook: pluggy.HookCaller, provider: pluggy.HookImpl) -> Callable[..., Any]:
    """Return a function that takes a hook's arguments in their order, and passes on those that a provider names.

    pluggy has checked the provider, but is not in the way of each call, which saves 22% of a single event under `aci`.
    """
    assert hook.spec is not None
    function, places = provider.function, [hook.spec.argnames.index(name) for name in provider.argnames]
    if places == list(range(len(hook.spec.argnames))):
        return function
    if places == list(range(len(places))):
        return lambda *arguments: function(*arguments[: len(places)])
    pick = itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
    return lambda *arguments: function(*pick(arguments))


def sole(hook: pluggy.HookCaller) -> Any:
    """Return the `bound` provider of a hook that has at most one, or None."""
    return next((bound(hook, provider) for provider in hook.get_hookimpls()), None)


def floats(answer: Any, shape: tuple[int, ...]) -> Floats:
    """Return a hook's answer as the one array type that the scans are compiled for."""
    if type(answer) is not _ARRAY or answer.dtype is not _FLOAT or not answer.flags.carray:
        answer = np.array(answer, _FLOAT, order="C")
    if answer.shape != shape:
        raise ValueError(f"it returned shape {answer.shape}, where {shape} is needed")
    return answer  # type: ignore[no-any-return]


class Pacer(Stateful):
    """Counts the events that one stage has seen, and cuts its blocks where its plugins ask for it."""

    state = {"events": "events"}

    def __init__(self, plugins: Iterable[Plugin], longest: int = 2**62) -> None:
        self.events, self._longest = 0, longest
        self._cutters = [each for each in plugins if each.period or type(each).span is not Plugin.span]

    def takes_whole(self, block: Block) -> bool:
        """Whether the block needs no cut. If so, it counts as seen."""
        total, block.start = len(block.slot), self.events
        if total > self._longest or (self._cutters and self._span(block) < total):
            return False
        self.events += total
        return True

    def run(self, step: Callable[..., Array], block: Block, *arrays: Array | None) -> Array:
        """Return `step(block, *arrays)`, computed piece by piece. The arrays have one entry per event."""
        if self.takes_whole(block):
            return step(block, *arrays)
        results, done, total = [], 0, len(block)
        while done < total:
            rest = block.take(slice(done, done + self._longest))
            rest.start = self.events
            span = slice(done, done + min(self._span(rest), len(rest)))
            piece = block.take(span)
            piece.start = self.events
            results.append(step(piece, *(None if array is None else array[span] for array in arrays)))
            self.events, done = self.events + len(piece), span.stop
        return np.concatenate(results)

    def _span(self, block: Block) -> int:
        span = len(block.slot)
        for plugin in self._cutters:
            span = min(span, guarded(plugin.name, plugin.span, block))
        return max(span, 1)
