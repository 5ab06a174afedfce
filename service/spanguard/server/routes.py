"""The headers that each service's runs last came with, so that a backfilled span joins them."""

from collections.abc import Iterable
from typing import Final

from spanguard.dialects.reader import SpanReader
from spanguard.otlp.tenants import Headers, Tenant

MAX_ROUTES: Final = 2000

# A tenant, a service, its namespace and its environment.
Sender = tuple[str, str, str, str]


class Routes:
    def __init__(self) -> None:
        self.headers: dict[Sender, Headers] = {}
        self.unsaved: set[Sender] = set()

    def note_all(self, readers: Iterable[SpanReader], tenant: Tenant) -> None:
        for origin in {reader.origin for reader in readers if reader.dialects}:
            self._note(
                (tenant.name, origin.service, origin.namespace, origin.environment), tenant.headers
            )

    def _note(self, sender: Sender, headers: Headers) -> None:
        before = self.headers.pop(sender, ())
        if headers:
            self.headers[sender] = headers
        if headers != before:
            self.unsaved.add(sender)
        if len(self.headers) > MAX_ROUTES:
            self._note(next(iter(self.headers)), ())
