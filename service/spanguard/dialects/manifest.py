"""spanguard's own manifest, which any span may carry."""

from spanguard.dialects import Dialect
from spanguard.dialects.parsing.values import Attributes, value
from spanguard.model.manifest import KEY, MAX_ENTRIES
from spanguard.model.spans import SpanSummary
from spanguard_proto.view_pb2 import Span

_MAX_LENGTH = 256 * MAX_ENTRIES


def _read(span: Span, attributes: Attributes, summary: SpanSummary) -> None:
    if found := value(attributes, KEY):
        # Under a limit on the length of values, it is written in pieces.
        pieces = found if isinstance(found, list) else [found]
        summary.manifest = "".join(map(str, pieces))[:_MAX_LENGTH]


DIALECT = Dialect(markers=(KEY,), read=_read, first_marker_is_a_kind=False)
