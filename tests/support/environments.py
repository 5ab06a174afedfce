"""Virtual environments for frameworks and backends, whose pins need not agree with spanguard's."""

import hashlib
import subprocess
import sys
import venv
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def interpreter(requirements: Path) -> Path:
    """Return the environment's Python. It is built once per requirements file and Python."""
    digest = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()
    folder = user_cache_path("spanguard-tests", ensure_exists=True) / f"python-{digest[:16]}"
    python = folder / "bin" / "python"
    # Written last, so that an interrupted installation is started again.
    complete = folder / "complete"
    with FileLock(folder.with_suffix(".lock")):
        if not (complete.exists() and python.exists()):
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run([python, *install, "--requirement", requirements], check=True)
            complete.touch()
    return python
