"""A virtual environment for the frameworks, whose pins need not agree with spanguard's."""

import hashlib
import subprocess
import sys
import venv
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def interpreter() -> Path:
    """Return the environment's Python. It is built once per requirements file and Python."""
    digest = hashlib.sha256(REQUIREMENTS.read_bytes() + sys.version.encode()).hexdigest()
    folder = user_cache_path("spanguard-tests", ensure_exists=True) / f"frameworks-{digest[:16]}"
    python = folder / "bin" / "python"
    # Written last, so that an interrupted installation is started again.
    complete = folder / "complete"
    with FileLock(folder.with_suffix(".lock")):
        if not (complete.exists() and python.exists()):
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run([python, *install, "--requirement", REQUIREMENTS], check=True)
            complete.touch()
    return python
