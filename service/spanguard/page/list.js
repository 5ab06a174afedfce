// The filtered list of findings. Alerts link here, so a list about one service leads with a trace.

import { BASE, get, getFinding } from "./api.js";
import { badge, copyable, facts, findingLink, h, listLink, query, table } from "./dom.js";
import { filterForm, only } from "./filters.js";
import { changesOf, explanation, traceCard } from "./finding.js";
import { ago, labels, owner, plural } from "./format.js";
import { causeOf, kindLabel, named } from "./groups.js";
import { sampledNotice, state } from "./states.js";
import { lookUp, traceNotice } from "./trace.js";
import { PERIODS, SEVERITIES, causeTitle, kindTitle, spelled } from "./words.js";

const PAGE_SIZE = 50;
const TEXTS = { id: "Trace or call id", service: "Service", agent: "Agent", environment: "Environment", tool: "Tool", service_version: "Version" };
const FILTERS = ["kind", "cause", "severity", "status", "since", ...Object.keys(TEXTS), "trace_id", "call_id", "tenant", "namespace", "owner", "until"];

const fields = (about) => [
  { name: "kind", label: "Kind", options: about.kinds, title: kindTitle },
  { name: "cause", label: "Cause", options: about.causes, title: causeTitle },
  { name: "severity", label: "Severity", options: SEVERITIES, title: spelled },
  { name: "status", label: "Status", options: ["open", "resolved"], title: spelled },
  { name: "since", label: "Period", options: Object.keys(PERIODS), title: (name) => `Last ${PERIODS[name]}` },
  ...Object.entries(TEXTS).map(([name, label]) => ({ name, label })),
];

const COLUMNS = {
  Finding: (finding) => [
    h("a.plain", { href: findingLink(finding) }, kindLabel(finding)),
    finding.status !== "open" && badge("Resolved", "ok"),
  ],
  Cause: causeOf,
  Agent: (finding) => [owner(finding), " ", labels(finding)],
  Version: (finding) => named(finding.service_version),
  Tool: (finding) => named(finding.tool),
  "Call id": (finding) => named(finding.call_id),
  Seen: (finding) => ago(finding.first_seen),
};

function results(page, filters, cursor) {
  if (!page.findings.length) {
    if (cursor) return state("info", "No older findings", h("a.button", { href: listLink(filters) }, "Back to the newest"));
    return Object.keys(filters).length
      ? state("info", "No findings match", h("p", "Names must match exactly. Try fewer filters or a longer period."))
      : state("ok", "No findings", h("p", "The store holds none. The ", h("a", { href: "#/" }, "overview"), " shows which runs have been judged."));
  }
  return [
    h("section.card.flush", table("findings", COLUMNS, page.findings)),
    h(
      "nav.actions",
      { "aria-label": "Pages" },
      cursor && h("a.button", { href: listLink(filters) }, "← Newest"),
      page.next_cursor && h("a.button", { href: listLink({ ...filters, cursor: page.next_cursor }) }, "Older →"),
      h("span.muted", `${plural(page.total, "finding")} in all`),
    ),
  ];
}

function exportButton(filters) {
  if (![filters.kind ?? "tool_span_lost"].flat().includes("tool_span_lost")) {
    return h("span.muted", "Only lost tool spans can be backfilled, so there is nothing to export.");
  }
  const href = `${BASE}api/call-ids.csv${query({ ...filters, kind: "tool_span_lost", status: "open" })}`;
  return h("a.button", { href, download: "call-ids.csv" }, "Export open call ids");
}

function leadCards([detail, summary], about) {
  const { finding } = detail;
  const title = finding.status === "open" ? finding.message : [badge("Resolved", "ok"), " ", kindTitle(finding.kind), finding.tool && `: ${finding.tool}`];
  const card = traceCard(detail, title, h("a.button", { href: findingLink(finding) }, "Open this finding"));
  card.append(h(".aside", facts([["Trace", copyable(finding.trace_id)], ["Call id", copyable(finding.call_id)]])));
  return [card, h(".pair", explanation(detail, summary, about))];
}

export function listView({ cursor, ...values }) {
  const filters = only(values, FILTERS);
  // A new id is searched for everywhere.
  const link = (changes) => listLink(changes.id && changes.id !== filters.id ? { id: changes.id } : { ...filters, ...changes });
  // Chosen once, so that a refresh does not swap the trace that is being read.
  let example;
  return {
    section: "findings",
    async load() {
      const page = await get("api/findings", { ...filters, cursor, limit: PAGE_SIZE });
      if ((filters.service || filters.id) && !cursor) {
        example ??= page.findings.find((finding) => finding.severity === "error") ?? page.findings[0];
      }
      const known = filters.id && (await lookUp(filters.id.trim(), filters.tenant, page.total > 0));
      const lead = example && (await Promise.all([getFinding(example.id), changesOf(example)]).catch(() => null));
      return { page, known, lead };
    },
    render({ page, known, lead }, about) {
      const title = typeof filters.service === "string" ? `Findings in ${owner(filters)}` : "Findings";
      const body = [
        h(".title", h("h1", title), exportButton(filters)),
        page.sampled && sampledNotice(),
        known && traceNotice(known),
        lead && leadCards(lead, about),
        filterForm(fields(about), filters, link, "#/findings"),
        (page.total > 0 || !known) && results(page, filters, cursor),
      ];
      return { title, body };
    },
  };
}
