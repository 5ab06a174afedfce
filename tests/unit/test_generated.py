"""Generated files match their sources. `make generate` remakes them."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

from spanguard.model.owners import Who
from spanguard.settings.load import load
from spanguard_proto import view_pb2
from tools.reference import FOLDER, pages

REPOSITORY = Path(__file__).resolve().parents[2]
STALE = "run `make generate`"


@pytest.mark.parametrize("path", pages(), ids=lambda path: path.name)
def test_reference_page_is_current(path):
    assert path.read_text(encoding="utf-8") == pages()[path], STALE


def test_rules_example_is_accepted(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", pages()[FOLDER / "settings.md"], re.DOTALL)
    (config := tmp_path / "config.yaml").write_text(example)
    policy = load({"config": str(config)}, {}).policy()
    who = Who("support-agent", "triage", "staging")
    assert policy.exempts(who, "cached_lookup")
    assert policy.severity(who, "usage_mismatch") == "off"
    assert [rule.is_mute for rule in policy.rules] == [True, False]


def test_view_code_is_current(tmp_path):
    """Descriptors are compared, since the text around them differs between versions of protoc."""
    compiled = tmp_path / "view.pb"
    flags = [f"-I{REPOSITORY / 'proto_gen'}", f"--descriptor_set_out={compiled}"]
    assert protoc.main(["protoc", *flags, view_pb2.DESCRIPTOR.name]) == 0
    (schema,) = FileDescriptorSet.FromString(compiled.read_bytes()).file
    messages = list(schema.message_type)
    stubs = (files("spanguard_proto") / "view_pb2.pyi").read_text()
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            # The Python generator leaves these out.
            field.ClearField("json_name")
            assert f"{field.name.upper()}_FIELD_NUMBER" in stubs, STALE
    assert FileDescriptorProto.FromString(view_pb2.DESCRIPTOR.serialized_pb) == schema, STALE


@pytest.mark.parametrize("folder", [".", "packages/sdk"])
def test_view_code_loads_on_the_oldest_protobuf_allowed(folder):
    def version(pattern, text):
        return tuple(map(int, re.search(pattern + r"([\d.]+)", text)[1].split(".")))

    project = tomllib.loads((REPOSITORY / folder / "pyproject.toml").read_text())["project"]
    allowed = version(r"\bprotobuf>=", " ".join(project["dependencies"]))
    assert allowed >= version("Protobuf Python Version: ", Path(view_pb2.__file__).read_text())
