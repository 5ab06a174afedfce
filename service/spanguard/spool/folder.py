"""The data folder: private, and used by one process at a time."""

import mmap
import os
import shutil
from pathlib import Path

import filelock
import platformdirs

_MAX_FOOTPRINTS = 4 * 2**20
_MAX_RESERVE = 64 * 2**20


class FolderError(Exception):
    pass


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser() if path else platformdirs.user_state_path("spanguard")
        self._lock = filelock.FileLock(self.path / "lock", timeout=0, mode=0o600)
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A mounted volume belongs to somebody else, who has chosen its mode.
            if self.path.stat().st_uid == os.getuid():
                self.path.chmod(0o700)
            self._lock.acquire()
        except filelock.Timeout:
            raise FolderError(
                f"another spanguard is using {self.path}; give this one its own --data-dir"
            ) from None
        except OSError as error:
            raise FolderError(f"cannot use {self.path} as --data-dir: {error.strerror}") from None
        self.spool = self.path / "spool.db"
        self.findings = self.path / "findings.db"
        self.output = self.path / "output"
        self._footprints = self.path / "footprints.v1"
        self.used_before = self._footprints.exists()

    def footprints(self, disk_limit: int) -> mmap.mmap:
        """The file is written out in full, since a mapped hole on a full disk kills the process."""
        if not self._footprints.exists() or not self._footprints.stat().st_size:
            self._footprints.write_bytes(bytes(min(_MAX_FOOTPRINTS, disk_limit // 32)))
        with self._footprints.open("r+b") as file:
            return mmap.mmap(file.fileno(), 0)

    def size(self) -> int:
        total = 0
        for folder, _, names in os.walk(self.path):
            for name in names:
                try:
                    total += os.stat(os.path.join(folder, name)).st_size
                except FileNotFoundError:
                    continue
        return total

    def free(self) -> int:
        """Leave a reserve, because even deleting from SQLite needs room."""
        usage = shutil.disk_usage(self.path)
        return usage.free - min(_MAX_RESERVE, usage.total // 8)

    def close(self) -> None:
        self._lock.release()
