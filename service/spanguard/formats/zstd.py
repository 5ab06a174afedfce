"""Reads zstd as a stream."""

import io
from typing import IO, Any

import zstandard


class _Stream(io.RawIOBase):
    """Its errors are those of any other file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._reader = zstandard.ZstdDecompressor().stream_reader(
            file, read_across_frames=True, closefd=False
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._reader.readinto(buffer))
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from None


def decompressed(file: IO[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Stream(file), 2**16)
