"""The conformance suite for plugins.

>>> [finding.outcome for finding in check("absolute") if finding.check == "scores_invert"]
['passed']
"""

from cpmon.testing.rows import example_rows
from cpmon.testing.suite import Finding, assert_conforms, check

__all__ = ["Finding", "assert_conforms", "check", "example_rows"]
