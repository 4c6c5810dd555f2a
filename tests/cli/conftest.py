import sys
from types import SimpleNamespace

import pytest

from cpmon.cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run `cpmon` in this process, in an empty folder. Returns the exit code and both outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["cpmon", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
