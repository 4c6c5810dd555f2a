"""Compiled code is cached even where the install cannot be written to."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cpmon
from cpmon.plugin import uniform

PROGRAM = """
from cpmon.engine.jit import kernel

@kernel
def double(x):
    return 2 * x

print(double(21), sum(double.stats.cache_hits.values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder as Linux does")
@pytest.mark.parametrize(("user_cache", "hits"), [("cache", "1"), ("__pycache__/blocked", "0")])
@pytest.mark.slow
def test_a_read_only_install_runs_and_caches_where_it_can(tmp_path, user_cache, hits):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()  # a file in the folder's place stops root too
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path / user_cache)

    def run():
        line = [sys.executable, tmp_path / "program.py"]
        return subprocess.check_output(line, env=environment, text=True).split()

    assert [run(), run()] == [["42", "0"], ["42", hits]]


PLUGIN = """
from cpmon.plugin import kernel, uniform

@kernel
def draw(row):
    return uniform(0, row)

print(draw(1), sum(draw.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_a_third_partys_cached_kernel_is_compiled_anew_when_cpmon_changes(tmp_path):
    home = Path(cpmon.__file__).parent
    shutil.copytree(home, tmp_path / "cpmon", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "program.py").write_text(PLUGIN)
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}

    def run():
        line = [sys.executable, tmp_path / "program.py"]
        return subprocess.check_output(line, env=environment, text=True).split()

    drawn, hits = run()
    assert [hits, run()] == ["0", [drawn, "1"]]
    with (tmp_path / "cpmon" / Path(inspect.getfile(uniform.py_func)).relative_to(home)).open("a") as source:
        source.write("\n\n@scan\ndef uniform(seed, row):\n    return 7.0\n")
    assert run() == ["7.0", "0"]
