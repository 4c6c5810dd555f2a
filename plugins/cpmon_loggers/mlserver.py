"""MLServer's messages."""

from cpmon.plugin import Exchange, LogFormat, Options, Record
from cpmon_loggers.messages import Message, has_rows, is_message


class MLServerOptions(Options):
    model: str | None = None
    """The model to read, where several share the topics."""


class MLServer(LogFormat):
    """V2 requests and responses in JSON, as on MLServer's Kafka topics, with or without an envelope.

    A request pairs with the response that has its Kafka key, or else its id.
    """

    name = "mlserver"
    Options = MLServerOptions

    @classmethod
    def recognises(cls, record: Record) -> bool:
        return is_message(record) or has_rows(record)

    def read(self, record: Record) -> Exchange | None:
        message = Message.of(record)
        model = message.headers.get("mlserver-model") or message.field("model_name")
        if (model and self.options.model not in (None, model)) or (half := message.half()) is None:
            return None
        key = record.get("key") or message.field("id")
        name = None if key is None else str(key)
        return half._replace(id=name, pair=name, time=record.get("ts"))
