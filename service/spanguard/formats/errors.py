"""Why an input cannot be judged."""

from collections.abc import Callable

Warn = Callable[[str], None]

_READ = (
    "OTLP (JSON or protobuf), the JSON of Jaeger, Zipkin, Tempo, Phoenix, Langfuse and MLflow, "
    "the Python console exporter's output, and lists of spans that have a trace id, a span id, "
    "a name and times"
)


class InputError(Exception):
    pass


class NotTraces(InputError):
    """Nothing in the input is a trace, as opposed to a trace that is damaged."""

    def __init__(self, where: str, found: str) -> None:
        super().__init__(f"{where}: no spans in {found}. These formats are read: {_READ}")
        self.found = found
