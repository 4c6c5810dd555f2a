"""The policy that lets the method made for the regime issue the set.

The options `patience`, `leeway`, `coarse`, `finite`, `cautious` and `joint` are its own additions to the papers'
methods, and `cpmon_methods.tuning` implements them. A method takes only those options that it declares.
"""

from typing import Any

from cpmon.plugin import Adjuster, Choice, Guarantee, InputError, Options, Policy, Schema, Screen
from cpmon_regimes.spread import Spread
from cpmon_regimes.within import Within

WINDOW = 1000
DRIFT = {"window": 4 * WINDOW, "gammas": (0.001, 0.002, 0.004), "patience": 10, "leeway": 2, "coarse": True}
"""The learned score already follows the drift, so the level takes small steps. The window is long, or a burst
of misses would widen the sets a second time after the score had made up for it."""
_MAY_IDLE = ("split", "weighted", "lp_robust", "dtaci")
"""The methods that learn nothing from their thresholds and never raise: see `Choice.idles`."""


class AutoOptions(Options):
    """The method for each regime."""

    stationary: str = "split"
    covariate_shift: str | None = None
    """By default `weighted`, or `known_acquisition` if `policies` are given."""
    adversarial: str | None = None
    """By default `lp_robust`, or `rscp` if `delta` is given. Naming one also ends the use of `spread`."""
    drift: str = "dtaci"
    within: bool = True
    """Whether to widen the sets of slices that miss too often."""
    # These are handed down to those methods.
    policies: Any = None
    delta: float | None = None
    sigma: float | None = None


class Auto(Policy):
    """Picks a method for each regime. Installing a plugin never changes its table; an option does."""

    name = "auto"
    Options = AutoOptions
    score = "learned"
    guarantee = Guarantee(
        "Any T consecutive labels hold at most alpha T + 85 sqrt(alpha (1 - alpha)) + 4 D + 1 misses.",
        "Labels that are none of the classes are left out. At most D others arrive between a prediction and its own. "
        "Where labels are sampled (label_probability, shared timestamps) or held, only those in the sample count.",
    )

    @classmethod
    def check(cls, options: AutoOptions, alpha: float) -> None:
        if options.sigma is not None and options.delta is None:
            raise InputError("auto: sigma is the noise of rscp, which needs delta too; or write dtaci.sigma")

    @classmethod
    def screen(cls, options: AutoOptions) -> type[Screen] | None:
        return None if options.adversarial else Spread

    @classmethod
    def adjuster(cls, options: AutoOptions) -> type[Adjuster] | None:
        return Within if options.within else None

    @classmethod
    def uses_features(cls, options: AutoOptions) -> bool:
        return options.within

    @classmethod
    def choices(cls, options: AutoOptions, alpha: float, schema: Schema) -> list[Choice]:
        sliding = {"window": WINDOW, "finite": True}
        cautious = sliding | {"cautious": True, "joint": True}
        shift = Choice("weighted", cautious, "reweighting the scores makes up for moved inputs")
        if options.policies is not None:
            why = "the policies that moved the inputs are known"
            shift = Choice("known_acquisition", sliding | {"policies": options.policies}, why)
        attack = Choice("lp_robust", sliding, "it allows for a share of rows that are far out")
        if options.delta is not None:
            # It gets no window, so that its calibration set stays clean.
            budget = {"delta": options.delta, "sigma": options.sigma}
            attack = Choice("rscp", budget, "it allows for any attack within the budget")
        choices = [
            Choice(options.stationary, sliding, "the calibration data fit the traffic"),
            shift._replace(method=options.covariate_shift or shift.method),
            attack._replace(method=options.adversarial or attack.method),
            Choice(options.drift, DRIFT, "it follows the misses as they come"),
        ]
        return [choice._replace(idles=choice.method in _MAY_IDLE) for choice in choices]
