"""State folders of every released format must still open, with the sets that they had issued.

Running this file writes the fixture of the present format. Never rewrite one that has been released.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))
import traffic
from cpmon.service import store
from cpmon.service.registry import Registry
from cpmon.service.settings import Settings
from serving import crash, send

FIXTURES = Path(__file__).with_name("formats")
COUNTS = ("predictions", "labelled", "pending", "coverage", "calibration")
MONITORS = {"regression": {}, "classification": {"method": "aci"}}


def write(folder):
    """Leave each monitor with a snapshot, a journal of frames and single rows, and pending rows in both."""
    expected = {task: {"rows": [], "answers": [], "labels": []} for task in MONITORS}
    for start, stop in (100, Registry.close), (120, crash):
        registry = Registry(folder / "state", Settings(monitors=MONITORS))
        for task, record in expected.items():
            log = traffic.log(task, 140)
            if start == 100:
                send(registry, "calibrate", log[:100].to_dicts(), task)
            rows, labels = log.slice(start, 20).drop("label").to_dicts(), log.slice(start, 20)["id", "label"]
            for part in rows[:1], rows[1:]:
                record["answers"] += send(registry, "predict", part, task)["rows"]
            send(registry, "labels", labels[10:].to_dicts(), task)
            record["rows"] += rows
            record["labels"] += labels[:10].to_dicts()
            record["counts"] = [registry.summary(task)[key] for key in COUNTS]
        stop(registry)
    (folder / "expected.json").write_text(json.dumps({"monitors": MONITORS, "expected": expected}))


@pytest.mark.parametrize("version", range(1, store.FORMAT + 1))
def test_an_earlier_state_folder_goes_on(tmp_path, version):
    shutil.unpack_archive(FIXTURES / f"{version}.zip", tmp_path)
    stored = json.loads((tmp_path / "expected.json").read_text())
    with Registry(tmp_path / "state", Settings(monitors=stored["monitors"])) as registry:
        for name, expected in stored["expected"].items():
            assert [registry.summary(name)[key] for key in COUNTS] == expected["counts"]
            assert send(registry, "predict", expected["rows"], name)["rows"] == expected["answers"]
            send(registry, "labels", expected["labels"], name)
            assert [registry.summary(name)[key] for key in COUNTS[:3]] == [40, 40, 0]
            assert send(registry, "predict", [expected["rows"][0] | {"id": "new"}], name)["rows"][0]["method"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        print(shutil.make_archive(str(FIXTURES / str(store.FORMAT)), "zip", scratch))
