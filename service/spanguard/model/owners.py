"""Whose a run or a finding is. Figures, alerts and the page keep these apart."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING, Final, NamedTuple

import msgspec

if TYPE_CHECKING:
    from spanguard.model.findings import Finding
    from spanguard.model.spans import Origin

# In a filter, this stands for a label that has no value.
NONE: Final = "(none)"
# In place of the names of the agents that have no series of their own.
OVERFLOW: Final = "_other"
# What the hop's metrics, its alert rules and Prometheus itself use.
RESERVED_LABELS: Final = frozenset(
    [
        "service_name",
        "agent",
        "environment",
        "namespace",
        "tenant",
        "verdict",
        "reason",
        "outcome",
        "kind",
        "severity",
        "by",
        "covered",
        "window",
        "call_ids",
        "cause",
        "fixed_by",
        "tool",
        "service_version",
        "filters",
        "damaged",
        "tally",
        "what",
        "job",
        "instance",
        "alertname",
        "alertstate",
    ]
)


class Who(NamedTuple):
    """An agent. It is part of the spool's and the store's formats."""

    service: str
    agent: str = ""
    environment: str = ""
    namespace: str = ""
    tenant: str = ""
    # The labels of `--owner-attributes`, as `owner_text` writes them.
    owner: str = ""


def label_for(attribute: str) -> str:
    return re.sub(r"^(?=\d)|\W", "_", attribute, flags=re.ASCII)


def owner_text(labels: dict[str, str]) -> str:
    return msgspec.json.encode(labels, order="sorted").decode() if labels else ""


@lru_cache(maxsize=4096)
def owner_labels(text: str) -> dict[str, str]:
    """Do not change the result."""
    return msgspec.json.decode(text or "{}", type=dict[str, str])


def who_sent(origin: "Origin", agent: str, tenant: str) -> Who:
    return Who(origin.service, agent, origin.environment, origin.namespace, tenant, origin.owner)


def who_has(finding: "Finding") -> Who:
    labels = finding.agent, finding.environment, finding.namespace, finding.tenant
    agent, environment, namespace, tenant = (label or "" for label in labels)
    return Who(finding.service, agent, environment, namespace, tenant, owner_text(finding.owner))
