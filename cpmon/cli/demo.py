"""`cpmon demo`."""

from typing import Annotated

import typer

from cpmon.cli import options


def demo(
    seed: Annotated[int, typer.Option(help="Seeds the simulation.", min=0)] = 0,
    as_json: options.Json = False,
) -> None:
    """Watch a simulated delivery-time model pass through all four regimes."""
    from cpmon import simulator
    from cpmon.cli import terminal
    from cpmon.replays import replay

    if not as_json:
        terminal.tell_story(simulator.STORY)
    with terminal.progress() as report:
        log = simulator.deliveries(seed)
        result = replay(
            log, warmup=simulator.WARMUP, label_delay=simulator.DELAY, progress=report, name="eta"
        )
    terminal.show(result.summary, as_json)
