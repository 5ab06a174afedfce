"""Remembers trace states in compressed pages, which the driver keeps, with only keys in memory."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Final, NamedTuple, Protocol

import msgspec
import zstandard

from spanguard.detector.state import TraceState
from spanguard.detector.subscriptions import Subscription, Subscriptions

# Memory per key, in bytes.
KEY_WEIGHT: Final = 130
_PAGE_SIZE: Final = 256 * 1024
_CACHED_PAGES: Final = 4

_encode = msgspec.msgpack.Encoder().encode
_decode_state = msgspec.msgpack.Decoder(TraceState).decode
_decode_alias = msgspec.msgpack.Decoder(bytes).decode
_decode_keys = msgspec.msgpack.Decoder(tuple[list[bytes], dict[bytes, Subscription]]).decode
_decode_content = msgspec.msgpack.Decoder(dict[bytes, msgspec.Raw]).decode


class StatePage(NamedTuple):
    number: int
    saved_at: float
    # The end of its latest span.
    latest: int
    keys: bytes
    content: bytes


class Pages(Protocol):
    def page_keys(self, number: int) -> bytes: ...

    def page_content(self, number: int) -> bytes: ...


def _in_archive(key: bytes) -> bool:
    return key.find(0, 16) >= 0


class TraceStateStore:
    def __init__(self, pages: Pages, subscriptions: Subscriptions) -> None:
        # Each key's page. One that is in `_unsaved` has a number that no page has.
        self.index: dict[bytes, int] = {}
        self.disk_size = self.unsaved_size = 0
        # Pages that are no longer needed and still on disk.
        self.discarded: list[int] = []
        self._pages = pages
        self._subscriptions = subscriptions
        # Each page, without its bytes, and its size.
        self._stored: deque[tuple[StatePage, int]] = deque()
        self._next = 1
        self._unsaved: dict[bytes, msgspec.Raw] = {}
        self._new_keys: list[list[bytes]] = []
        self._latest = self._archive_keys = 0
        self._cache: OrderedDict[int, dict[bytes, msgspec.Raw]] = OrderedDict()
        self._compress = zstandard.ZstdCompressor(level=-1, write_checksum=True).compress

    @property
    def traces(self) -> int:
        return len(self.index) - self._archive_keys

    def restore(self, pages: Iterable[tuple[StatePage, int]], *, readable: bool) -> None:
        """Take in the stored pages, oldest first, each with its size and without its content."""
        found: dict[bytes, tuple[int, Subscription]] = {}
        for page, size in pages:
            self._next = page.number + 1
            if not readable:
                self.discarded.append(page.number)
                continue
            keys, subscriptions = _decode_keys(page.keys)
            found.update((key, (page.number, one)) for key, one in subscriptions.items())
            self._note(page, keys, size)
        self._archive_keys = sum(map(_in_archive, self.index))
        for key, (number, subscription) in sorted(found.items(), key=lambda item: item[1][0]):
            if self.index[key] == number:
                self._subscriptions.set(key, subscription)

    def _note(self, page: StatePage, keys: list[bytes], size: int) -> None:
        self.index.update(dict.fromkeys(keys, page.number))
        self._stored.append((page._replace(keys=b"", content=b""), size))
        self.disk_size += size

    def put(self, key: bytes, state: TraceState, latest: int) -> None:
        self._put(key, _encode(state))
        if latest > self._latest:
            self._latest = latest

    def put_alias(self, key: bytes, target: bytes) -> None:
        self._put(key, _encode(target))

    def _put(self, key: bytes, encoded: bytes) -> None:
        self._archive_keys += key not in self.index and _in_archive(key)
        self._unsaved[key] = msgspec.Raw(encoded)
        self.unsaved_size += len(encoded)
        self.index[key] = 0

    def get(self, key: bytes) -> TraceState | None:
        """Return None if it is not remembered, or cannot be read."""
        try:
            return _decode_state(self._read(key))
        except (zstandard.ZstdError, ValueError, KeyError):
            return None

    def get_alias(self, key: bytes) -> bytes:
        try:
            return _decode_alias(self._read(key))
        except (zstandard.ZstdError, ValueError, KeyError):
            return b""

    def _read(self, key: bytes) -> msgspec.Raw:
        number = self.index[key]
        if number and number not in self._cache:
            content = zstandard.decompress(self._pages.page_content(number))
            self._cache[number] = _decode_content(content)
            if len(self._cache) > _CACHED_PAGES:
                self._cache.popitem(last=False)
        return (self._cache[number] if number else self._unsaved)[key]

    def new_pages(self, now: float) -> list[StatePage]:
        """Return what is unsaved as pages. Call `saved` once they are stored."""
        self._new_keys, size = [], _PAGE_SIZE
        for key, encoded in self._unsaved.items():
            if size >= _PAGE_SIZE:
                self._new_keys.append([])
                size = 0
            self._new_keys[-1].append(key)
            size += len(encoded) + len(key)
        pages, subscribed = [], self._subscriptions.by_trace
        for number, keys in enumerate(self._new_keys, self._next):
            head = _encode((keys, {key: subscribed[key] for key in keys if key in subscribed}))
            content = self._compress(_encode({key: self._unsaved[key] for key in keys}))
            pages.append(StatePage(number, now, self._latest, head, content))
        return pages

    def saved(self, pages: list[StatePage]) -> None:
        for page, keys in zip(pages, self._new_keys, strict=True):
            self._note(page, keys, len(page.keys) + len(page.content))
        self._next += len(pages)
        self._unsaved.clear()
        self.discarded.clear()
        self.unsaved_size = self._latest = 0

    @property
    def oldest(self) -> float | None:
        return self._stored[0][0].saved_at if self._stored else None

    def forget_oldest(self) -> tuple[list[bytes], int]:
        """Return the keys that are forgotten, and the end of their latest span."""
        page, size = self._stored.popleft()
        self.disk_size -= size
        self.discarded.append(page.number)
        self._cache.pop(page.number, None)
        keys = _decode_keys(self._pages.page_keys(page.number))[0]
        return self._forget([k for k in keys if self.index.get(k) == page.number]), page.latest

    def forget_unsaved(self) -> tuple[list[bytes], int]:
        """The last resort while the disk takes nothing."""
        gone, latest = self._forget(list(self._unsaved)), self._latest
        self._unsaved.clear()
        self.unsaved_size = self._latest = 0
        return gone, latest

    def _forget(self, keys: list[bytes]) -> list[bytes]:
        for key in keys:
            del self.index[key]
        self._archive_keys -= sum(map(_in_archive, keys)) if self._archive_keys else 0
        return keys
