"""Reads whole traces from a team's backend, and changes nothing there."""

from typing import Final

from spanguard.fetch.backend import Backend
from spanguard.fetch.jaeger import Jaeger
from spanguard.fetch.langfuse import Langfuse
from spanguard.fetch.mlflow import Mlflow
from spanguard.fetch.phoenix import Phoenix
from spanguard.fetch.tempo import Tempo
from spanguard.fetch.zipkin import Zipkin

BACKENDS: Final[dict[str, type[Backend]]] = {
    "jaeger": Jaeger,
    "tempo": Tempo,
    "phoenix": Phoenix,
    "langfuse": Langfuse,
    "mlflow": Mlflow,
    "zipkin": Zipkin,
}
