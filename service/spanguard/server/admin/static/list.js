// The filtered list of findings. Alerts link here, so a list about one service leads with a trace.

import { BASE, get, getFinding } from "./api.js";
import { badge, findingLink, h, listLink, query, table } from "./dom.js";
import { explanation, traceCard } from "./finding.js";
import { ago, owner } from "./format.js";
import { causeOf, kindLabel, named } from "./groups.js";
import { sampledNotice, state } from "./states.js";
import { PERIODS, SEVERITIES, kindTitle, spelled } from "./words.js";

const PAGE_SIZE = 50;
const TEXTS = { service: "Service", agent: "Agent", tool: "Tool", service_version: "Version" };
// These have no field of their own, and show as chips.
const OTHERS = ["trace_id", "call_id", "cause", "tenant", "until"];
const FILTERS = ["kind", "severity", "status", "since", ...Object.keys(TEXTS), ...OTHERS];

function filterForm(filters, about) {
  const submit = (event) => {
    event.preventDefault();
    const form = event.currentTarget;
    const { id, ...values } = Object.fromEntries(new FormData(form));
    const wanted = id.trim();
    if (/^[0-9a-f]{32}$/i.test(wanted)) values.trace_id = wanted.toLowerCase();
    else if (wanted) values.call_id = wanted;
    delete form.dataset.edited;
    location.hash = listLink({ ...filters, ...values });
  };
  const field = (label, control) => h("label", h("span.label", label), control);
  const input = (name, label) =>
    field(label, h("input", { name, value: filters[name], placeholder: "Any", autocomplete: "off", spellcheck: "false" }));
  const select = (name, label, known, title) => {
    // A link may carry a value that is not on offer, such as an exact time.
    const values = [...new Set(["", ...known, filters[name] ?? ""])];
    const options = values.map((value) =>
      h("option", { value, selected: value === filters[name] }, known.includes(value) ? title(value) : value || "Any"),
    );
    return field(label, h("select", { name, onchange: (e) => e.target.form.requestSubmit() }, options));
  };
  const chips = OTHERS.filter((name) => filters[name]).map((name) =>
    h("a.chip", { href: listLink({ ...filters, [name]: "" }), title: "Remove this filter" }, `${spelled(name)}: ${filters[name]} ×`),
  );
  return h(
    "form.card.filters",
    { role: "search", onsubmit: submit, oninput: (e) => (e.currentTarget.dataset.edited = "") },
    select("kind", "Kind", about.kinds, kindTitle),
    select("severity", "Severity", SEVERITIES, spelled),
    select("status", "Status", ["open", "resolved"], spelled),
    select("since", "Period", Object.keys(PERIODS), (name) => `Last ${PERIODS[name]}`),
    input("id", "Trace or call id"),
    Object.entries(TEXTS).map(([name, label]) => input(name, label)),
    h(".actions", h("button.button", "Apply"), Object.keys(filters).length > 0 && h("a", { href: "#/findings" }, "Clear")),
    chips.length > 0 && h(".chips", chips),
  );
}

const COLUMNS = {
  Finding: (finding) => [
    h("a.plain", { href: findingLink(finding) }, kindLabel(finding)),
    finding.status !== "open" && badge("Resolved", "ok"),
  ],
  Cause: causeOf,
  Agent: owner,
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
  const pages = [
    cursor && h("a.button", { href: listLink(filters) }, "← Newest"),
    page.next_cursor && h("a.button", { href: listLink({ ...filters, cursor: page.next_cursor }) }, "Older →"),
  ].filter(Boolean);
  return [
    h("section.card.flush", table("findings", COLUMNS, page.findings)),
    pages.length > 0 && h("nav.actions", { "aria-label": "Pages" }, pages),
  ];
}

export function listView({ cursor, ...values }) {
  const filters = Object.fromEntries(FILTERS.filter((name) => values[name]).map((name) => [name, values[name]]));
  // Chosen once, so that a refresh does not swap the trace that is being read.
  let example;
  return {
    section: "findings",
    async load() {
      const page = await get("api/findings", { ...filters, cursor, limit: PAGE_SIZE });
      if (filters.service && !cursor) {
        example ??= page.findings.find((finding) => finding.severity === "error") ?? page.findings[0];
      }
      if (!example) return { page };
      const { id, service, agent, kind } = example;
      const lead = await Promise.all([getFinding(id), get("api/summary", { service, agent, kind })]).catch(() => null);
      return { page, lead };
    },
    render({ page, lead }, about) {
      const csv = `${BASE}api/call-ids.csv${query({ ...filters, status: "open" })}`;
      const title = filters.service ? `Findings in ${owner(filters)}` : "Findings";
      const [detail, summary] = lead ?? [];
      const body = [
        h(".title", h("h1", title), h("a.button", { href: csv, download: "call-ids.csv" }, "Export open call ids")),
        page.sampled && sampledNotice(),
        detail && [
          traceCard(detail, detail.finding.message, h("a.button", { href: findingLink(detail.finding) }, "Open this finding")),
          h(".pair", explanation(detail, summary, about)),
        ],
        filterForm(filters, about),
        results(page, filters, cursor),
      ];
      return { title, body };
    },
  };
}
