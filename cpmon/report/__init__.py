"""Self-contained pages on a monitor, and comparisons of methods on a log."""

from cpmon.report.comparison import compare
from cpmon.report.pages import html, write

__all__ = ["compare", "html", "write"]
