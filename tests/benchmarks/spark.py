"""Times a fleet's replay on one and two Spark executors beside a plain process, and a stream in its stride.

Run `python tests/benchmarks/spark.py [replay|stream]` on Linux, with the extra `spark` and Java installed.
Each replay reads the same Parquet files and writes its results as Parquet. CPU time is that of all processes:
the driver, Java and the Python workers. So a rate per CPU second gains nothing from a spare core.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ |= dict.fromkeys(("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
sys.path.append(str(Path(__file__).parents[1]))

import polars as pl

import cpmon
import cpmon.spark
from clusters import cluster, fleet

FILES = 10


def cpu():
    """Return the CPU seconds of this process and all below it, ended or not."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            stats[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    family = [os.getpid()]
    for parent in family:
        family += [pid for pid, stat in stats.items() if int(stat[1]) == parent]
    return sum(int(ticks) for pid in family for ticks in stats[pid][11:15]) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def timed(name, rows=0):
    wall, spent, took = time.perf_counter(), cpu(), {}
    yield took
    took["wall"], took["cpu"] = time.perf_counter() - wall, cpu() - spent
    rates = f", {rows / took['wall']:,.0f} a second, {rows / took['cpu']:,.0f} a CPU second" * (rows > 0)
    print(f"{name}: {took['wall']:.1f} s, {took['cpu']:.1f} s of CPU{rates}; load {os.getloadavg()[0]:.1f}")


def digest(folder):
    rows = pl.scan_parquet(folder / "*.parquet").select("model", "id", "lower", "upper", "method", "covered")
    return rows.select(pl.len(), pl.struct(pl.all()).hash().bitwise_xor()).collect().row(0)


def replay(folder, keys, rows, method):
    for name in ("log", "plain"):
        (folder / name).mkdir()
    # As in a real log, the keys are mixed and the files follow time.
    for place, part in enumerate(fleet(keys, rows // keys).sort("timestamp").iter_slices(-(-rows // FILES))):
        part.write_parquet(folder / "log" / f"{place}.parquet")
    small = fleet(4, 2000)
    cpmon.replay(small.filter(model="m1"), method=method)

    with timed("plain process", rows) as plain:
        logs = pl.read_parquet(folder / "log").partition_by("model", as_dict=True).items()
        found = [
            cpmon.replay(log, method=method).rows.with_columns(model=pl.lit(key)) for (key,), log in logs
        ]
        pl.concat(found).write_parquet(folder / "plain" / "0.parquet", compression="snappy")
    del logs, found

    for executors in (1, 2):
        with contextlib.ExitStack() as stack:
            with timed(f"start of {executors} executor(s), with a first small job") as start:
                spark = stack.enter_context(cluster(executors, folder))
                cpmon.spark.replay(spark.createDataFrame(small.to_arrow()), method=method).count()
            with timed(f"{executors} executor(s)", rows) as job:
                results = cpmon.spark.replay(spark.read.parquet(str(folder / "log")), method=method)
                results.write.parquet(str(folder / str(executors)))
        assert digest(folder / str(executors)) == digest(folder / "plain"), "the results differ"
        shares = plain["cpu"] / job["cpu"], plain["cpu"] / (job["cpu"] + start["cpu"])
        print(
            "  same results, at {:.2f} of the plain rate per core, or {:.2f} with the start".format(*shares)
        )


def stream(folder, method, keys=20, past=120_000, step=1750, delay=21_000, steps=6):
    """Each key gets a million events a day in micro-batches of five minutes, its labels an hour late.

    A first micro-batch brings so many rows that the state has its lasting size.
    """
    log = fleet(keys, past + steps * step).with_columns(row=pl.int_range(pl.len()).over("model"))
    late = pl.col("timestamp") + pl.duration(minutes=delay)
    labels = log.select("model", "id", "label", late, row=pl.col("row") + delay)
    events = pl.concat([log.drop("label"), labels], how="diagonal")
    (source := folder / "events").mkdir()
    settings = {
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.streaming.stateStore.providerClass": (
            "org.apache.spark.sql.execution.streaming.state.RocksDBStateStoreProvider"
        ),
    }

    def send(start, stop):
        events.filter(pl.col("row").is_between(start, stop - 1)).drop("row").write_parquet(folder / "draft")
        (folder / "draft").rename(source / f"{start}.parquet")

    send(0, past)
    with cluster(2, folder, **settings) as spark:
        read = spark.readStream.schema(spark.read.parquet(str(source)).schema).parquet(str(source))
        results = cpmon.spark.stream(read, method=method, metrics=(metrics := cpmon.spark.Metrics(spark)))
        writer = results.writeStream.option("checkpointLocation", str(folder / "checkpoint"))
        query = writer.start(str(folder / "results"), "parquet")
        query.processAllAvailable()
        with timed(f"{steps} micro-batches of {keys} keys", 2 * steps * step * keys):
            for start in range(past, past + steps * step, step):
                send(start, start + step)
                query.processAllAvailable()
        query.stop()
        assert {each["predictions"] for each in metrics.summaries().values()} == {past + steps * step}
        state = spark.read.format("statestore").load(str(folder / "checkpoint"))
        print(f"  {state.selectExpr('avg(length(value.groupState.monitor))').first()[0] / 1e6:.1f} MB a key")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("replay", "stream"), default="replay")
    parser.add_argument("--keys", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--method", default="auto")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.part == "replay":
            replay(Path(folder), given.keys, given.rows // given.keys * given.keys, given.method)
        else:
            stream(Path(folder), given.method)


if __name__ == "__main__":
    main()
