"""Fuzzes the parsers with atheris: `python tests/logs/fuzz.py TARGET CORPUS [SECONDS]`.

A target must end in rows or an `InputError`. It runs for so many seconds of CPU time, by default 600.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import logger_traffic as traffic

CONFIGS = [
    {},
    {"prediction": "point"},
    {"lower": "band.0", "upper": "band.1", "features": "a,b*"},
    {"probabilities": "point", "id": "a"},
]
READINGS = [{}, {"timezone": "Europe/Berlin"}, {"dates": "serial"}, {"decimal": "comma", "classes": "a,b"}]
FILES = [
    b"id,timestamp,prediction,x_a,label\n007,2026-03-01T12:00:00Z,1.5,a,2\n8,2026-03-02T12:00:00Z,,b,NA\n",
    b'Title\r\n\r\nID;Timestamp;point;label\r\n"a;b";13/01/2026 1:30 PM CET;1.234,5;(3,5)\r\nTotal;;1;2\r\n',
    b'id\tband\tpoint\tlabel_timestamp\n1.0\t[1, 2]\t[0.5 0.5]\t46082.5\n2.0\t{"0": 1}\t[1]\t20260301\n',
    b'{"id": 1, "point": [0.2, 0.8], "band": [1, Infinity], "set": ["a"]}\n{"ID": "b", "point": {"a": 1}}\n',
    b'"id","prediction",x_a\n"a ""b""",1,""\n"c","1,5","d\ne"\n',
    b'[\n{"prediction": 1, "timestamp": 1772366400000, "x_a": [[1], [2]]}\n]',
]
CELLS = [
    "2026-03-01T12:00:00.5+01:00",
    "Sun, 1 Mar 2026 2:30:01 pm GMT+1",
    "01.03.26 12:00",
    "(1 234.5)",
    "1e9",
]


def _read(data, format=None, labels=False):
    from cpmon import InputError
    from cpmon.config import Config
    from cpmon.logs.files import Reader

    reader = Reader(Config(**CONFIGS[data[0] % 4]), format, READINGS[data[0] // 4 % 4])
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InputError):
        (path := Path(folder) / "log").write_bytes(data[1:])
        chunks = list((reader.labels if labels else reader.predictions)(path))
        assert all(chunk.schema == chunks[0].schema for chunk in chunks)
        json.dumps(reader.notes)


def files(data):
    """The dialect of CSV, JSON Lines, nested cells, decimal marks and the order in dates."""
    if data:
        _read(data, labels=data[0] & 16)


def formats(data):
    """Every log format, their bodies, and the pairing and splitting of requests."""
    if len(data) > 1:
        _read(data[1:], traffic.format_of(traffic.WRITERS[data[0] % len(traffic.WRITERS)]), data[1] & 16)


def cells(data):
    """Times, numbers and sets. A time in a column is also what it is alone."""
    import numpy as np
    import polars as pl

    from cpmon.inputs import cells

    texts = data.decode(errors="ignore").split("\n")
    column = pl.Series(texts)
    cells.numbers(column)
    for text, together in zip(texts, cells.times(column).values, strict=True):
        cells.names_in(text)
        for order, zone in (None, None), ("day-first", "local"), ("month-first", "Asia/Tokyo"):
            with contextlib.suppress(ValueError, OverflowError):
                alone = cells.seconds(text, order, zone)
                assert order or np.isclose(alone, together, 0, 1e-4, equal_nan=True), (text, alone, together)


def seeds(target):
    if target is cells:
        return [text.encode() for text in (*CELLS, "\n".join(CELLS))]
    if target is files:
        return [bytes([choice]) + content for content in FILES for choice in (0, 1, 2, 3, 5, 10, 15, 16)]
    made = traffic.requests(1, seed=1)
    lines = ["\n".join(map(json.dumps, traffic.records(writer, made))).encode() for writer in traffic.WRITERS]
    truth = (
        bytes([traffic.WRITERS.index(traffic.sagemaker), 16])
        + json.dumps(*traffic.ground_truth(made[0])).encode()
    )
    return [truth] + [bytes([place, choice]) + text for place, text in enumerate(lines) for choice in (1, 3)]


TARGETS = {target.__name__: target for target in (files, formats, cells)}


def main(name, corpus, seconds=600):
    import atheris

    # Atheris cannot instrument what numba compiles, so only the readers are.
    import cpmon.plugin.kinds

    with atheris.instrument_imports(
        include=["cpmon.logs", "cpmon.inputs", "cpmon_loggers"], enable_loader_override=False
    ):
        import cpmon.logs.files
        import cpmon.plugin

        cpmon.logs.files.Catalogue().survey()

    Path(corpus).mkdir(exist_ok=True)
    for number, seed in enumerate(seeds(TARGETS[name])):
        (Path(corpus) / f"seed-{number}").write_bytes(seed)
    runs, end = 0, time.process_time() + float(seconds)

    def run(data):
        nonlocal runs
        TARGETS[name](data)
        runs += 1
        if time.process_time() > end:
            print(f"{name}: {runs:,} inputs in {seconds} s of CPU time, with no crash or hang", flush=True)
            os._exit(0)

    atheris.Setup(
        [
            sys.argv[0],
            corpus,
            "-max_len=2048",
            "-len_control=0",
            "-timeout=60",
            f"-artifact_prefix={corpus}-",
        ],
        run,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
