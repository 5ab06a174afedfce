"""The data folder: private, and used by one process at a time."""

import mmap
import os
import shutil
from contextlib import suppress
from pathlib import Path

import filelock
import platformdirs

_MAX_SEEN = 4 * 2**20
_MAX_RESERVE = 64 * 2**20
_ROW_SIZE = 8


class FolderError(Exception):
    pass


def _mapped(path: Path, size: int) -> mmap.mmap:
    """The file is written out in full, since a mapped hole on a full disk kills the process."""
    if not path.exists() or not path.stat().st_size:
        draft = path.with_suffix(".new")
        draft.write_bytes(bytes(size))
        draft.rename(path)
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


class Folder:
    def __init__(self, path: str) -> None:
        chosen = Path(path).expanduser() if path else platformdirs.user_state_path("spanguard")
        self.path = chosen.absolute()
        self._lock = filelock.FileLock(self.path / "lock", timeout=0, mode=0o600)
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A mounted volume belongs to somebody else, who has chosen its mode.
            if self.path.stat().st_uid == os.getuid():
                self.path.chmod(0o700)
            self._lock.acquire()
            self._last_row = _mapped(self.path / "acknowledged", _ROW_SIZE)
        except filelock.Timeout:
            raise FolderError(
                f"another spanguard is using {self.path}; give this one its own --data-dir"
            ) from None
        except OSError as error:
            raise FolderError(f"cannot use {self.path} as --data-dir: {error.strerror}") from None
        self.spool = self.path / "spool.db"
        self.findings = self.path / "findings.db"
        self.output = self.path / "output"
        self._seen = self.path / "seen-traces"
        with suppress(FileNotFoundError):
            (self.path / "footprints.v1").rename(self._seen)
        self.used_before = self._seen.exists()
        # A hop that stops on an error leaves one of these files, which tell the next start.
        self.found_damage = self.path / "found-damage"
        self.failed = self.path / "failed"

    @property
    def acknowledged(self) -> int:
        """The last inbox row that was committed, or an earlier one after a power cut.

        SQLite takes a damaged log for one that was never committed, and drops it without a word.
        This record is kept outside it, so that such a loss is noticed.
        """
        return int.from_bytes(self._last_row[:_ROW_SIZE], "little")

    @acknowledged.setter
    def acknowledged(self, row: int) -> None:
        size = min(len(self._last_row), _ROW_SIZE)
        self._last_row[:size] = row.to_bytes(_ROW_SIZE, "little")[:size]

    def seen_traces(self, disk_limit: int) -> mmap.mmap:
        return _mapped(self._seen, min(_MAX_SEEN, disk_limit // 32))

    def sizes(self) -> tuple[int, int]:
        """Return the bytes in the spool's files, and in all the others."""
        spool = others = 0
        for folder, _, names in os.walk(self.path):
            for name in names:
                path = os.path.join(folder, name)
                with suppress(FileNotFoundError):
                    size = os.stat(path).st_size
                    if path.startswith(str(self.spool)):
                        spool += size
                    else:
                        others += size
        return spool, others

    def free(self) -> int:
        """Leave a reserve, because even deleting from SQLite needs room."""
        usage = shutil.disk_usage(self.path)
        return usage.free - min(_MAX_RESERVE, usage.total // 8)

    def close(self) -> None:
        self._lock.release()
