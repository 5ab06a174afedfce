"""MLflow 3's tracking server."""

import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar
from urllib.parse import quote

from msgspec import Struct

from spanguard.fetch.api import FetchError, NotThere
from spanguard.fetch.backend import MS, Backend, Document, Listed, Period, nanoseconds

_RESOURCE = ("service.", "deployment.", "host.", "process.pid", "container.id", "k8s.")


class _Experiment(Struct):
    experiment_id: str
    name: str


class _Trace(Struct):
    trace_id: str
    request_time: datetime
    tags: dict[str, str] = {}
    trace_location: dict[str, Any] = {}


class _Described(Struct):
    trace_info: _Trace


class _Answer(Struct):
    trace: _Described


class _Page(Struct):
    experiments: list[_Experiment] = []
    traces: list[_Trace] = []
    next_page_token: str = ""


class Mlflow(Backend):
    unit = "experiment"
    example = "http://mlflow:5000"
    token_variable = "MLFLOW_TRACKING_TOKEN"
    login_variables = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
    header_variables: ClassVar = {"x-mlflow-workspace": "MLFLOW_WORKSPACE"}

    def _pages(self, path: str, search: Mapping[str, Any]) -> Iterator[_Page]:
        page = self.api.ask(_Page, path, json=search)
        yield page
        while token := page.next_page_token:
            page = self.api.ask(_Page, path, json={**search, "page_token": token})
            yield page

    def connect(self) -> list[str]:
        pages = self._pages("/api/2.0/mlflow/experiments/search", {"max_results": 1000})
        self._ids = {e.name: e.experiment_id for page in pages for e in page.experiments}
        self._names = {number: name for name, number in self._ids.items()}
        self._resources: dict[str, dict[str, str]] = {}
        return list(self._ids)

    def search(self, services: Sequence[str], period: Period) -> Iterator[Listed]:
        each = (self._search(experiment, period) for experiment in services or self._ids)
        return iter(heapq.merge(*each, reverse=True))

    def _search(self, experiment: str, period: Period) -> Iterator[Listed]:
        place = {"experiment_id": self._ids[experiment]}
        start, end = period.start // MS, period.end // MS
        search = {
            "locations": [{"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": place}],
            "filter": f"timestamp_ms >= {start} AND timestamp_ms <= {end}",
            "order_by": ["timestamp_ms DESC"],
            "max_results": 200,
        }
        try:
            for page in self._pages("/api/3.0/mlflow/traces/search", search):
                for trace in page.traces:
                    self._resources[trace.trace_id] = self._resource(trace)
                    yield Listed(nanoseconds(trace.request_time), trace.trace_id)
        except NotThere as error:
            raise FetchError(f"{error}; listing traces needs MLflow 3") from None

    def _resource(self, trace: _Trace) -> dict[str, str]:
        """MLflow turns one of a trace's resources into its tags."""
        home = trace.trace_location.get("mlflow_experiment", {}).get("experiment_id")
        kept = {key: value for key, value in trace.tags.items() if key.startswith(_RESOURCE)}
        return {"service.name": self._names.get(home, "")} | kept

    def read(self, ids: Sequence[str]) -> Iterator[Document]:
        for name in ids:
            name = f"tr-{name}" if re.fullmatch("[0-9a-f]{32}", name) else name
            with suppress(NotThere):
                if (resource := self._resources.pop(name, None)) is None:
                    path = f"/api/3.0/mlflow/traces/{quote(name, safe='')}"
                    resource = self._resource(self.api.ask(_Answer, path).trace.trace_info)
                # batchGet leaves out a trace that lacks spans, and one kept as an artifact.
                path = "/ajax-api/2.0/mlflow/get-trace-artifact"
                yield Document(self.api.read(path, {"request_id": name}), resource)
