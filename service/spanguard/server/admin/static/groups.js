// The summary's groups: which kind began when, on which version and tool.

import { h, latestLink, listLink, table } from "./dom.js";
import { ago, count, moment } from "./format.js";
import { SEVERITIES, causeTitle, kindTitle } from "./words.js";

const filtersOf = ({ service, agent, kind, severity, cause, service_version, tool, open }) => ({
  ...{ service, agent, kind, severity, cause, service_version, tool },
  status: open ? "open" : "",
});

export const latestOf = (group) => latestLink(filtersOf(group));

/** Open before resolved, graver before milder, and then the most frequent. */
export const byUrgency = (a, b) =>
  !a.open - !b.open ||
  SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity) ||
  b.open - a.open;

export const kindLabel = ({ kind, severity }) => [
  h("span.dot", { "data-tone": severity, role: "img", "aria-label": severity, title: severity }),
  kindTitle(kind),
];

export const named = (text) => (text ? h("code", text) : h("span.muted", "–"));

export const causeOf = ({ cause }) => (cause && cause !== "unknown" ? causeTitle(cause) : named());

export function groupTable(groups) {
  const columns = {
    Finding: (group) => h("a.plain", { href: listLink(filtersOf(group)) }, kindLabel(group)),
    Cause: causeOf,
    Version: (group) => named(group.service_version),
    Tool: (group) => named(group.tool),
    Open: (group) => [
      count(group.open),
      group.resolved > 0 && h("span.muted", ` · ${count(group.resolved)} resolved`),
    ],
    "First seen": (group) => moment(group.first_seen),
    "Last seen": (group) => ago(group.last_seen),
    Trace: (group) => h("a", { href: latestOf(group) }, "Latest →"),
  };
  return table("groups", columns, groups);
}

function spread(groups, field, noun) {
  const values = new Set(groups.map((group) => group[field]));
  const [only] = values;
  if (values.size > 1) return [`${values.size} ${noun}s`];
  return only ? [`${noun} `, h("code", only)] : null;
}

/** Says where and since when one kind occurs in one agent, newest beginning first. */
export function whatChanged(groups) {
  const ordered = [...groups].sort((a, b) => new Date(b.first_seen) - new Date(a.first_seen));
  const where = [spread(groups, "service_version", "version"), spread(groups, "tool", "tool")];
  const [first, second] = where.filter(Boolean);
  const columns = {
    Version: (group) => named(group.service_version),
    Tool: (group) => named(group.tool),
    Open: (group) => h("a", { href: listLink(filtersOf(group)) }, count(group.open)),
    "First seen": (group) => moment(group.first_seen),
  };
  return [
    first && h("p", "All stored cases in this agent come from ", first, second && [" and ", second], "."),
    table("changes", columns, ordered.slice(0, 8)),
    ordered.length > 8 && h("p.muted", `And ${count(ordered.length - 8)} that began earlier.`),
  ];
}
