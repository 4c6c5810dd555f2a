"""Measures `cpmon serve` from outside, with `auto` and 16 features. Needs Linux.

    python tests/benchmarks/service.py [throughput] [follow] [latency] [groups] [idle] [pending] [soak]

State goes to the temporary folder, so point TMPDIR at the disk that you want to measure.
"""

import contextlib
import http.client
import json
import os
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

sys.path.insert(0, str(Path(__file__).parents[1]))
from serving import Process, until

FEATURES, BATCH = 16, 1000


def rows(seed, count=BATCH):
    """Return predictions and their labels. `@` in an id stands for the batch."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, FEATURES))
    labels = x[:, 0] + 0.5 * x[:, 1] + np.exp(0.3 * x[:, 2]) * random.normal(size=count)
    predictions = [
        {"id": f"@-{i}", "prediction": row[0], **{f"x_{j}": value for j, value in enumerate(row)}}
        for i, row in enumerate(x.tolist())
    ]
    return predictions, [{"id": f"@-{i}", "label": label} for i, label in enumerate(labels.tolist())]


class Load:
    """Sends bodies that were encoded beforehand, so that the time is the service's."""

    def __init__(self, service, distinct=100):
        self.port, self._local = service.port, threading.local()
        self.bodies = [[json.dumps(part).encode() for part in rows(seed)] for seed in range(1, distinct + 1)]

    def post(self, route, body, name="m"):
        if not hasattr(self._local, "link"):
            self._local.link = http.client.HTTPConnection("127.0.0.1", self.port)
        self._local.link.request("POST", f"/v1/monitors/{name}/{route}", body)
        answer = self._local.link.getresponse()
        text = answer.read()
        assert answer.status == 200, text

    def calibrate(self, name="m"):
        self.post("calibrate", json.dumps([a | b for a, b in zip(*rows(0), strict=True)]), name)

    def batch(self, route, number):
        body = self.bodies[number % len(self.bodies)][route == "labels"]
        self.post(route, body.replace(b"@", b"%d" % number))

    def labelled(self, numbers, delay=0):
        for number in numbers:
            self.batch("predict", number)
            if number >= delay:
                self.batch("labels", number - delay)


@contextlib.contextmanager
def running(config=""):
    with tempfile.TemporaryDirectory() as folder, Process(Path(folder), config) as service:
        yield service


def memory(service, which="VmRSS"):
    """Return resident memory in MB; `VmHWM` is its peak."""
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(rf"{which}:\s*(\d+)", status)[1]) * 1024 / 1e6


def disk(service):
    sizes = []
    for path in service.state.iterdir():
        with contextlib.suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return sum(sizes) / 1e6


def cpu(service):
    return service.metrics()["process_cpu_seconds_total",]


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def throughput(batches=1000):
    """One connection sends batches of 1,000 to /predict, and then their labels. Returns seconds a row."""
    with running() as service:
        load = Load(service)
        load.calibrate()
        load.labelled(range(20))
        before = cpu(service)
        wall = timed(lambda: load.labelled(range(20, 20 + batches))) / (batches * BATCH)
        used = (cpu(service) - before) / (batches * BATCH)
        assert service.summary()["labelled"] == (20 + batches) * BATCH
    print(f"throughput: {wall * 1e6:.1f} µs a labelled row, {used * 1e6:.1f} µs of CPU")
    return wall


def follow(batches=300):
    """A file of labelled rows appears in a folder that the service follows."""
    log = pl.DataFrame([a | b for a, b in zip(*rows(1, batches * BATCH), strict=True)])
    for kind, write in ("csv", log.write_csv), ("jsonl", log.write_ndjson), ("parquet", log.write_parquet):
        with running('[monitors.m]\n[sources.logs]\nmonitor = "m"\nfiles = "*.log.*"') as service:
            load = Load(service)
            load.calibrate()
            load.labelled(range(20))
            write(draft := service.folder / "draft")
            before = cpu(service)
            draft.rename(service.folder / f"day.log.{kind}")
            until(lambda: service.summary()["labelled"] == (20 + batches) * BATCH, 300)
            print(f"follow, {kind}: {(cpu(service) - before) / len(log) * 1e6:.1f} µs of CPU a labelled row")


def latency(rate=300, seconds=60):
    """Single rows on a fixed schedule, timed from when each was due. Their labels follow in hundreds."""
    predictions, labels = rows(1000, rate * seconds)
    bodies = [json.dumps([row]).encode() for row in predictions]
    labels = [json.dumps(labels[i : i + 100]).encode() for i in range(0, len(labels), 100)]
    with running("[limits]\nreplay_seconds = 2") as service, ThreadPoolExecutor(16) as pool:
        load = Load(service)
        load.calibrate()
        load.labelled(range(200))

        def ask(row, due):
            load.post("predict", bodies[row])
            return time.perf_counter() - due

        def snapshots():
            return max((int(path.stem.split("-")[2]) for path in service.state.glob("*.npz")), default=0)

        first, before, start, waits, others = snapshots(), cpu(service), time.perf_counter(), [], []
        for row in range(len(bodies)):
            due = start + row / rate
            time.sleep(max(due - time.perf_counter(), 0))
            waits.append(pool.submit(ask, row, due))
            if row % 100 == 0 and row >= 200:
                others.append(pool.submit(load.post, "labels", labels[row // 100 - 2]))
            if row % (15 * rate) == 0:
                others.append(pool.submit(service.get, "/metrics"))
        middle, high, worst = np.percentile([wait.result() * 1e3 for wait in waits], [50, 99, 100])
        for other in others:
            other.result()
        print(
            f"latency at {rate} a second: median {middle:.1f} ms, p99 {high:.1f} ms, worst {worst:.0f} ms; "
            f"{snapshots() - first} snapshots, "
            f"{(cpu(service) - before) / len(bodies) * 1e3:.2f} ms of CPU a request"
        )
    return high / 1e3


def groups(requests=100):
    """Single rows, five a second, to a monitor of one group and to one of 3,000."""
    for count in (1, 3000):
        with running('[defaults]\nby = "shop"') as service:
            load, log = Load(service, 1), [a | b for a, b in zip(*rows(0, 9000 + requests), strict=True)]
            log = [row | {"shop": i % count} for i, row in enumerate(log)]
            load.post("calibrate", json.dumps(log[:6000]))
            load.post("predict", json.dumps(log[6000:9000]))
            time.sleep(30)  # for the snapshot that these calls bring about
            process = Path(f"/proc/{service.process.pid}/stat")
            before = sum(map(int, process.read_text().split()[13:15]))
            for row in log[9000:]:
                load.post("predict", json.dumps([row]))
                time.sleep(0.2)
            ticks = sum(map(int, process.read_text().split()[13:15])) - before
            print(
                f"{count:,} groups: {1e3 * ticks / os.sysconf('SC_CLK_TCK') / requests:.1f} ms of CPU a request"
            )


def idle(monitors=1000):
    """Monitors that were calibrated on 1,000 rows and have made a prediction."""
    with running() as service:
        load, row = Load(service, 0), json.dumps(rows(1, 1)[0])
        calibration = json.dumps([a | b for a, b in zip(*rows(0), strict=True)])
        for number in range(monitors + 1):
            load.post("calibrate", calibration, f"m{number}")
            load.post("predict", row, f"m{number}")
            if not number:
                before = memory(service)
        each, scrape = (memory(service) - before) / monitors, timed(lambda: service.get("/metrics"))
        service.kill()
        restart = timed(service.start)
        print(f"idle: {each:.2f} MB a monitor, scrape {scrape:.2f} s, restart after a kill {restart:.1f} s")
    return each


def pending(batches=5000):
    with running() as service:
        load = Load(service)
        load.calibrate()
        slowest = max(timed(lambda number=number: load.batch("record", number)) for number in range(batches))
        print(
            f"pending: {batches * BATCH:,} in {memory(service):,.0f} MB "
            f"(peak {memory(service, 'VmHWM'):,.0f}), {disk(service):,.0f} MB on disk, "
            f"longest wait for a batch {slowest:.1f} s"
        )
        for stop in service.kill, service.stop:
            stopping, starting = timed(stop), timed(service.start)
            assert service.summary()["pending"] == batches * BATCH
            print(
                f"  {stop.__name__} {stopping:.1f} s, restart {starting:.1f} s, "
                f"then {memory(service):,.0f} MB (peak {memory(service, 'VmHWM'):,.0f})"
            )


def soak(batches=10_000):
    """Labels come 50,000 predictions late. Each line has the highest values of its million."""
    with running() as service:
        load = Load(service)
        load.calibrate()
        for start in range(0, batches, 1000):
            sizes = []
            for number in range(start, start + 1000, 10):
                load.labelled(range(number, number + 10), delay=50)
                sizes.append((memory(service), disk(service)))
            resident, stored = np.max(sizes, axis=0)
            labelled = service.summary()["labelled"]
            print(f"soak: {labelled:>10,} labelled, {resident:,.0f} MB resident, {stored:,.0f} MB on disk")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    measures = {
        measure.__name__: measure for measure in (throughput, follow, latency, groups, idle, pending, soak)
    }
    for name in sys.argv[1:] or measures:
        measures[name]()
