"""Azure Machine Learning's data collector."""

from cpmon.plugin import Exchange, LogFormat, Record, rows_of

_PREFIX = "azureml.inference."


class AzureML(LogFormat):
    """The CloudEvents of the collections `model_inputs` and `model_outputs`, or `request` and `response`.

    They pair on `correlationid`. Azure may merge requests into one event, so give rows ids of their own.
    """

    name = "azureml"

    @classmethod
    def recognises(cls, record: Record) -> bool:
        return str(record.get("type")).startswith(_PREFIX)

    def read(self, record: Record) -> Exchange | None:
        collection = record["type"].removeprefix(_PREFIX)
        if collection not in ("model_inputs", "request", "model_outputs", "response"):
            return None
        if str(record.get("datainblob")).lower() == "true":
            raise ValueError("its data is in a blob of its own")
        pair, rows = str(record["correlationid"]), rows_of(record["data"])
        half = Exchange(str(record.get("xrequestid") or pair), time=record.get("time"), pair=pair)
        return (
            half._replace(inputs=rows)
            if collection in ("model_inputs", "request")
            else half._replace(outputs=rows)
        )
