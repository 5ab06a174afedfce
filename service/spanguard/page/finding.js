// One finding: its trace, what changed, the fix, the evidence and the owner.

import { BASE, get, getFinding } from "./api.js";
import { agentLink, badge, card, command, copyable, facts, findingLink, h, listLink, notice, prose } from "./dom.js";
import { ago, count, duration, moment, owner } from "./format.js";
import { filtersOf, kindLabel, whatChanged } from "./groups.js";
import { loading } from "./states.js";
import { waterfall } from "./waterfall.js";
import { causeTitle, evidenceTitle, kindTitle, resolutionText, spelled } from "./words.js";

const MAX_RELATED = 20;
// The waterfall and the message already say these.
const SHOWN_ELSEWHERE = ["rule", "call", "gap_start_unix_nano", "gap_end_unix_nano", "cause_since_unix_nano", "agent_has_no_tool_spans"];

function backendLink(url, label) {
  if (!/^https?:\/\//i.test(url ?? "")) return null;
  return h("a.button", { href: url, target: "_blank", rel: "noopener noreferrer" }, `${label} ↗`);
}

function backendLinks({ finding, trace_url: url }) {
  const { trace_id: own, other_trace_id: other } = finding;
  return [
    backendLink(url, "Open in your trace backend"),
    other && url?.includes(own) && backendLink(url.replaceAll(own, other), "Open the other trace"),
  ];
}

export function traceCard(detail, title, action) {
  const { finding, skeleton, spans, related } = detail;
  return h(
    "section.card.trace",
    h("header", h("h2", title), h(".actions", backendLinks(detail), action)),
    skeleton.length
      ? waterfall(skeleton, finding, related, spans <= skeleton.length)
      : h("p.aside", "No outline of this trace was stored."),
    skeleton.length > 0 &&
      spans > skeleton.length &&
      h("p.aside", `Of ${count(spans)} spans, the ${count(skeleton.length)} nearest the fault were stored.`),
  );
}

const shellWord = (text) => (/^[\w:/.-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function backfill(finding, about) {
  if (finding.kind !== "tool_span_lost" || finding.status !== "open" || !finding.call_id) return null;
  if (about.mode === "observe") return h("p.muted", "This hop forwards nothing, so it cannot backfill.");
  const token = about.needs_admin_token ? " Set `SPANGUARD_ADMIN_TOKEN` first." : "";
  return [
    h("h3", prose(`Backfill from a log with \`call_id\`, \`start\` and \`end\`.${token}`)),
    command(`${shellWord(about.command)} backfill tool-log.csv --url ${shellWord(BASE.replace(/\/$/, ""))}`),
  ];
}

export const changesOf = (finding) => get("api/summary", { ...filtersOf(finding), kind: finding.kind });

/** The cards that say what changed and what to do. */
export function explanation({ finding, kind }, summary, about) {
  const { groups } = summary;
  return [
    card("What changed", groups.length > 0 && whatChanged(groups)),
    card(
      "How to fix it",
      finding.cause && h("p.cause", h("strong", `Cause: ${causeTitle(finding.cause)}. `), finding.cause_evidence),
      h("p", finding.fixed_by && h("strong", `For the ${finding.fixed_by}'s team. `), prose(finding.fix)),
      backfill(finding, about),
      (finding.cause ?? "unknown") === "unknown" && h("p.muted", h("strong", "Usual causes. "), prose(kind.causes)),
    ),
  ];
}

function evidenceValue(name, value) {
  if (Array.isArray(value)) return value.map((item) => item || "unnamed").join(" and ");
  if (name.endsWith("_ms")) return duration(value);
  if (name === "pattern") return spelled(value);
  return typeof value === "number" ? count(value) : h("code", String(value));
}

function evidenceCard({ finding, kind }) {
  const { evidence, other_trace_id: other } = finding;
  const figures = Object.entries(evidence).filter(([name]) => !SHOWN_ELSEWHERE.includes(name));
  return card(
    "Evidence",
    h("p", prose(kind.meaning)),
    facts([
      ...figures.map(([name, value]) => [evidenceTitle(name), evidenceValue(name, value)]),
      ["Call id", copyable(finding.call_id)],
      ["Trace", copyable(finding.trace_id)],
      ["Other trace", copyable(other)],
      ["Span", copyable(finding.span_id)],
      [evidence.rule ? "Kind and rule" : "Kind", h("code", [finding.kind, evidence.rule].filter(Boolean).join(" · "))],
    ]),
  );
}

function ownerCard(finding) {
  const { service, agent, scope, scope_version: scopeVersion } = finding;
  return card(
    "Who owns it",
    facts([
      ["Service", service && h("a", { href: listLink({ service }) }, service)],
      ["Agent", agent && h("a", { href: agentLink(filtersOf(finding)) }, agent)],
      ["Tool", finding.tool],
      ["Version", finding.service_version],
      ["Environment", finding.environment],
      ["Namespace", finding.namespace],
      ["Tenant", finding.tenant],
      ...Object.entries(finding.owner).map(([label, value]) => [spelled(label), value]),
      ["Instance", finding.instance],
      ["Instrumentation", [scope, scopeVersion].filter(Boolean).join(" ")],
      ["Found", moment(finding.first_seen)],
    ]),
  );
}

function relatedCard({ finding, related }) {
  const others = related.filter((other) => other.id !== finding.id);
  const item = (other) =>
    h(
      "li",
      h("a.plain", { href: findingLink(other) }, kindLabel(other)),
      other.status !== "open" && badge("Resolved", "ok"),
      h("span.muted", other.message),
    );
  if (!others.length) return null;
  return card(
    "Also in this trace",
    h("ul.related", others.slice(0, MAX_RELATED).map(item)),
    others.length > MAX_RELATED && h("a", { href: listLink({ trace_id: finding.trace_id }) }, "Show all →"),
  );
}

export function findingView(id) {
  return {
    section: "findings",
    async load() {
      const detail = await getFinding(id);
      return [detail, await changesOf(detail.finding)];
    },
    render([detail, summary], about) {
      const { finding } = detail;
      const { kind, severity } = finding;
      const open = finding.status === "open";
      const body = [
        h(
          ".lead",
          h("p.crumbs", h("a", { href: "#/findings" }, "Findings"), " › ", h("a", { href: listLink(filtersOf(finding)) }, owner(finding))),
          h(".heading", h("h1", kindTitle(kind)), badge(spelled(severity), severity), open ? badge("Open", "info") : badge("Resolved", "ok")),
          h("p.message", !open && h("span.muted", "As first found: "), finding.message),
        ),
        !open && notice("ok", "Resolved ", ago(finding.resolved_at), `: ${resolutionText(finding.resolved_by)}.`),
        traceCard(detail, ["Trace ", h("code", finding.trace_id)]),
        h(".pair", explanation(detail, summary, about), evidenceCard(detail), ownerCard(finding)),
        relatedCard(detail),
      ];
      return { title: `${kindTitle(kind)} in ${owner(finding)}`, body };
    },
  };
}

/** Goes on to the newest finding that matches, or to the empty list. */
export function latestView(filters) {
  return {
    section: "findings",
    load: () => get("api/findings", { ...filters, limit: 1 }),
    render({ findings: [newest] }) {
      location.replace(newest ? findingLink(newest) : listLink(filters));
      return { title: "Findings", body: loading() };
    },
  };
}
