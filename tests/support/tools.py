"""Programs that the tests run. `python -m tests.support.tools` fetches them."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import platformdirs
from filelock import FileLock

# These come from conda-forge unless they are on PATH.
CONDA_PACKAGES = {
    "helm": "kubernetes-helm=4.2.0",
    "docker-compose": "docker-compose=5.5.1",
    "etcd": "etcd=3.4.16",
    "go": "go-nocgo=1.26.3",
    "jaeger-all-in-one": "jaeger-all-in-one=1.31.0",
    "kubectl": "kubernetes-client=1.34.3",
    "kube-apiserver": "kubernetes-server=1.34.3",
    "kube-controller-manager": "kubernetes-server=1.34.3",
}


def installed(*names: str) -> Path:
    """The first of a program's names that is on PATH."""
    for name in names:
        if found := shutil.which(name):
            return Path(found)
    raise FileNotFoundError(f"put {names[0]} on PATH; .ci/run lists the Debian packages")


def conda_tool(name: str) -> Path:
    if found := shutil.which(name):
        return Path(found)
    package = CONDA_PACKAGES[name]
    key = hashlib.sha256(package.encode()).hexdigest()[:16]
    prefix = platformdirs.user_cache_path("spanguard-tests") / f"conda-{key}"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.with_suffix(".lock")):
        if not (prefix / "bin" / name).exists():
            if not shutil.which("micromamba"):
                raise FileNotFoundError(f"put {name} on PATH, or micromamba so that it is fetched")
            options = ("--yes", "--quiet", "--override-channels", "--channel", "conda-forge")
            run("micromamba", "create", *options, "--prefix", prefix, package)
    return prefix / "bin" / name


def run(*command: str | Path, **options) -> str:
    """Return what the command prints. A failure's exception carries all of its output."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(
            f"{command[0]} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        )
    return done.stdout


if __name__ == "__main__":
    for tool in CONDA_PACKAGES:
        print(conda_tool(tool))
