"""The saved form of a monitor."""

import json
from pathlib import Path

import numpy as np
import pytest

import cpmon
from cpmon.engine.state import Stateful
from cpmon.state import archive
from formats.cases import World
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


def schema_of(tree, path=""):
    """Yield a line for each stored value. Lists, and the keys that number a part or a slice, count as one entry."""
    if isinstance(tree, dict) and tree and not path.endswith(("config", "reasons")):
        for key, value in tree.items():
            yield from schema_of(value, f"{path}.{'*' if key.isdigit() else key}")
    elif isinstance(tree, list) and any(isinstance(each, dict | np.ndarray) for each in tree):
        for each in tree:
            yield from schema_of(each, f"{path}[]")
    elif isinstance(tree, np.ndarray):
        fields = [f"{name} {type_of(tree.dtype[name])}" for name in tree.dtype.names or ()]
        yield f"{path}: {tree.ndim}-d {', '.join(fields) or type_of(tree.dtype)}"
    elif tree is not None:
        yield path


def type_of(dtype):
    return dtype.base.str[1:] + (str(list(dtype.shape)) if dtype.shape else "")


def outline(lines):
    """Return sorted paths as an indented tree."""
    shown, before = [], []
    for keys in sorted(line.split(".")[1:] for line in set(lines)):
        same = next(depth for depth, key in enumerate(keys) if [key] != before[depth : depth + 1])
        shown += ["  " * depth + key + "\n" for depth, key in enumerate(keys) if depth >= same]
        before = keys
    return "".join(shown)


def eventful():
    """Return a monitor whose parts are calibrated, collecting rows and warming up, and that has seen a drift."""
    world, settings = (
        World(pace=60, segments=2),
        {"by": "site", "segment": "city", "calibrate_per": "segment"},
    )
    monitor = cpmon.Monitor(alpha=[0.1, 0.2], **settings)
    monitor.calibrate(world.rows(300, site="north", model_version="v1"))
    monitor.predict(world.rows(400, 5.0, site="north", model_version="v1"))
    monitor.predict(world.rows(5, site="north", model_version="v2", label=None))
    monitor.predict(world.rows(5, site="south"))
    monitor.calibrate(world.rows(5, site="west"))
    monitor.calibrate(world.rows(3, site="north"))
    with pytest.warns(cpmon.CalibrationWarning):
        monitor.predict(world.rows(1, site="north", model_version="v2", label=None))
    monitor.calibrate(world.rows(5, site="west"), piece=(1, 2))
    return monitor


def test_the_stored_keys_and_types_are_those_of_the_format(tmp_path):
    eventful().save(tmp_path / "eta.npz")
    pinned = Path(__file__).with_name("formats") / f"schema_{archive.FORMAT}.txt"
    (found := tmp_path / pinned.name).write_text(outline(schema_of(archive.read(tmp_path / "eta.npz"))))
    assert found.read_text() == pinned.read_text(), (
        "What a monitor stores has changed. To rename an attribute, keep its key in `state`. To change the format, "
        f"follow docs/state.md, which ends in copying {found} to {pinned.parent}."
    )


def test_an_attribute_can_be_renamed_without_a_change_to_what_is_stored():
    class Before(Stateful):
        state, count = {"count": "count"}, 3

    class After(Stateful):
        state, _total = {"count": "_total"}, 0

    (renamed := After()).restore(Before().export())
    assert renamed._total == 3
    assert renamed.export() == Before().export()
