"""Turns the documents of a text into requests, and says what is wrong with a text that has none."""

from collections.abc import Iterator

from spanguard.formats.builder import Batch
from spanguard.formats.documents import Documents, Unreadable
from spanguard.formats.errors import InputError, NotTraces, Warn
from spanguard.formats.otlp import Request, of_protobuf
from spanguard.formats.shapes import described, found_in, is_empty_answer
from spanguard.formats.spans import Span
from spanguard.formats.values import Unusable


def requests_in_text(
    name: str, chunks: Iterator[str], line: int, warn: Warn, *, found: bool
) -> Iterator[Request]:
    """`line` is the number of the first line, and `found` whether those before it had traces."""
    documents, batch = Documents(chunks, line), Batch()
    unknown, skipped = "", 0
    try:
        for line, document in documents:  # noqa: B007
            for item in found_in(document):
                if item is None:
                    skipped += 1
                    continue
                found = True
                if not isinstance(item, Span):
                    yield item
                    continue
                batch.add(item)
                if batch.is_full:
                    yield of_protobuf(batch.take())
            if not found and not unknown and not is_empty_answer(document):
                unknown = described(document)
    except Unusable as error:
        raise InputError(f"{name}, line {line}: {error}") from None
    except RecursionError:
        raise InputError(f"{name}, line {line}: the JSON is nested too deeply") from None
    except Unreadable as error:
        if not (error.cut and found):
            raise InputError(f"{name}, {error}") from None
        warn(f"{name}, {error}")
    if batch.size:
        yield of_protobuf(batch.take())
    if not found and (unknown or documents.has_other_text):
        raise NotTraces(name, unknown or "text that is not JSON")
    if skipped:
        warn(f"{name}: {skipped} object(s) with a span id lack a trace id or times")
