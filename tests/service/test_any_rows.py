import contextlib
import tempfile
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpmon.errors import InputError
from cpmon.service.batches import Kind
from cpmon.service.problems import Refusal
from cpmon.service.registry import Registry
from cpmon.service.settings import Settings
from serving import crash, send

ODD = ["", "NA", "1", "a", "true", "2025-01-01", "Infinity", 2**63, -(2**64), 2**130, 10**400, 1e308, 5e-324]
SCALARS = st.sampled_from([None, True, *ODD]) | st.floats() | st.integers(0, 3) | st.text(max_size=3)
CELLS = (
    st.floats(0, 1) | SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=1), SCALARS)
)
OTHERS = (
    "id",
    "label",
    "x_a",
    "timestamp",
    "label_timestamp",
    "model_version",
    "label_probability",
    "",
    "^.*$",
)
OUTPUTS = (
    ["prediction"],
    ["prediction", "lower", "upper"],
    ["p_a"],
    ["p_a", "p_b"],
    ["set"],
    ["lower", "upper"],
)


@st.composite
def calls(draw):
    outputs = dict.fromkeys(draw(st.sampled_from(OUTPUTS)), CELLS)
    usual = st.fixed_dictionaries(outputs | {"id": st.integers(0, 5), "label": st.integers(0, 1)})
    row = usual | st.fixed_dictionaries(outputs, optional=dict.fromkeys(OTHERS, CELLS))
    call = st.tuples(st.sampled_from(get_args(Kind)), st.lists(row, max_size=3))
    return draw(st.lists(call, min_size=1, max_size=6))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")
@given(calls())
def test_any_json_is_taken_or_refused_and_the_journal_agrees(calls):
    with tempfile.TemporaryDirectory() as folder:
        registry = Registry(Path(folder), Settings())
        try:
            for kind, rows in calls:
                with contextlib.suppress(InputError, Refusal):
                    send(registry, kind, rows)
            before = registry.summaries()
        finally:
            crash(registry)
        for _ in "journal", "snapshot":
            with Registry(Path(folder), Settings()) as registry:
                assert registry.summaries() == before
