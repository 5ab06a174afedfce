"""What each backend's module provides. Times are nanoseconds since 1970."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import ClassVar, Final, NamedTuple
from urllib.parse import quote

import msgspec

from spanguard.fetch.api import Api, NotThere

SECOND: Final = 10**9
MS: Final = 10**6


class Period(NamedTuple):
    start: int
    end: int


class Listed(NamedTuple):
    time: int
    id: str


class Document(NamedTuple):
    content: bytes
    # Attributes for its spans' resource, where the backend keeps them apart or not at all.
    resource: Mapping[str, str] = {}


class Backend(ABC):
    # What --service names.
    unit: ClassVar = "service"
    example: ClassVar[str]
    # How many traces `read` takes at once.
    batch: ClassVar = 1
    # Its clients' usual variables: a bearer token, a user and a password, and whole headers.
    token_variable: ClassVar = ""
    login_variables: ClassVar[tuple[str, ...]] = ()
    headers_variable: ClassVar = ""
    # By header.
    header_variables: ClassVar[Mapping[str, str]] = {}

    def __init__(self, api: Api) -> None:
        self.api = api

    @abstractmethod
    def connect(self) -> list[str] | None:
        """Return its services, if it lists them. Raise `NotThere` if it is another backend."""

    @abstractmethod
    def search(self, services: Sequence[str], period: Period) -> Iterator[Listed]:
        """Yield the traces of these services, or of all, newest first. Some may repeat."""

    @abstractmethod
    def read(self, ids: Sequence[str]) -> Iterator[Document]:
        """Yield all the spans of these traces, leaving out traces that it lacks."""

    def read_each(
        self, path: str, ids: Iterable[str], query: Mapping[str, str] | None = None
    ) -> Iterator[Document]:
        for trace_id in ids:
            with suppress(NotThere):
                yield Document(self.api.read(f"{path}/{quote(trace_id, safe='')}", query))


def joined(pages: Iterable[list[msgspec.Raw]], resource: Mapping[str, str]) -> Iterator[Document]:
    """Make one answer of the `data` of several."""
    if rows := [row for page in pages for row in page]:
        yield Document(msgspec.json.encode({"data": rows}), resource)


def iso(time: int) -> str:
    return datetime.fromtimestamp(time / SECOND, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanoseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e6) * 1000
