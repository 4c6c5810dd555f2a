"""What to tell a user whose log shows no model output."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from cpmon.inputs.cells import parsed
from cpmon.inputs.names import Names, plain
from cpmon.inputs.nested import flatten
from cpmon.inputs.tables import as_text


def no_outputs(row: Mapping[str, Any], names: Names) -> str:
    """Show the fields of a first row that has no model output, and flags to start from."""
    fields = {path: value for name, cell in row.items() for path, value in flatten(name, parsed(cell), set())}
    shown = ", ".join(f"{name[:60]!r} = {_short(value)}" for name, value in list(fields.items())[:40])
    numbers = {
        name: number
        for name, value in fields.items()
        if not names.is_known(name) and (number := _number(value)) is not None
    }
    wanted = [repr(name) for role in ("prediction", "lower", "set") for name in names.of(role)]
    flags = " ".join(map(shlex.quote, _suggestion(numbers)))
    return (
        f"no model output found: there is no column {', '.join(wanted)} or '{names.prefix}<class>'. "
        f"The first row has {shown or 'nothing'}{', ...' * (len(fields) > 40)}. "
        "Name the outputs with --prediction, --probabilities, --logits, --lower and --upper, or --set"
        + (f"; for a start: {flags}" if flags else "")
    )


def _short(value: Any) -> str:
    return repr(value[:30] if isinstance(value, str) else value if _number(value) else as_text(value))


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _suggestion(numbers: dict[str, float]) -> list[str]:
    if ranked := [name for name in numbers if name.endswith(".0.score")]:
        return ["--probabilities", ranked[0].removesuffix(".0.score")]
    groups: dict[str, list[str]] = {}
    for name in numbers:
        groups.setdefault(name.rpartition(".")[0], []).append(name)
    lone, flags = groups.pop("", []), list[str]()
    for group, members in groups.items():
        values = [numbers[name] for name in members]
        if min(values) >= 0 and abs(sum(values) - 1) < 1e-3:
            return ["--probabilities", group]
        if "logit" in plain(group):
            return ["--logits", group]
        if len(values) == 2 and values[0] <= values[1] and not flags:
            flags = ["--lower", members[0], "--upper", members[1]]
        else:
            lone += members
    likely = [name for name in lone if re.search("pred|point|out|score|hat|mean|value", plain(name))]
    return [word for name in (likely or lone)[:1] for word in ("--prediction", name)] + flags
