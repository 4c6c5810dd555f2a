"""Compiled code is cached even where the install cannot be written to."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
from cpmon.engine.jit import kernel

@kernel
def double(x):
    return 2 * x

print(double(21), sum(double.stats.cache_hits.values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder as Linux does")
@pytest.mark.parametrize(("user_cache", "hits"), [("cache", "1"), ("__pycache__/blocked", "0")])
def test_a_read_only_install_runs_and_caches_where_it_can(tmp_path, user_cache, hits):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()  # a file in the folder's place stops root too
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path / user_cache)

    def run():
        line = [sys.executable, tmp_path / "program.py"]
        return subprocess.check_output(line, env=environment, text=True).split()

    assert [run(), run()] == [["42", "0"], ["42", hits]]
