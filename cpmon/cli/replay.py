"""`cpmon replay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cpmon.cli import options
from cpmon.cli.options import flag

if TYPE_CHECKING:
    from cpmon.monitor import Monitor
    from cpmon.replays import Replay


@options.reads_log
def replay(
    inputs: dict[str, Any],
    report: options.Report = None,
    out: Annotated[Path | None, flag("Write the result rows: .parquet, .csv or .jsonl.", "FILE")] = None,
    as_json: options.Json = False,
    metrics_file: Annotated[
        Path | None, flag("Write metrics for Prometheus's textfile collector.", "FILE")
    ] = None,
    fail_on_alarm: Annotated[
        bool,
        typer.Option(
            "--fail-on-alarm", help="Exit with 1 if an incident is open, or the verdict is failing."
        ),
    ] = False,
    name: Annotated[str | None, flag("The monitor's name in the summary and the metrics.", "NAME")] = None,
    state: Annotated[
        Path | None, flag("Go on from the last run in this folder, and keep this one there.", "DIR")
    ] = None,
    retire: Annotated[
        list[str] | None, flag("With --state: end this model version after the run's rows.", "VERSION")
    ] = None,
    recalibrate: Annotated[
        bool,
        typer.Option("--recalibrate", help="With --state: end by calibrating on the latest labelled rows."),
    ] = False,
    method: Annotated[str | None, flag("auto, which is the default, or a method to pin.", "NAME")] = None,
    detect: Annotated[
        bool, typer.Option("--detect", help="Name the regime under a pinned method too.")
    ] = False,
) -> None:
    """Run a log through a monitor, and say whether coverage holds.

    A value of --set without = names the column that holds the served set.
    """
    from cpmon.cli import terminal
    from cpmon.logs.output import check_target
    from cpmon.replays import replay as run

    if out:
        files = [*(inputs["log"] or ()), *(inputs["labels"] or ()), *filter(None, [inputs["calibration"]])]
        check_target(out, files)
    # A flag that is not given leaves the setting at its default, or as the state folder has it.
    inputs |= {"name": name, "method": method, "detect": detect or None}
    inputs |= {"retire": retire, "recalibrate": recalibrate}
    with terminal.progress() as progress:
        result = run(**inputs, state=state, out=out, keep_rows=False, progress=progress)
    if metrics_file:
        _write_metrics(result.monitor, metrics_file)
    present(result, as_json, report)
    is_open = any(incident["closed"] is None for incident in result.summary["incidents"])
    if fail_on_alarm and (is_open or result.summary["verdict"] == "failing"):
        raise typer.Exit(1)


def present(result: "Replay", as_json: bool, page: Path | None) -> None:
    """Print the summary, and write the report if one is wanted."""
    from cpmon import report
    from cpmon.cli import terminal

    terminal.show(result, as_json)
    if page:
        report.write(result, page)
        typer.echo(f"The report is in {page}", err=True)


def _write_metrics(monitor: "Monitor", path: Path) -> None:
    from prometheus_client import CollectorRegistry, write_to_textfile

    from cpmon.watch.metrics import Collector

    registry = CollectorRegistry()
    registry.register(Collector(monitor, batch=True))
    write_to_textfile(str(path), registry)
