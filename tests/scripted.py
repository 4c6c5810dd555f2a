"""Incidents on demand."""

import numpy as np

import cpmon
from cpmon.plugin import Observer, hookimpl
from serving import CALIBRATION

START = 1_700_000_000
"""14 November 2023, 22:13:20 UTC."""


def replayed(*script, rows=600, dated=True, **settings):
    """Replay healthy rows an hour apart. Each of `script` is an incident's keywords, with `closed` if it has ended."""

    class Script(Observer):
        name, state, done = "script", ("done",), False

        @hookimpl
        def observe(self):
            for each in [] if self.done else script:
                details = {"what": "Something broke."} | each
                closed = details.pop("closed", False)
                number = self.setup.incidents.open(**details)
                if closed:
                    self.setup.incidents.close(number)
            self.done = True

    row = np.arange(rows)
    log = {"prediction": 0.0 * row, "label": 99.0 * (row % 10 == 9), "shop": row % 2}
    log |= {"timestamp": START + 3600 * row} if dated else {}
    settings |= {"method": "split", "observers": "script", "plugins": [Script]}
    return cpmon.replay(
        log, calibration=[row | {"shop": shop} for row in CALIBRATION for shop in (0, 1)], **settings
    )
