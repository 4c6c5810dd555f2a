"""`cpmon replay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cpmon.cli import options
from cpmon.cli.options import column, flag

if TYPE_CHECKING:
    from cpmon.monitor import Monitor


def replay(
    logs: options.Logs,
    labels: options.Labels = None,
    calibration: options.Calibration = None,
    warmup: options.Warmup = None,
    label_delay: options.LabelDelay = None,
    log_format: options.Format = None,
    read: options.Read = None,
    alpha: Annotated[
        list[float] | None, flag("The target miss rate, 0.1 by default. Repeat it for nested sets.", "A")
    ] = None,
    method: Annotated[str | None, flag("auto, which is the default, or a method to pin.", "NAME")] = None,
    score: options.Score = None,
    settings: options.Set = None,
    detect: Annotated[
        bool, typer.Option("--detect", help="Name the regime under a pinned method too.")
    ] = False,
    by: Annotated[str | None, flag("Monitor each value of this column independently.", "COLUMN")] = None,
    segment: Annotated[str | None, flag("Report coverage for each value of this column.", "COLUMN")] = None,
    calibrate_per: Annotated[
        str | None, flag("Give each segment or class its own threshold, or pool all.", "WHAT")
    ] = None,
    max_segments: Annotated[
        int | None, flag("How many segments are kept apart, 100 by default.", "N")
    ] = None,
    max_pending: Annotated[int | None, flag("How many predictions may await a label.", "N")] = None,
    label_horizon: Annotated[
        str | None, flag("The time within which labels come, if not to be estimated.", "TIME")
    ] = None,
    seed: Annotated[int | None, flag("Seeds the scores that are randomised.", "N")] = None,
    name: Annotated[str | None, flag("The monitor's name in the summary and the metrics.", "NAME")] = None,
    state: Annotated[
        Path | None, flag("Go on from the last run in this folder, and keep this one there.", "DIR")
    ] = None,
    out: Annotated[Path | None, flag("Write the result rows: .parquet, .csv or .jsonl.", "FILE")] = None,
    metrics_file: Annotated[
        Path | None, flag("Write metrics for Prometheus's textfile collector.", "FILE")
    ] = None,
    fail_on_alarm: Annotated[
        bool, typer.Option("--fail-on-alarm", help="Exit with 1 if the verdict is failing.")
    ] = False,
    as_json: options.Json = False,
    id: Annotated[list[str] | None, column("the id, or several, as in store,day")] = None,
    prediction: Annotated[str | None, column("the model's number")] = None,
    probabilities: Annotated[
        str | None, flag("What precedes the class in probability columns.", "PREFIX")
    ] = None,
    features: Annotated[str | None, flag("The features, as in a,b,c*.", "COLUMNS")] = None,
    lower: Annotated[str | None, column("the served lower bound")] = None,
    upper: Annotated[str | None, column("the served upper bound")] = None,
    label: Annotated[str | None, column("the outcome")] = None,
    timestamp: Annotated[str | None, column("the time of the prediction")] = None,
    label_timestamp: Annotated[str | None, column("the time when the label was known")] = None,
    label_probability: Annotated[
        str | None, column("the chance that the row was picked for labelling")
    ] = None,
    model_version: Annotated[str | None, column("the version of the model that answered")] = None,
) -> None:
    """Run a log through a monitor, and say whether coverage holds.

    A value of --set without = names the column that holds the served set.
    """
    given = dict(locals())
    from cpmon.cli import terminal
    from cpmon.config import Config
    from cpmon.logs.output import check_target
    from cpmon.replays import replay as run

    if out:
        check_target(out, [*logs, *(labels or ()), *filter(None, [calibration])])
    # A flag that is not given leaves the setting at its default, or as the state folder has it.
    config = {key: value for key, value in given.items() if key in Config.model_fields and key != "warmup"}
    config |= {"id": id and ",".join(id), "detect": detect or None}
    config["options"] = options.pairs([word for word in settings or () if "=" in word], "--set") or None
    config["set"] = next((word for word in settings or () if "=" not in word), None)
    with terminal.progress() as report:
        result = run(
            logs,
            labels=labels,
            calibration=calibration,
            warmup=warmup,
            label_delay=label_delay,
            format=log_format,
            reading=options.pairs(read, "--read"),
            state=state,
            out=out,
            keep_rows=False,
            progress=report,
            **config,
        )
    if metrics_file:
        _write_metrics(result.monitor, metrics_file)
    terminal.show(result.summary, as_json)
    if fail_on_alarm and result.summary["verdict"] == "failing":
        raise typer.Exit(1)


def _write_metrics(monitor: "Monitor", path: Path) -> None:
    from prometheus_client import CollectorRegistry, write_to_textfile

    from cpmon.metrics import Collector

    registry = CollectorRegistry()
    registry.register(Collector(monitor))
    write_to_textfile(str(path), registry)
