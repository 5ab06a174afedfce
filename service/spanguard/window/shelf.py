"""Remembers dossiers on disk, many to a page, with only their keys in memory."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple, Protocol

import msgspec
import zstandard

from spanguard.window import dossier
from spanguard.window.dossier import Dossier
from spanguard.window.ties import Tie, Ties

# Memory per remembered trace, in bytes.
KEY_WEIGHT: Final = 130
_PAGE_SIZE: Final = 256 * 1024
_CACHED_PAGES: Final = 4

_decode_keys = msgspec.msgpack.Decoder(tuple[list[bytes], dict[bytes, Tie]]).decode
_decode_content = msgspec.msgpack.Decoder(dict[bytes, msgspec.Raw]).decode


class Page(NamedTuple):
    number: int
    saved_at: float
    # The end of its latest span.
    latest: int
    keys: bytes
    content: bytes


class Pages(Protocol):
    """Where pages are kept. Writing them is part of the hop's checkpoint."""

    def page_keys(self, number: int) -> bytes: ...

    def page_content(self, number: int) -> bytes: ...


class _Stored(NamedTuple):
    number: int
    saved_at: float
    latest: int
    size: int


class Shelf:
    def __init__(self, pages: Pages, ties: Ties) -> None:
        # Each key's page. A dossier that is in `_unsaved` has a number that no page has.
        self.index: dict[bytes, int] = {}
        self.disk_size = 0
        self.unsaved_size = 0
        # Pages that are no longer needed and still on disk.
        self.discarded: list[int] = []
        self._pages = pages
        self._ties = ties
        self._stored: deque[_Stored] = deque()
        self._next = 1
        self._unsaved: dict[bytes, msgspec.Raw] = {}
        self._latest = 0
        self._cache: OrderedDict[int, dict[bytes, msgspec.Raw]] = OrderedDict()
        self._compress = zstandard.ZstdCompressor(level=-1, write_checksum=True).compress

    def restore(self, pages: Iterable[tuple[Page, int]]) -> None:
        """Take in the stored pages, oldest first, each with its size and without its content."""
        ties: dict[bytes, tuple[int, Tie]] = {}
        for page, size in pages:
            keys, tied = _decode_keys(page.keys)
            self.index.update(dict.fromkeys(keys, page.number))
            ties.update((key, (page.number, tie)) for key, tie in tied.items())
            self._note(page, size)
        for key, (number, tie) in sorted(ties.items(), key=lambda item: item[1][0]):
            if self.index[key] == number:
                self._ties.set(key, tie)

    def _note(self, page: Page, size: int) -> None:
        self._stored.append(_Stored(page.number, page.saved_at, page.latest, size))
        self.disk_size += size
        self._next = page.number + 1

    def put(self, key: bytes, content: Dossier, latest: int) -> None:
        encoded = self._unsaved[key] = msgspec.Raw(dossier.encode(content))
        self.unsaved_size += len(encoded)
        self.index[key] = 0
        if latest > self._latest:
            self._latest = latest

    def get(self, key: bytes) -> Dossier | None:
        """Return None if the dossier cannot be read."""
        number = self.index[key]
        try:
            if number and number not in self._cache:
                content = zstandard.decompress(self._pages.page_content(number))
                self._cache[number] = _decode_content(content)
                if len(self._cache) > _CACHED_PAGES:
                    self._cache.popitem(last=False)
            return dossier.decode((self._cache[number] if number else self._unsaved)[key])
        except (zstandard.ZstdError, ValueError, KeyError):
            return None

    def new_pages(self, now: float) -> list[tuple[Page, list[bytes]]]:
        """Return what is unsaved as pages. Call `saved` once they are committed."""
        pages = []
        for number, content in enumerate(self._chunks(), self._next):
            keys = list(content)
            tied = {key: tie for key in keys if (tie := self._ties.get(key))}
            packed = self._compress(dossier.encode(content))
            pages.append(
                (Page(number, now, self._latest, dossier.encode((keys, tied)), packed), keys)
            )
        return pages

    def _chunks(self) -> Iterator[dict[bytes, msgspec.Raw]]:
        chunk: dict[bytes, msgspec.Raw] = {}
        size = 0
        for key, encoded in self._unsaved.items():
            chunk[key] = encoded
            size += len(encoded)
            if size >= _PAGE_SIZE:
                yield chunk
                chunk, size = {}, 0
        if chunk:
            yield chunk

    def saved(self, pages: list[tuple[Page, list[bytes]]]) -> None:
        for page, keys in pages:
            self.index.update(dict.fromkeys(keys, page.number))
            self._note(page, len(page.keys) + len(page.content))
        self._unsaved.clear()
        self.discarded.clear()
        self.unsaved_size = self._latest = 0

    @property
    def oldest(self) -> float | None:
        return self._stored[0].saved_at if self._stored else None

    def forget_oldest(self) -> tuple[list[bytes], int]:
        """Return the keys that are forgotten, and the end of their latest span."""
        page = self._stored.popleft()
        self.disk_size -= page.size
        self.discarded.append(page.number)
        self._cache.pop(page.number, None)
        keys = _decode_keys(self._pages.page_keys(page.number))[0]
        gone = [key for key in keys if self.index.get(key) == page.number]
        for key in gone:
            del self.index[key]
        return gone, page.latest

    def forget_unsaved(self) -> tuple[list[bytes], int]:
        """The last resort while the disk takes nothing."""
        gone, latest = list(self._unsaved), self._latest
        for key in gone:
            del self.index[key]
        self._unsaved.clear()
        self.unsaved_size = self._latest = 0
        return gone, latest
