"""`cpmon plugins`."""

import inspect
import json
import re
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cpmon.cli import options

if TYPE_CHECKING:
    from cpmon.plugin.kinds import Plugin

app = typer.Typer(rich_markup_mode=None)
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}


@app.callback(invoke_without_command=True)
def plugins(context: typer.Context, as_json: Json = False) -> None:
    """List the installed plugins and what they promise, or check one."""
    if context.invoked_subcommand:
        return
    from rich.console import Console
    from rich.table import Column, Table

    from cpmon.cli.terminal import text
    from cpmon.plugin.catalogue import Catalogue

    loaded, failed = Catalogue().survey()
    listed = sorted(
        map(_described, loaded.values()), key=lambda entry: (entry["kind"] != "method", entry["kind"])
    )
    if as_json:
        print(json.dumps({"plugins": listed, "failed": failed}, indent=2))
        return
    console = Console(highlight=False)
    for entry in listed:
        console.print(text(entry["name"], "bold"), text(f"({entry['kind']}; {', '.join(entry['tasks'])})"))
        settings = ", ".join(f"{key}={value}" if value else key for key, value in entry["options"].items())
        facts = Table.grid(Column(width=12, justify="right"), Column(overflow="fold"), padding=(0, 2, 0, 0))
        for key, words in (entry | {"options": settings}).items():
            if words and key in ("about", "options", "promise", "assumption"):
                facts.add_row(text(key, "dim"), text(words))
        console.print(facts, "")
    for name, reason in failed.items():
        console.print(text(name, _STYLES["failed"]), text(f"(not loaded): {reason}"))


@app.command()
def check(
    name: Annotated[str, typer.Argument(help="An installed plugin.", show_default=False)],
    settings: options.Set = None,
    as_json: Json = False,
) -> None:
    """Run the conformance suite on a plugin. Exits with 1 if a check fails."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from cpmon import testing
    from cpmon.cli.terminal import text

    with Console(stderr=True).status(text(f"Checking {name}")):
        findings = testing.check(name, options.pairs(settings, "--set"))
    counts = Counter[str](finding.outcome for finding in findings)
    if as_json:
        keys = ("check", "task", "outcome", "detail")
        print(json.dumps([{key: getattr(finding, key) for key in keys} for finding in findings], indent=2))
    else:
        console = Console(highlight=False)
        for task in dict.fromkeys(finding.task for finding in findings):
            table = Table(Column(text(task)), "", "", box=box.SIMPLE_HEAD, pad_edge=False)
            for each in (finding for finding in findings if finding.task == task):
                table.add_row(text(each.check), text(each.outcome, _STYLES[each.outcome]), text(each.detail))
            console.print(table)
        console.print(text(f"{name}: " + ", ".join(f"{counts[outcome]} {outcome}" for outcome in _STYLES)))
    raise typer.Exit(1 if counts["failed"] else 0)


def _described(plugin: "type[Plugin]") -> dict[str, Any]:
    """Return what a plugin's class says of itself. An option's default is spelt as `--set` takes it."""
    from cpmon.plugin.kinds import Plugin

    kind = next((base for base in plugin.__mro__ if Plugin in base.__bases__), Plugin)
    promise, assumption = getattr(plugin, "guarantee", (None, None))
    defaults = {
        key: None if field.is_required() else field.get_default(call_default_factory=True, validated_data={})
        for key, field in plugin.Options.model_fields.items()
    }
    return {
        "name": plugin.name,
        "kind": re.sub(r"(?<=[a-z])(?=[A-Z])", " ", kind.__name__).lower(),
        "tasks": list(plugin.tasks),
        "about": " ".join(inspect.cleandoc(plugin.__doc__ or "").partition("\n\n")[0].split()),
        "options": {key: _spelt(value) for key, value in defaults.items()},
        "promise": promise,
        "assumption": assumption,
    }


def _spelt(value: Any) -> str | None:
    plain = value is None or isinstance(value, str)
    return value if plain else json.dumps(value, separators=(",", ":"), default=str)
