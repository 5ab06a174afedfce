"""What the two distributions declare, against what the source needs."""

import ast
import sys
import tomllib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import grimp
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SDK = tomllib.loads((ROOT / "packages/sdk/pyproject.toml").read_text())
REQUIRED = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["postgres"]
# Only pytest itself loads the plugin that imports it.
NOT_NEEDED = {*sys.stdlib_module_names, "spanguard", "spanguard_proto", "pytest"}


def imports(paths):
    for path in paths:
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


def undeclared(paths, requirements):
    names = [Requirement(line).name for line in requirements]
    declared = {file.locate() for name in names for file in metadata.files(name)}
    foreign = {name for name in imports(paths) if name.partition(".")[0] not in NOT_NEEDED}
    assert "msgspec" in foreign
    return sorted(name for name in foreign if file_of(name) not in declared)


def test_every_module_that_the_source_imports_is_declared():
    paths = [*ROOT.glob("service/**/*.py"), *ROOT.glob("proto_gen/**/*.py")]
    assert undeclared(paths, REQUIRED) == []


def test_the_sdk_distribution_has_everything_that_the_sdk_can_import():
    graph = grimp.build_graph("spanguard", "spanguard_proto", cache_dir=None)
    # Dialects are found at run time, so no import statement names them.
    roots = graph.find_descendants("spanguard.sdk") | graph.find_descendants("spanguard.dialects")
    paths = {file_of(name) for name in roots.union(*map(graph.find_upstream_modules, roots))}
    shipped = [
        ROOT / source for source in SDK["tool"]["hatch"]["build"]["hooks"]["custom"]["sources"]
    ]
    assert [path for path in paths if not any(map(path.is_relative_to, shipped))] == []
    assert undeclared(paths, SDK["project"]["dependencies"]) == []


def test_both_distributions_have_one_version_and_one_pytest_plugin():
    for key in ("version", "requires-python", "entry-points"):
        assert SDK["project"][key] == PROJECT[key]


def test_no_cramjam_that_drops_lz4_frames_is_allowed():
    (cramjam,) = (one for one in map(Requirement, REQUIRED) if one.name == "cramjam")
    assert list(cramjam.specifier.filter(["2.9.0", "2.13.0", "2.14.0"])) == ["2.14.0"]
