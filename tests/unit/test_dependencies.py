"""What pyproject.toml declares, against what the source needs."""

import ast
import sys
import tomllib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIRED = [*map(Requirement, PROJECT["dependencies"] + EXTRAS["postgres"] + EXTRAS["sdk"])]
# Only pytest itself loads the plugin that imports it.
NOT_NEEDED = {*sys.stdlib_module_names, "spanguard", "spanguard_proto", "pytest"}


def imports():
    for path in [*ROOT.glob("service/**/*.py"), *ROOT.glob("proto_gen/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(name):
    """Distributions share `google` and `opentelemetry`, so only a file tells whose it is."""
    try:
        spec = find_spec(name)
    except ModuleNotFoundError:
        spec = None
    return Path(spec.origin) if spec else file_of(name.rpartition(".")[0])


def test_every_module_that_the_source_imports_is_declared():
    declared = {file.locate() for one in REQUIRED for file in metadata.files(one.name)}
    foreign = {name for name in imports() if name.partition(".")[0] not in NOT_NEEDED}
    assert "aiohttp" in foreign
    assert sorted(name for name in foreign if file_of(name) not in declared) == []


def test_no_cramjam_that_drops_lz4_frames_is_allowed():
    (cramjam,) = (one for one in REQUIRED if one.name == "cramjam")
    assert list(cramjam.specifier.filter(["2.9.0", "2.13.0", "2.14.0"])) == ["2.14.0"]
