"""The report as JUnit XML, and as annotations for GitHub Actions."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from spanguard.model.causes import advice
from spanguard.model.reasons import REASONS
from spanguard.model.text import printable
from spanguard.report.gate import TOO_FEW_RUNS, Fault
from spanguard.report.report import Report, owner, title


def _details(report: Report) -> dict[Fault, str]:
    """For each fault, an example and what to do."""
    found = {fault: REASONS.get(fault.what, "") for fault in report.outcome.failures}
    for group, (finding, _) in report.totals.examples.items():
        cause = f" Cause: {finding.cause}. {finding.cause_evidence}" if finding.cause else ""
        fix = advice(finding.kind, finding.cause).fix
        found[Fault(*group[:5])] = f"{finding.message} Trace {finding.trace_id}.{cause} {fix}"
    return found


def junit(report: Report) -> str:
    """A suite for each service, with a test for each agent that passes and each fault."""
    root, suites = Element("testsuites", name="spanguard"), dict[str, Element]()
    details, outcome = _details(report), report.outcome

    def case(service: str, name: str) -> Element:
        if service not in suites:
            suites[service] = SubElement(root, "testsuite", name=printable(service))
        return SubElement(
            suites[service], "testcase", classname=printable(service), name=printable(name)
        )

    for fault, said in outcome.failures.items():
        failed = case(fault.service, f"{fault.agent or 'runs'}: {fault}")
        failure = SubElement(failed, "failure", type=fault.what, message=printable(said))
        failure.text = printable(details[fault])
    failing = {(fault.service, fault.agent) for fault in outcome.failures}
    for row in report.totals.rows():
        if row.tool is None and row.runs and (row.service, row.agent) not in failing:
            passed = case(row.service, row.agent or "runs")
            if sum(row.inconclusive.values()) == row.runs:
                SubElement(
                    passed, "skipped", message=f"inconclusive: {', '.join(row.inconclusive)}"
                )
    if outcome.status == TOO_FEW_RUNS:
        SubElement(case("spanguard", "enough runs"), "failure", message=outcome.summary)
    for element in (root, *root):
        for name, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            element.set(name, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return tostring(root, "unicode", xml_declaration=False)


def _command(level: str, heading: str, message: str) -> str:
    """`printable` has left no line break to escape."""
    heading, message = (printable(text).replace("%", "%25") for text in (heading, message))
    return f"::{level} title={heading.replace(':', '%3A').replace(',', '%2C')}::{message}"


def github(report: Report) -> Iterator[str]:
    details, outcome = _details(report), report.outcome
    for fault, said in outcome.failures.items():
        heading = f"spanguard: {owner(fault.service, fault.agent)}"
        yield _command("error", heading, f"{said}. {details[fault]}")
    for group, count in report.totals.worst_groups():
        if (fault := Fault(*group[:5])) in details and fault not in outcome.failures:
            yield _command("warning", f"spanguard: {title(group, count)}", details[fault])
    verdicts = ", ".join(f"{n} {name}" for name, n in report.totals.verdicts.items())
    level = "error" if outcome.status == TOO_FEW_RUNS else "notice"
    yield _command(level, "spanguard", f"{outcome.summary} Runs: {verdicts}.")
