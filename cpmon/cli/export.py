"""`cpmon export`."""

import json
from typing import Annotated

import typer

from cpmon.service import alerts, dashboard

app = typer.Typer(help="Write alert rules or a dashboard to standard output.", no_args_is_help=True)


@app.command()
def rules(
    selector: Annotated[
        str, typer.Option(help='Label matchers for every metric, such as job="cpmon".', metavar="MATCHERS")
    ] = "",
    runbook: Annotated[
        str, typer.Option(help="Where your people can read the runbook.", metavar="URL")
    ] = alerts.RUNBOOK,
) -> None:
    """Prometheus alert rules, as YAML."""
    print(alerts.rules(selector, runbook), end="")


@app.command()
def grafana() -> None:
    """A Grafana dashboard, as JSON."""
    print(json.dumps(dashboard.document(), indent=2))
