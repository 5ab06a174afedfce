"""Node programs that use the OpenTelemetry SDK."""

import hashlib
import os
import shutil
import subprocess

from filelock import FileLock
from platformdirs import user_cache_path

from tests.support.processes import REPOSITORY

FOLDER = REPOSITORY / "tests/integration/node"


def node(program, *arguments) -> str:
    """Return what a program prints. The packages are installed once per `package.json`."""
    digest = hashlib.sha256((FOLDER / "package.json").read_bytes()).hexdigest()[:16]
    folder = user_cache_path("spanguard-tests", ensure_exists=True) / f"node-{digest}"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "complete").exists():
            shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
            quiet = ("--no-package-lock", "--no-audit", "--no-fund", "--no-update-notifier")
            subprocess.run(["npm", "install", "--ignore-scripts", *quiet], cwd=folder, check=True)
            (folder / "complete").touch()
    env = {"PATH": os.environ["PATH"], "NODE_PATH": str(folder / "node_modules")}
    return subprocess.check_output(["node", FOLDER / program, *arguments], env=env, text=True)
