"""The headers that each service's runs last came with, so that a backfilled span joins them."""

from typing import Final

from spanguard.otlp.tenants import Headers

_MAX_ROUTES: Final = 2000

# A tenant, a service, its namespace and its environment.
Sender = tuple[str, str, str, str]


class Routes:
    def __init__(self) -> None:
        self.headers: dict[Sender, Headers] = {}
        self.unsaved: set[Sender] = set()

    def note(self, sender: Sender, headers: Headers) -> None:
        before = self.headers.pop(sender, ())
        if headers:
            self.headers[sender] = headers
        if headers != before:
            self.unsaved.add(sender)
        if len(self.headers) > _MAX_ROUTES:
            self.note(next(iter(self.headers)), ())
