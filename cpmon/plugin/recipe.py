"""Resolves a configuration into plugin classes and their options. A recipe is data: it holds no state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cpmon.config import Config, validated
from cpmon.errors import InputError, guarded
from cpmon.plugin.adjusters import Adjuster
from cpmon.plugin.answerers import Answerer
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.kinds import Choice, Detector, Method, Need, Plugin, Policy, Schema, Score
from cpmon.plugin.observers import Observer
from cpmon.plugin.screens import Screen

HOOKS = ("weight", "level_update", "threshold_correction")
FIXED_SCORES = {False: "absolute", True: "lac"}
"""The score that is used unless another is chosen, for regression and for classes."""
DEFAULT_OBSERVERS = ("slices", "alarms", "blind", "data", "estimate", "performance", "recent", "examples")
"""In the order in which they are called. Those of the user come before the last, which completes every incident."""

Kind = TypeVar("Kind", bound=Plugin, covariant=True)


@dataclass(frozen=True)
class PluginSpec(Generic[Kind]):
    """A plugin and its options."""

    plugin: type[Kind]
    options: Any
    hooks: tuple[str, ...] = ()
    """The hooks that a method contributes."""


@dataclass(frozen=True)
class CandidateSpec:
    """One candidate: a score, and the methods whose hooks act on it."""

    name: str
    score: PluginSpec[Score]
    methods: tuple[PluginSpec[Method], ...]
    window: int | None
    why: str = ""
    idles: bool = False


class Recipe:
    """The plugins of one monitor, for rows of one schema."""

    def __init__(
        self, config: Config, catalogue: Catalogue, schema: Schema, alpha: float, forecasts: bool
    ) -> None:
        """Without `forecasts` the rows have no outputs to make sets from, so only the observers run."""
        self.alpha, self.forecasts = alpha, forecasts
        self.config, self._catalogue, self._schema = config, catalogue, schema
        self._takers: dict[str, set[str]] = {key: set() for key in config.options}
        self._known: set[str] = set()
        self._reserved: set[str] = set()

        self.policy: PluginSpec[Policy] | None = None
        self.screen: type[Screen] | None = None
        self.adjuster: type[Adjuster] | None = None
        choices: Sequence[Choice] = [Choice(config.method)]
        score = config.score
        policy = find_policy(config.method, catalogue)
        if policy is not None:
            self.policy = self._spec(policy)
            self._reserved = set(policy.Options.model_fields)
            choices = guarded(policy.name, policy.choices, self.policy.options, alpha, schema)
            self.screen = guarded(policy.name, policy.screen, self.policy.options)
            self.adjuster = guarded(policy.name, policy.adjuster, self.policy.options)
            score = score or policy.score
        fixed = FIXED_SCORES[schema.classify]
        self.candidates = [self._candidate(choice, score or fixed) for choice in choices]
        # The baseline and the detector need a score that never adapts.
        chosen = self._score(config.score or fixed)
        self.fixed = chosen if chosen.plugin.pure else self._score(fixed)
        detectors = dict.fromkeys(config.detector) if self.policy or config.detect else ()
        self.detectors = [self._spec(catalogue.find(name, "detector", Detector)) for name in detectors]
        self.answerer: PluginSpec[Answerer] | None = None
        """Only the first alpha's pipelines have it, since answers do not depend on alpha."""
        if config.max_error:
            answerer = self._spec(catalogue.find(config.answerer, "answerer", Answerer))
            self.answerer = answerer if alpha == config.alpha[0] else None
        further = (*["answers"] * bool(config.max_error), *config.observers)
        names = dict.fromkeys((*DEFAULT_OBSERVERS[:-1], *further, DEFAULT_OBSERVERS[-1]))
        observers = [self._spec(catalogue.find(name, "observer", Observer)) for name in names]
        self.observers = [spec for spec in observers if spec.plugin.every_alpha or alpha == config.alpha[0]]
        self._check_options()

    def specs(self) -> Iterator[PluginSpec[Plugin]]:
        yield from self.observers
        if not self.forecasts:
            return
        yield self.fixed
        for candidate in self.candidates:
            yield candidate.score
            yield from candidate.methods
        yield from filter(None, (self.policy, *self.detectors, self.answerer))

    def needs(self) -> list[Need]:
        """Return the further columns to read, and refuse plugins that do not suit the task."""
        task = "classification" if self._schema.classify else "regression"
        if self.config.calibrate_per == "class" and self.forecasts and not self._schema.classify:
            raise InputError("these rows are a regression's, so they cannot be calibrated per class")
        if self.config.max_error and not (self.forecasts and self._schema.classify):
            raise InputError(
                "max_error needs a classifier's probabilities, and these rows have none; leave it out"
            )
        needs: dict[str, Need] = {}
        for spec in self.specs():
            if task not in spec.plugin.tasks:
                raise InputError(f"{spec.plugin.name!r} does not serve {task}, which these rows call for")
            for need in guarded(spec.plugin.name, spec.plugin.needs, spec.options, self._schema):
                needs.setdefault(need.name, need)
        return list(needs.values())

    def feature_readers(self) -> set[str]:
        """Return the names of the plugins that read features."""
        plugins = ((spec.plugin, spec.options) for spec in self.specs())
        return {each.name for each, options in plugins if guarded(each.name, each.uses_features, options)}

    def _candidate(self, choice: Choice, score: str) -> CandidateSpec:
        found = find_methods(choice.method, self._catalogue)
        methods = tuple(self._spec(plugin, choice.options, hooks) for plugin, hooks in found)
        windows = [window for spec in methods if (window := getattr(spec.options, "window", None))]
        inherited: dict[str, Any] = {}
        for spec in methods:
            if required := guarded(spec.plugin.name, spec.plugin.score_name, spec.options):
                if self.policy is None and self.config.score not in (None, required):
                    known = ", ".join(spec.plugin.Options.model_fields)
                    raise InputError(
                        f"{spec.plugin.name!r} brings its own score, so none can be chosen; its options are {known}"
                    )
                score, inherited = required, dict(spec.options)
        # A method that offers no window keeps a calibration set of its own.
        slides = all("window" in spec.plugin.Options.model_fields for spec in methods)
        window = max(windows, default=None) if slides else None
        return CandidateSpec(
            choice.method, self._score(score, inherited), methods, window, choice.why, choice.idles
        )

    def _score(self, name: str, inherited: Mapping[str, Any] | None = None) -> PluginSpec[Score]:
        return self._spec(self._catalogue.find(name, "score", Score), inherited)

    def _spec(
        self, plugin: type[Kind], defaults: Mapping[str, Any] | None = None, hooks: tuple[str, ...] = ()
    ) -> PluginSpec[Kind]:
        """Give a plugin the options it declares: the defaults handed down, then the user's."""
        declared = plugin.Options.model_fields
        values = {name: value for name, value in (defaults or {}).items() if name in declared}
        self._known.update(declared)
        for name in declared:
            bare = [] if name in self._reserved else [name]
            for key in (*bare, f"{plugin.name}.{name}"):
                if key in self.config.options:
                    values[name] = self.config.options[key]
                    # All methods share the window, and a score may inherit a method's option.
                    inherits = issubclass(plugin, Score) and name in (defaults or ())
                    self._takers[key].add("" if name == "window" or inherits else plugin.name)
        return PluginSpec(plugin, validated(plugin.Options, values, f"{plugin.name}: "), hooks)

    def _check_options(self) -> None:
        for key, takers in self._takers.items():
            if not takers:
                known = ", ".join(sorted(self._known))
                raise InputError(
                    f"unknown option {key!r} for method {self.config.method!r}; it takes {known}"
                )
            if len(takers - {""}) > 1:
                spellings = " or ".join(f"{name}.{key}" for name in sorted(takers - {""}))
                raise InputError(f"the option {key!r} is ambiguous here; write {spellings}")


def find_policy(name: str, catalogue: Catalogue) -> type[Policy] | None:
    if name in catalogue.names() and issubclass(plugin := catalogue.load(name), Policy):
        return plugin
    return None


def find_methods(name: str, catalogue: Catalogue) -> list[tuple[type[Method], tuple[str, ...]]]:
    """Return the methods in a name such as `nexcp+aci+lp_robust:threshold_correction`, and the hooks of each."""
    found: list[tuple[type[Method], tuple[str, ...]]] = []
    providers: dict[str, str] = {}
    for term in name.split("+"):
        method, _, only = term.strip().partition(":")
        plugin = catalogue.find(method, "method", Method, Policy)
        if not issubclass(plugin, Method):
            raise InputError(f"{method!r} picks among methods, so it cannot be a part of {name!r}")
        hooks = tuple(hook for hook in HOOKS if hasattr(plugin, hook))
        if only and only not in hooks:
            raise InputError(f"{method!r} has no hook {only!r}; it has {', '.join(hooks) or 'none'}")
        hooks = (only,) if only else hooks
        for hook in hooks:
            if hook in providers:
                raise InputError(
                    f"{providers[hook]!r} and {method!r} both provide {hook}; drop one, "
                    "or take a single hook of a method as in 'aci+lp_robust:threshold_correction'"
                )
            providers[hook] = method
        found.append((plugin, hooks))
    return found


def check(config: Config, catalogue: Catalogue) -> None:
    """Refuse unknown names and wrong options before any row has shown the task."""
    for alpha in config.alpha:
        try:
            recipe = Recipe(config, catalogue, Schema(False, (), ("x",), ()), alpha, True)
        except InputError as error:
            try:
                recipe = Recipe(config, catalogue, Schema(True, ("a", "b"), ("x",), ()), alpha, True)
            except InputError:
                raise error from None
        for spec in recipe.specs():
            guarded(spec.plugin.name, spec.plugin.check, spec.options, alpha)
