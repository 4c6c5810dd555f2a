"""The Prometheus alert rules of `rules.yml`, fitted to a site."""

import re
from importlib.resources import files

from cpmon.errors import InputError

RUNBOOK = "docs/metrics.md"
_MATCHER = r'\s*[A-Za-z_]\w*\s*(=|!=|=~|!~)\s*"([^"\\]|\\.)*"\s*'


def rules(selector: str = "", runbook: str = RUNBOOK) -> str:
    """Return the rules, with `selector` on every metric and links to `runbook`."""
    if selector and not (selector.isprintable() and re.fullmatch(f"{_MATCHER}(,{_MATCHER})*", selector)):
        raise InputError(f"""--selector takes matchers such as job="cpmon",env="prod", not {selector!r}""")
    if not re.fullmatch(r"[\w:/.?=&%+~@-]+", runbook):
        raise InputError(f"--runbook takes an address without spaces, quotes or a # part, not {runbook!r}")

    def fit(found: re.Match[str]) -> str:
        if found[0] == RUNBOOK:
            return runbook
        own = f", {found[2]}" if found[2] else ""
        return f"{found[1]}{{{selector}{own}}}" if selector else found[0]

    text = (files("cpmon.service") / "rules.yml").read_text("utf-8")
    return re.sub(rf"\b(cpmon_\w+)(?:\{{([^}}]*)\}})?|{RUNBOOK}", fit, text)
