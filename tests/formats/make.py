"""Write the fixtures of state format 1, with what must hold once they are opened.

Run it with release 0.1.0 installed, with its extra `spark`, as `python tests/formats/make.py [STORE ...]`. All that a
fixture expects is what that release answered. A fixture stores its own rows, so the tests need no generator.
"""

import contextlib
import json
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cpmon.service.roster import Roster

import cpmon
from clusters import cluster
from cpmon import archive
from cpmon.service.batches import Batch
from cpmon.service.settings import Limits, Settings
from formats import cases, steps

HERE = Path(__file__).resolve().with_name("1")
_IDENTITY = ("id", "site", "model_version")


def calls(life):
    return [step for step in life.before if step["call"] != "snapshot"]


def record(name, life, answers, saved, play, summary):
    """Return what a case expects. `answers` are the results of its steps before the save."""
    assert life.shows(saved), f"{name} lacks what it is for"
    after = [step | {"result": play(step)} for step in life.after]
    first = {}
    for step, result in [
        *zip(calls(life), answers, strict=True),
        *((step, step["result"]) for step in after),
    ]:
        if step["call"] in ("predict", "predict_one", "replay"):
            for row, answer in zip(step["rows"] if step["call"] != "replay" else result, result, strict=True):
                key = tuple(map(row.get, _IDENTITY))
                known = first[key] if step.get("repeat") else first.setdefault(key, answer)
                shared = known.keys() & answer.keys() - {"covered"}
                assert all(known[k] == answer[k] for k in shared), f"{name}: {known} came again as {answer}"
    return {"settings": life.settings, "saved": saved, "steps": after, "summary": summary()}


def monitors(folder):
    expected = {}
    for name, life in cases.lives().items():
        plugins, path = steps.plugins(life.settings), folder / f"{name}.npz"
        monitor = cpmon.Monitor(name, plugins=plugins, **life.settings)
        answers = [steps.to_monitor(monitor, step) for step in calls(life)]
        monitor.save(path)
        play = partial(steps.to_monitor, monitor)
        expected[name] = record(name, life, answers, monitor.status(), play, monitor.status)
    return expected


def replays(folder):
    expected = {}
    for name, job in cases.jobs().items():
        with tempfile.TemporaryDirectory() as state:
            summaries = []

            def play(step, job=job, summaries=summaries):
                rows, summary = steps.to_replay(state, job.settings, step)
                summaries.append(summary)
                return rows

            answers = [play(step) for step in job.before]
            shutil.copytree(state, folder / name)
            # A run's summary counts the labels that are not yet due, and the monitor in the folder does not.
            kept = archive.read(folder / name / "state.npz")["monitor"]
            inside = cpmon.Monitor.resume(kept, {}, steps.plugins(job.settings)).status()
            expected[name] = record(name, job, answers, inside, play, summaries.pop)
            # A folder shows its summary only through a run, and the first one brings nothing new.
            expected[name]["saved"] = summaries[len(job.before)]
    return expected


def services(folder):
    """Write one folder of a service that stopped in good order, and one of a service that was killed."""
    lives = cases.served()
    journalled = {
        "only_a_journal": cases.groups("pid", alpha=[0.1, 0.3]),
        "other_sets": cases.groups("aci", alpha=[0.1, 0.3], options={"gamma": 0.1}),
    }
    expected = {}
    for end, monitors in ("closed", lives), ("killed", lives | journalled):
        answers = {name: [] for name in monitors}

        def start(state, monitors=monitors):
            settings = {name: life.settings for name, life in monitors.items()}
            return Roster(Path(state), Settings(monitors=settings, limits=Limits(replay_seconds=1e9)))

        with tempfile.TemporaryDirectory() as state:
            with start(state) as roster:
                for name, life in monitors.items():
                    marks = [step["call"] for step in life.before]
                    cut = marks.index("snapshot") if "snapshot" in marks and name not in journalled else 0
                    answers[name] += [serve(roster, name, step) for step in life.before[:cut]]
            with start(state) as roster:
                for name, life in monitors.items():
                    answers[name] += [serve(roster, name, step) for step in calls(life)[len(answers[name]) :]]
                saved = {name: roster.summary(name) for name in monitors}
                if end == "killed":
                    change_gamma(Path(state), "other_sets", monitors["other_sets"].settings)
                    # The files of an idle service are what a kill leaves.
                    shutil.copytree(state, folder / end)
            if end == "closed":
                shutil.copytree(state, folder / end)

        with tempfile.TemporaryDirectory() as state:
            shutil.copytree(folder / end, state, dirs_exist_ok=True)
            with start(state) as roster:
                for name, life in monitors.items():
                    summary = partial(roster.summary, name)
                    assert name == "other_sets" or summary() == saved[name], f"{name} was not kept"
                    play = partial(serve, roster, name)
                    expected[f"{end}/{name}"] = record(name, life, answers[name], summary(), play, summary)
    return expected


def journals(folder):
    """Write the folder of a killed service, with the first answer to each row that got one."""
    monitors, expected = cases.journals(), {}
    served = {name: settings | {"options": {"gamma": 0.1}} for name, (settings, _) in monitors.items()}
    with (
        tempfile.TemporaryDirectory() as state,
        mock.patch("cpmon.monitor.CELLS_AT_ONCE", steps.CELLS_AT_ONCE),
        Roster(Path(state), Settings(monitors=served, limits=Limits(replay_seconds=1e9))) as roster,
    ):
        for name, (settings, sent) in monitors.items():
            first = {}
            for call, rows in sent:
                result = serve(roster, name, {"call": call, "rows": rows})
                for row, answer in zip(rows, result, strict=True) if call == "predict" else ():
                    if answer["method"]:
                        first.setdefault(tuple(map(row.get, _IDENTITY)), (row, answer))
            rows, result = zip(*first.values(), strict=True)
            step = {"call": "predict", "what": "all rows again", "rows": cases.without(rows, "label")}
            counts = {key: roster.summary(name)[key] for key in ("predictions", "rejected")}
            change_gamma(Path(state), name, settings)
            expected[name] = {"settings": settings, "saved": counts, "steps": [step | {"result": result}]}
        shutil.copytree(state, folder / "state")
    return expected


def serve(roster, name, step):
    def send(kind, rows):
        batch = Batch(kind, json.dumps(rows).encode(), arrived=steps.START)
        return json.loads(roster.submit(name, batch).result())

    return steps.to_service(send, step)


def change_gamma(state, name, settings):
    """Let a journal be replayed by a method that makes other sets, as after an upgrade. The issued ones stand."""
    settings["options"] = {"gamma": 0.001}
    with contextlib.closing(sqlite3.connect(state / "state.sqlite")) as db, db:
        db.execute("UPDATE monitors SET settings = ? WHERE name = ?", (json.dumps(settings), name))


def spark(folder):
    settings, (*before, after) = cases.stream()
    with tempfile.TemporaryDirectory() as scratch, cluster(1, Path(scratch), **steps.SPARK) as session:
        for step in before:
            saved = steps.to_stream(session, Path(scratch), settings, step)[1]
        shutil.copytree(Path(scratch, "checkpoint"), folder / "checkpoint")
        state = session.read.format("statestore").load(f"{scratch}/checkpoint")
        for name, blob in state.select("value.groupState.name", "value.groupState.monitor").collect():
            (folder / f"{name}.npz").write_bytes(blob)
        result, summary = steps.to_stream(session, Path(scratch), settings, after)

    # Spark's list of the files that it has read names them in full.
    for log in (folder / "checkpoint" / "sources" / "0").glob("[0-9]*"):
        log.write_text(log.read_text().replace(scratch, ""))
        log.with_name(f".{log.name}.crc").unlink()
    assert all(each["pending"] and each["calibration"] for each in saved.values())
    return {
        "stream": {
            "settings": settings,
            "saved": saved,
            "steps": [after | {"result": result}],
            "summary": summary,
        }
    }


def anonymous(member):
    member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
    return member


def main(names):
    stores = {store.__name__: store for store in (monitors, replays, services, journals, spark)}
    for name in names or stores:
        # Spark's workers would import a checkout's cpmon from the working directory.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            folder = Path(scratch)
            (folder / "expected.json").write_text(json.dumps(stores[name](folder), separators=(",", ":")))
            with tarfile.open(HERE / f"{name}.tar.xz", "w:xz", preset=9) as tar:
                for path in sorted(folder.iterdir()):
                    tar.add(path, path.name, filter=anonymous)
        print(f"{name}: {(HERE / f'{name}.tar.xz').stat().st_size:,} bytes")


if __name__ == "__main__":
    main(sys.argv[1:])
