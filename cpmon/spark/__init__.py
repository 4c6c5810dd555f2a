"""One monitor per key on Apache Spark. It needs the extra `spark`."""

try:
    import pandas  # noqa: F401
    import pyarrow  # noqa: F401
    import pyspark  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"cpmon.spark needs {error.name}; install it with pip install 'cpmon[spark]'"
    ) from error

from cpmon.spark.batch import replay, summaries
from cpmon.spark.metrics import Metrics
from cpmon.spark.streaming import stream

__all__ = ["Metrics", "replay", "stream", "summaries"]
