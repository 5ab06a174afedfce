"""Takes evidence from GenAI log records."""

from collections.abc import Iterator

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from spanguard.dialects.parsing.events import add_input, add_output
from spanguard.dialects.parsing.values import as_json, plain, text
from spanguard.model.spans import LogEvidence

_MARKER = b"gen_ai."


def evidence_in(body: bytes) -> Iterator[tuple[bytes, LogEvidence]]:
    """Yield each trace id and note in a valid logs request."""
    if _MARKER not in body:
        return
    for resource in ExportLogsServiceRequest.FromString(body).resource_logs:
        for scope in resource.scope_logs:
            for record in scope.log_records:
                if len(record.trace_id) != 16 or not any(record.trace_id):
                    continue
                attributes = {a.key: a.value.SerializeToString() for a in record.attributes}
                name = record.event_name or text(attributes, "event.name")
                if not name.startswith("gen_ai."):
                    continue
                evidence = LogEvidence(record.span_id)
                evidence.time = record.time_unix_nano or record.observed_time_unix_nano
                content = as_json(plain(record.body))
                add_output(evidence, name, attributes, content)
                add_input(evidence, name, attributes, content)
                if name.endswith(".message") and evidence.input is not None:
                    # One record holds one message, and records come in any order.
                    evidence.input.answering = False
                    evidence.input.history = name == "gen_ai.assistant.message"
                if evidence.output or evidence.input or evidence.traits:
                    yield record.trace_id, evidence
