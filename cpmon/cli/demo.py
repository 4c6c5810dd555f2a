"""`cpmon demo`."""

from typing import Annotated

import typer

from cpmon.cli import options
from cpmon.cli.replay import present


def demo(
    seed: Annotated[int, typer.Option(help="Seeds the simulation.", min=0)] = 0,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Watch a simulated delivery-time model pass through all four regimes."""
    from cpmon import simulator
    from cpmon.cli import terminal
    from cpmon.replays import replay

    if not as_json:
        terminal.show_phases(simulator.PHASES)
    with terminal.progress() as progress:
        log = simulator.deliveries(seed)
        result = replay(
            log, warmup=simulator.WARMUP, label_delay=simulator.DELAY, progress=progress, name="eta"
        )
    present(result, as_json, report)
