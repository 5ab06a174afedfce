"""The manifest, from the processor that writes it to the verdict."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import propagate
from opentelemetry import trace as api
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spanguard.model import manifest
from spanguard.sdk import Description, ManifestProcessor, Policy
from tests.support.rig import Rig, findings, reports
from tests.support.shapes import EPOCH, agent, chat, request, span, tool, trace

BLIND = {"content": False}


def made(*tops, policy=None, **limits):
    """Play shapes through the real SDK. One named `consume` has a remote parent."""
    provider, exporter = TracerProvider(span_limits=SpanLimits(**limits)), InMemorySpanExporter()
    provider.add_span_processor(ManifestProcessor(policy))
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def play(shape, parent):
        start, end = (EPOCH + round(at * 10**6) for at in (shape.start, shape.end))
        if shape.name == "consume":
            propagate.inject(headers := {}, parent)
            parent = propagate.extract(headers)
        own = provider.get_tracer(shape.scope).start_span(
            shape.name, parent, attributes=shape.attributes, start_time=start
        )
        for child in shape.children:
            play(child, api.set_span_in_context(own))
        own.end(end)

    for top in tops:
        play(top, None)
    return list(exporter.get_finished_spans())


def sent(spans, *without):
    return encode_spans([s for s in spans if s.name not in without]).SerializeToString()


def one_run(at=0, wrap=lambda shape: shape, **options):
    asks = chat(at + 5, at + 300, calls=["c1"], **options)
    asks.name = "asks"
    calls = wrap(tool(at + 305, at + 500, "c1"))
    return agent(at, at + 900, asks, calls, chat(at + 505, at + 895, gets=["c1"], **options))


def verdicts(*bodies, **settings):
    return [v.reason or v.name for one in reports(*bodies, **settings) for v in one.verdicts]


def test_a_whole_run_is_ok_with_content_off():
    assert verdicts(trace(one_run(**BLIND))) == ["content_off"]
    assert verdicts(sent(made(one_run(**BLIND)))) == ["ok"]


def test_a_turn_without_a_tool_span_is_not_ok():
    run = agent(0, 900, chat(5, 300, calls=["c1"], **BLIND), chat(505, 895, **BLIND))
    assert verdicts(sent(made(run))) == ["content_off"]


@pytest.mark.parametrize("others", [[], [tool(305, 400, "c0")]], ids=["alone", "after another"])
def test_a_run_whose_tool_span_is_in_another_trace_is_not_ok(others):
    astray = tool(401 if others else 301, 504, "c1")
    run = agent(0, 900, chat(5, 300, calls=["c1"], **BLIND), *others, chat(505, 895, **BLIND))
    assert verdicts(sent(made(run, astray))) == ["content_off"]


@pytest.mark.parametrize("content", [True, False])
@pytest.mark.parametrize(
    ("name", "kind", "times"),
    [("execute_tool search", "tool_span_lost", (305, 500)), ("asks", "model_span_lost", (5, 300))],
)
def test_a_listed_span_that_is_absent_is_one_error_at_its_time(name, kind, times, content):
    (report,) = reports(sent(made(one_run(content=content)), name))
    (finding,), (verdict,) = report.raised, report.verdicts
    assert (finding.kind, finding.severity, finding.cause) == (kind, "error", "dropped")
    assert finding.gap == tuple(EPOCH + at * 10**6 for at in times)
    assert (verdict.name, verdict.lost) == ("violated", int(kind == "tool_span_lost"))


def test_a_trace_whose_every_genai_span_is_dropped():
    spans = made(span("POST", 0, 900, chat(5, 300), tool(305, 500, "c1")))
    found = findings(sent(spans, "chat model", "execute_tool search"))
    assert sorted(f.kind for f in found) == ["model_span_lost", "tool_span_lost"]


def test_a_call_that_ran_and_is_not_listed_is_not_instrumented():
    (finding,) = findings(sent(made(one_run(wrap=lambda _: span("work", 305, 500)))))
    assert (finding.kind, finding.cause) == ("tool_span_lost", "not_instrumented")


def untraced(*below):
    return made(one_run(wrap=lambda _: span("work", 305, 500, *below)))


def test_the_child_of_a_filtered_plain_span_does_not_outweigh_the_manifest():
    (finding,) = findings(sent(untraced(span("GET", 310, 490)), "work"))
    assert finding.cause == "unknown"


def test_a_span_that_lost_its_context_and_was_not_sampled():
    found = findings(sent(made(tool(10**6, 10**6 + 95, "c9"))), sent(untraced()))
    assert {f.kind: f.cause for f in found} == {
        "tool_span_orphaned": "context_lost",
        "tool_span_lost": "context_lost",
    }


def test_a_manifest_says_nothing_of_a_tool_that_its_processor_does_not_know():
    spans = made(one_run(wrap=lambda _: span("search", 305, 500)))
    again = made(one_run(wrap=lambda _: span("search", 305, 500)))
    assert [f.cause for f in findings(sent(spans), sent(again, "search")) if f.cause] == ["unknown"]


def test_a_runs_manifest_says_nothing_of_a_tool_beyond_a_remote_parent():
    whole, cut = (made(one_run(wrap=lambda call: span("consume", 304, 501, call))) for _ in "ab")
    found = findings(sent(whole), sent(cut, "consume", "execute_tool search"))
    assert [f.cause for f in found if f.cause] == ["unknown"]


def test_in_house_spans_are_listed_once_described():
    action = span("act", 305, 500)
    action.attributes["acme.kind"] = "action"
    described = {"role": "acme.kind", "roles": {"action": "tool"}}
    spans = made(
        one_run(wrap=lambda _: action), policy=Policy(dialects=(Description(**described),))
    )
    assert [f.cause for f in findings(sent(spans, "act"), dialects=[described])] == ["dropped"]


def test_plain_spans_may_be_filtered_out():
    run = one_run(wrap=lambda shape: span("plain", 304, 501, shape), **BLIND)
    spans = made(span("POST", 0, 901, span("plain", 0, 900, run), span("plain", 1, 2)))
    assert (findings(sent(spans, "plain")), verdicts(sent(spans, "plain"))) == ([], ["ok"])


def test_an_exempt_tool_may_be_filtered_out():
    body = sent(made(one_run(**BLIND)), "execute_tool search")
    assert verdicts(body, rules=[{"exempt_tools": ["search"]}]) == ["ok"]


def test_the_hop_waits_and_a_late_span_resolves_it():
    rig, spans = Rig(), made(one_run(**BLIND))
    rig.elapsed = 10**6
    rig.send(sent(spans, "execute_tool search"))
    rig.wait(29)
    assert rig.raised() == []
    rig.wait(5)
    assert rig.marks()["invoke_agent planner"]["spanguard.findings"] == ["tool_span_lost"]
    rig.send(sent(spans[1:2]))
    rig.wait(5)
    assert rig.resolved() == [("tool_span_lost", "late_span")]


def test_a_span_that_the_hop_may_have_refused_is_no_error():
    rig = Rig()
    rig.refuse()
    rig.send(sent(made(one_run(**BLIND)), "asks"))
    rig.wait(60)
    assert (rig.raised(), rig.verdicts()) == ([], {"inconclusive/hop_trouble": 1})


def test_a_roots_manifest_finds_the_spans_of_runs_that_were_archived():
    def run(at):
        own = one_run(at, **BLIND)
        own.attributes["gen_ai.operation.name"] = "invoke_workflow"
        return own

    rig, spans = Rig(), made(span("session", 0, 40_000, *(run(n * 1000) for n in range(40))))
    rig.elapsed = 10**6
    for at in range(0, len(spans), 4):
        rig.send(sent(spans[at : at + 4]))
        rig.wait(3)
    rig.wait_for_good()
    assert rig.open_findings() == []


@pytest.mark.parametrize("length", [16, 100])
def test_it_survives_a_limit_on_length(length):
    spans = made(one_run(**BLIND), one_run(**BLIND), max_attribute_length=length)
    assert verdicts(sent(spans)) == ["ok", "ok"]
    assert [f.cause for f in findings(sent(spans, "asks"))] == ["dropped"] * 2


def test_a_full_span_keeps_its_own_attributes():
    spans = made(one_run(**BLIND), one_run(**BLIND), max_span_attributes=2)
    assert [dict(s.attributes) for s in spans if s.parent is None] == [one_run().attributes] * 2
    assert spans[-1].dropped_attributes == 0


def test_a_span_that_needed_the_manifests_place_gets_none_again():
    provider = TracerProvider(span_limits=SpanLimits(max_span_attributes=1))
    provider.add_span_processor(ManifestProcessor())
    tracer, own = provider.get_tracer("app"), {"gen_ai.operation.name": "chat"}
    for _ in range(2):
        with tracer.start_as_current_span("root") as root:
            tracer.start_span("chat", attributes=own).end()
            root.set_attribute("late", 1)
    assert dict(root.attributes) == {"late": 1}


def test_a_sub_agent_cannot_vanish_with_its_own_manifest():
    helper = agent(310, 495, chat(315, 490), name="helper")
    helper.children[0].name = "inner"
    spans = made(one_run(wrap=lambda _: tool(305, 500, "c1", helper), **BLIND))
    assert verdicts(sent(spans)) == ["ok", "ok"]
    (report,) = reports(sent(spans, "inner", helper.name))
    assert [(f.kind, f.cause) for f in report.raised] == [("model_span_lost", "dropped")]
    assert [verdict.name for verdict in report.verdicts] == ["violated"]


def test_another_processs_tool_is_not_called_uninstrumented():
    def run(call, *, arrives):
        spans = made(agent(0, 900, chat(5, 300, calls=[call]), chat(505, 895, gets=[call])))
        context = spans[-1].context
        remote = tool(305, 500, call, parent_span_id=context.span_id.to_bytes(8), service="worker")
        return (
            sent(spans) + request(trace(remote, trace_id=context.trace_id.to_bytes(16))) * arrives
        )

    assert [f.cause for f in findings(run("c1", arrives=True), run("c2", arrives=False))] == [
        "unknown"
    ]


def test_it_is_bounded_and_then_proves_only_what_it_lists():
    calls = (tool(10, 20, name=f"t{n == 0}") for n in range(manifest.MAX_ENTRIES + 5))
    spans = made(agent(0, 900, chat(5, 9, **BLIND), *calls))
    assert len(manifest.entries(spans[-1].attributes[manifest.KEY])) == manifest.MAX_ENTRIES
    assert verdicts(sent(spans)) == ["content_off"]
    assert [f.tool for f in findings(sent(spans, "execute_tool tTrue"))] == ["tTrue"]


def test_it_holds_no_content():
    prose = "What is the weather; and why?"
    spans = made(agent(0, 900, chat(5, 300), tool(305, 500, "a;b,c", name=prose)))
    entries = manifest.entries(spans[-1].attributes[manifest.KEY])
    assert [(e.tool, e.call_id) for e in entries] == [("", ""), ("[withheld]", "a;b,c")]


def test_spans_of_one_name_can_have_two_roles():
    inner, outer = agent(10, 90, chat(20, 80)), tool(5, 95)
    inner.name, outer.children = outer.name, (inner,)
    spans = made(agent(0, 100, outer), agent(0, 100, outer))
    listed = [s.attributes.get(manifest.KEY, "1;-")[2] for s in spans]
    assert listed == ["-", "m", "-", "a"] * 2
    assert spans[-1].attributes[manifest.KEY].count(";t,") == 1


def test_a_span_that_outlives_its_parent_is_listed_further_up():
    provider = TracerProvider()
    provider.add_span_processor(ManifestProcessor())
    tracer = provider.get_tracer("app")
    step = tracer.start_span("step", api.set_span_in_context(root := tracer.start_span("root")))
    step.end()
    tracer.start_span("t", api.set_span_in_context(step), attributes=tool(0, 0).attributes).end()
    assert [entry.tool for entry in manifest.entries(root.attributes[manifest.KEY])] == ["search"]


def test_a_span_under_an_ended_parent_finds_its_run_among_many_open_ones():
    provider = TracerProvider()
    provider.add_span_processor(processor := ManifestProcessor())
    tracer = provider.get_tracer("app")
    inside = api.set_span_in_context(root := tracer.start_span("root"))
    (asks := tracer.start_span("m", inside, attributes=chat(0, 0).attributes)).end()
    others = [tracer.start_span("request") for _ in range(1000)]
    tracer.start_span("t", api.set_span_in_context(asks), attributes=tool(0, 0).attributes).end()
    assert [e.tool for e in manifest.entries(root.attributes[manifest.KEY])] == ["", "search"]
    for one in (root, *others):
        one.end()
    assert processor._open == processor._manifests == processor._outermost == {}


def test_threads_lose_no_entry():
    provider = TracerProvider()
    provider.add_span_processor(ManifestProcessor())
    tracer = provider.get_tracer("app")
    context = api.set_span_in_context(root := tracer.start_span("root"))
    attributes = tool(0, 0).attributes
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda _: tracer.start_span("t", context, attributes=attributes).end(), range(900)
            )
        )
    assert len(manifest.entries(root.attributes[manifest.KEY])) == 900


@pytest.mark.parametrize(
    "value",
    [
        "",
        "2;t,00,,1,2,,;.",
        "1;t,zz,,1,2,,;.",
        "1;t,0102030405060708,,1e9,2,,;.",
        "1;t,01020304",
        7,
    ],
)
def test_what_cannot_be_read_proves_nothing(value):
    run = one_run(**BLIND)
    run.attributes[manifest.KEY] = value
    assert (findings(trace(run)), verdicts(trace(run))) == ([], ["content_off"])
