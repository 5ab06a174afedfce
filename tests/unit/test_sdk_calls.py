import json
from collections import namedtuple
from types import SimpleNamespace

import pytest

from spanguard.sdk import ToolSpanLossError
from tests.support.guarded import Traced


class Model:
    """Iterates over its fields, as a Pydantic model does."""

    def __iter__(self):
        return iter([("tool", "search"), ("query", "secret")])


def declared(app):
    (message,) = json.loads(app.spans[-1].attributes["gen_ai.output.messages"])
    return [(part["name"], part["id"]) for part in message["parts"]]


@pytest.mark.parametrize(
    "source",
    [
        Model(),
        namedtuple("Action", "tool query")("search", "secret"),
        SimpleNamespace(type="ai", content=["secret"], tool_calls=[]),
        SimpleNamespace(type="ai", name="agent", id="m1", content="secret", tool_calls=[]),
        {"role": "assistant", "content": [{"type": "server_tool_use", "id": "s", "name": "web"}]},
        [{"type": "mcp_call", "id": "mcp_68a6102a4968819c8177b05584dd627b", "name": "roll"}],
    ],
)
def test_what_is_no_call_of_the_application_is_not_declared(source):
    app = Traced()
    with app.run() as run:
        run.declare(source)
    assert declared(app) == []


@pytest.mark.parametrize(
    "arguments", [("c1",), (["c1"],), ("f", "c1"), (("f", "c1"),), ([("f", "c1")],)]
)
def test_a_call_may_be_declared_by_its_id(arguments):
    app = Traced()
    with app.run(strict=True) as run:
        run.declare(*arguments)
        run.bind(str, tool="f", call_id="c1")()
    assert declared(app) == [("f", "c1")]


@pytest.mark.parametrize("calls", [["c1", "c2"], [("f", "c1"), ("f", "c2")]])
def test_a_loss_names_the_call_as_it_was_declared(calls):
    run = Traced().run(strict=True)
    run.declare(calls)
    with pytest.raises(ToolSpanLossError) as raised, run:
        run.bind(str, tool="f", call_id="c1")()
    assert raised.value.call_ids == ["c2"]
