"""Takes evidence from GenAI log records."""

from collections.abc import Iterator

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from spanguard.facts.events import note_input, note_output
from spanguard.facts.model import Note
from spanguard.facts.values import as_json, plain, text

_MARKER = b"gen_ai."


def notes_in(body: bytes) -> Iterator[tuple[bytes, Note]]:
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
                note = Note(record.span_id)
                content = as_json(plain(record.body))
                note_output(note, name, attributes, content)
                note_input(note, name, attributes, content)
                if name.endswith(".message") and note.input is not None:
                    # One record holds one message, and records come in any order.
                    note.input.answering = False
                    note.input.history = name == "gen_ai.assistant.message"
                if note.output or note.input or note.traits:
                    yield record.trace_id, note
