"""All that a plugin imports. The built-in ones use nothing else."""

from cpmon.engine.block import ARRIVED_AT, ISSUED_AT, Block
from cpmon.engine.jit import Array, Bools, Floats, Ints, inline, kernel, reduction, scan
from cpmon.engine.keys import uniform
from cpmon.engine.pending import Column
from cpmon.engine.quantiles import dot, order_statistic, rank, slide
from cpmon.engine.sets import HIGH, LOW, SCALE, covers, interval_fit
from cpmon.engine.state import Stateful
from cpmon.engine.window import Weights, Window
from cpmon.errors import InputError
from cpmon.inputs.cells import category
from cpmon.plugin.formats import Exchange, LogFormat, Record
from cpmon.plugin.hookspecs import hookimpl
from cpmon.plugin.kinds import (
    MAX_WINDOW,
    Choice,
    Detector,
    Guarantee,
    Method,
    MethodOptions,
    Need,
    Options,
    Plugin,
    Policy,
    Regime,
    Schema,
    Score,
    Setup,
    SlidingOptions,
)
from cpmon.plugin.payloads import parse_body, rows_of

__all__ = [
    "ARRIVED_AT",
    "HIGH",
    "ISSUED_AT",
    "LOW",
    "MAX_WINDOW",
    "SCALE",
    "Array",
    "Block",
    "Bools",
    "Choice",
    "Column",
    "Detector",
    "Exchange",
    "Floats",
    "Guarantee",
    "InputError",
    "Ints",
    "LogFormat",
    "Method",
    "MethodOptions",
    "Need",
    "Options",
    "Plugin",
    "Policy",
    "Record",
    "Regime",
    "Schema",
    "Score",
    "Setup",
    "SlidingOptions",
    "Stateful",
    "Weights",
    "Window",
    "category",
    "covers",
    "dot",
    "hookimpl",
    "inline",
    "interval_fit",
    "kernel",
    "order_statistic",
    "parse_body",
    "rank",
    "reduction",
    "rows_of",
    "scan",
    "slide",
    "uniform",
]
