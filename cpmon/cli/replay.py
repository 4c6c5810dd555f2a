"""`cpmon replay`."""

from pathlib import Path
from typing import Annotated

import typer

from cpmon.cli import options
from cpmon.cli.options import column


def replay(
    logs: options.Logs,
    labels: options.Labels = None,
    calibration: options.Calibration = None,
    warmup: options.Warmup = None,
    label_delay: options.LabelDelay = None,
    log_format: options.Format = None,
    read: options.Read = None,
    alpha: Annotated[float, typer.Option(help="The target miss rate.")] = 0.1,
    method: Annotated[str, typer.Option(help="auto, or a method to pin.", metavar="NAME")] = "auto",
    score: options.Score = None,
    settings: options.Set = None,
    detect: Annotated[
        bool, typer.Option("--detect", help="Name the regime under a pinned method too.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Seeds the scores that are randomised.")] = 0,
    name: Annotated[str | None, typer.Option(help="The monitor's name; by default the log's.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the result rows: .parquet, .csv or .jsonl.")] = None,
    as_json: options.Json = False,
    id: Annotated[str | None, column("the id")] = None,
    prediction: Annotated[str | None, column("the model's number")] = None,
    probabilities: Annotated[
        str | None, typer.Option(help="What precedes the class in probability columns.", metavar="PREFIX")
    ] = None,
    features: Annotated[
        str | None, typer.Option(help="The features, as in a,b,c*.", metavar="COLUMNS")
    ] = None,
    lower: Annotated[str | None, column("the served lower bound")] = None,
    upper: Annotated[str | None, column("the served upper bound")] = None,
    label: Annotated[str | None, column("the outcome")] = None,
    timestamp: Annotated[str | None, column("the time of the prediction")] = None,
    label_timestamp: Annotated[str | None, column("the time when the label was known")] = None,
) -> None:
    """Run a log through a monitor, and say whether coverage holds.

    A value of --set without = names the column that holds the served set.
    """
    from cpmon.cli import terminal
    from cpmon.logs.output import check_target, write_table
    from cpmon.replays import replay as run

    if out:
        check_target(out, [*logs, *(labels or ()), *filter(None, [calibration])])
    served = [word for word in settings or () if "=" not in word]
    with terminal.progress() as report:
        result = run(
            logs,
            labels=labels,
            calibration=calibration,
            warmup=warmup,
            label_delay=label_delay,
            format=log_format,
            reading=options.pairs(read, "--read"),
            progress=report,
            name=name or Path(logs[0]).stem[:200] or None,
            alpha=alpha,
            method=method,
            score=score,
            options=options.pairs([word for word in settings or () if "=" in word], "--set"),
            detect=detect,
            seed=seed,
            id=id,
            prediction=prediction,
            probabilities=probabilities,
            features=features,
            lower=lower,
            upper=upper,
            set=served[-1] if served else None,
            label=label,
            timestamp=timestamp,
            label_timestamp=label_timestamp,
        )
    if out:
        write_table(result.rows, out)
    terminal.show(result.summary, as_json)
