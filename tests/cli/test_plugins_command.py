import json
import os
import shutil
import site
import subprocess
import venv
from importlib.metadata import entry_points
from pathlib import Path

import polars as pl
import pytest

from traffic import log

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


def test_the_listing_shows_kind_tasks_options_promise_and_assumption(cli):
    listed = {entry["name"]: entry for entry in json.loads(cli("plugins", "--json").out)["plugins"]}
    assert set(listed) == {entry.name for entry in entry_points(group="cpmon")}
    kinds = [listed[name]["kind"] for name in ("aci", "lac", "auto", "evidence")]
    assert kinds == ["method", "score", "policy", "detector"]
    assert (listed["lac"]["tasks"], listed["aci"]["options"]["gamma"]) == (["classification"], "0.005")
    for entry in listed.values():
        assert entry["about"]
        assert entry["kind"] not in ("method", "policy") or (entry["promise"] and entry["assumption"])

    shown = " ".join(cli("plugins").out.split())
    for words in ("aci (method; regression, classification)", "gamma=0.005", listed["aci"]["assumption"]):
        assert words in shown


@pytest.mark.slow
def test_check_exits_with_0_1_or_2(cli):
    passed = cli("plugins", "check", "lac")
    assert (passed.code, passed.out.splitlines()[-1]) == (0, "lac: 10 passed, 0 failed, 3 skipped")
    assert "It is not a detector." in passed.out
    failed = cli("plugins", "check", "aci", "--set", "gamma=-1", "--json")
    assert (failed.code, json.loads(failed.out)[0]["outcome"]) == (1, "failed")
    unknown = cli("plugins", "check", "acii")
    assert (unknown.code, "Did you mean 'aci'" in unknown.err) == (2, True)


@pytest.mark.slow
def test_plugins_that_fail_to_load_are_reported_and_the_rest_work(command, tmp_path):
    entries = {
        "missing": "no_such_module:Plugin",
        "quits": "quits:Plugin",
        "no_class": "math:pi",
        "misnamed": "cpmon_methods.aci:ACI",
        "nexcp": "cpmon_methods.aci:ACI",
    }
    (tmp_path / "quits.py").write_text("raise RuntimeError('[/red] no licence')")
    (home := tmp_path / "faulty-1.dist-info").mkdir()
    (home / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (home / "entry_points.txt").write_text("[cpmon]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "300"}

    listing = command("plugins", env=environment)
    reported = dict(
        line.split(" (not loaded): ") for line in listing.stdout.splitlines() if "not loaded" in line
    )
    assert (listing.returncode, set(reported)) == (0, set(entries))
    assert "[/red] no licence" in reported["quits"]
    assert "two plugins" in reported["nexcp"]
    assert "aci (method" in listing.stdout

    log("regression", 100).write_parquet(path := tmp_path / "log.parquet")
    assert command("replay", path, "--method", "aci", env=environment).returncode == 0
    refused = command("replay", path, "--method", "quits", env=environment)
    assert (refused.returncode, "no licence" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_the_example_installs_apart_and_can_be_autos_choice(tmp_path):
    venv.create(home := tmp_path / "environment", with_pip=True)
    python = home / ("Scripts" if os.name == "nt" else "bin") / "python"

    def run(*words):
        done = subprocess.run([python, *words], capture_output=True, text=True, cwd=tmp_path, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def sets(*flags):
        run("-m", "cpmon", "replay", "log.parquet", "--warmup", "500", "--out", "sets.parquet", *flags)
        return pl.read_parquet(tmp_path / "sets.parquet")

    # The new environment sees this one's packages, cpmon among them, and installs into its own.
    own = Path(run("-c", "import site; print(site.getsitepackages()[-1])").strip())
    (own / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    log("regression", 4000, change=1500).write_parquet(tmp_path / "log.parquet")
    before = sets()
    assert "tracker" not in run("-m", "cpmon", "plugins")
    run("-m", "pip", "install", "--no-deps", shutil.copytree(EXAMPLE, tmp_path / "plugin"))

    assert "tracker (method" in run("-m", "cpmon", "plugins")
    assert "0 failed" in run("-m", "cpmon", "plugins", "check", "tracker")
    pinned = sets("--method", "tracker", "--set", "step=0.1")
    assert set(pinned["method"]) == {"tracker"}
    assert pinned["covered"].mean() == pytest.approx(0.9, abs=0.01)
    assert sets().equals(before)
    chosen = sets("--set", "drift=tracker")
    assert set(chosen.filter(regime="drift")["method"]) == {"tracker"}
    assert "tracker" not in set(chosen.filter(pl.col("regime") != "drift")["method"])
