"""The saved form of a monitor."""

import json

import numpy as np
import pytest

import cpmon
from traffic import calibrated, log, reloaded


def test_a_saved_monitor_is_arrays_and_strict_json_under_the_name_given(tmp_path):
    cpmon.replay(log("classification", 600, change=300), warmup=200).monitor.save(tmp_path / "eta")
    assert [path.name for path in tmp_path.iterdir()] == ["eta"]
    with np.load(tmp_path / "eta", allow_pickle=False) as arrays:
        assert not any(arrays[name].dtype.hasobject for name in arrays)
        assert json.loads(arrays["document"].tobytes(), parse_constant=pytest.fail)["format"] >= 1


@pytest.mark.parametrize("damage", ["empty", "cut short", "flipped", "other arrays"])
def test_a_damaged_file_is_refused(tmp_path, damage):
    path = tmp_path / "eta.npz"
    calibrated().save(path)
    whole = path.read_bytes()
    flipped = whole.replace(b'"split"', b'"splat"')
    if damage == "other arrays":
        np.savez(path, weights=np.zeros(3))
    else:
        path.write_bytes({"empty": b"", "cut short": whole[:-100], "flipped": flipped}[damage])
    with pytest.raises(cpmon.InputError, match="damaged"):
        cpmon.Monitor.load(path)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    document = json.dumps({"format": 999, "monitor": {}}).encode()
    np.savez(tmp_path / "eta.npz", document=np.frombuffer(document, np.uint8))
    with pytest.raises(cpmon.InputError, match="upgrade"):
        cpmon.Monitor.load(tmp_path / "eta.npz")


def test_settings_survive(tmp_path):
    monitor = calibrated(method="aci", name="eta", alpha=0.2, max_age_days=None, options={"window": None})
    monitor.save(str(tmp_path / "eta"))
    assert cpmon.Monitor.load(str(tmp_path / "eta")).config == monitor.config


def test_an_option_that_is_a_path_is_saved(tmp_path):
    (path := tmp_path / "policies.csv").write_text("policy_0\n1\n1\n")
    monitor = reloaded(cpmon.Monitor(method="known_acquisition", options={"policies": path}))
    assert str(monitor.config.options["policies"]) == str(path)
