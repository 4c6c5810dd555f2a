"""Runs every check on every task of a plugin."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from cpmon.errors import CalibrationWarning, InputError
from cpmon.plugin import Answerer, Detector, Method, Observer, Plugin, Policy, Score
from cpmon.plugin.catalogue import Catalogue
from cpmon.testing.checks import CHECKS, OBSERVER_CHECKS, Broken, Skipped
from cpmon.testing.trial import Trial

Outcome = Literal["passed", "failed", "skipped"]


class Finding(NamedTuple):
    """The outcome of one check on one task."""

    check: str
    task: str
    outcome: Outcome
    detail: str
    """What went wrong and how to mend it, why the check was skipped, or a figure."""
    error: Exception | None = None
    """What made it fail, with its traceback."""


def check(plugin: type[Plugin] | str, options: Mapping[str, Any] | None = None) -> list[Finding]:
    """Check a plugin, given as its class or its installed name. `options` go over those of its `example`."""
    catalogue = Catalogue([] if isinstance(plugin, str) else [plugin])
    found = catalogue.find(plugin if isinstance(plugin, str) else plugin.name, "plugin", Plugin)
    known = issubclass(found, Score | Method | Detector | Policy | Observer | Answerer)
    checks = OBSERVER_CHECKS if issubclass(found, Observer) else CHECKS
    findings = []
    for task in found.tasks:
        trial = Trial(found, task, options or {})
        obstacle = None if known else "It is no score, method, detector, policy, answerer or observer."
        for each in checks:
            finding = Finding(each.__name__, task, "skipped", obstacle) if obstacle else _attempt(each, trial)
            if each is checks[0] and finding.outcome == "failed":
                obstacle = "It does not run."
            findings.append(finding)
    return findings


def assert_conforms(plugin: type[Plugin] | str, options: Mapping[str, Any] | None = None) -> None:
    """Raise an `AssertionError` that lists the failed checks, if there are any."""
    if failed := [finding for finding in check(plugin, options) if finding.outcome == "failed"]:
        lines = [f"{finding.check} ({finding.task}): {finding.detail}" for finding in failed]
        raise AssertionError("\n".join(lines)) from failed[0].error


def _attempt(each: Callable[[Trial], str | None], trial: Trial) -> Finding:
    which = each.__name__, trial.task
    try:
        with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
            return Finding(*which, "passed", each(trial) or "")
    except Skipped as reason:
        return Finding(*which, "skipped", str(reason))
    except Broken as error:
        return Finding(*which, "failed", str(error), error)
    except InputError as error:
        remedy = "A plugin that needs options or columns gives them in its class method `example`."
        return Finding(*which, "failed", f"{error}. {remedy}", error)
    except Exception as error:
        return Finding(*which, "failed", f"{type(error).__name__}: {error}", error)
