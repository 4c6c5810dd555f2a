"""`cpmon compare`."""

from typing import Annotated, Any

from cpmon.cli import options


@options.reads_log
def compare(
    inputs: dict[str, Any],
    method: Annotated[
        list[str] | None, options.flag("Compare only these, such as aci or nexcp+aci. Repeat it.", "NAME")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a log through every method that can take it, and rank them.

    Each method gets those options of --set that it declares.
    """
    from cpmon import report
    from cpmon.cli import terminal

    with terminal.progress() as progress:
        comparison = report.compare(**inputs, methods=method, progress=progress)
    terminal.show_comparison(comparison, as_json)
