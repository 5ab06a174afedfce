// The summary's groups: which kind began when, on which version and tool.

import { NONE, h, latestLink, listLink, table } from "./dom.js";
import { ago, count, moment } from "./format.js";
import { causeTitle, kindTitle } from "./words.js";

/** The filters that select exactly this agent. */
export const filtersOf = (one) => ({
  ...Object.fromEntries(["service", "agent", "environment", "namespace", "tenant"].map((name) => [name, one[name] || NONE])),
  owner: Object.keys(one.owner).length ? Object.entries(one.owner).map((pair) => pair.join("=")) : NONE,
});

function ofGroup(group, since) {
  const { kind, severity, cause, open } = group;
  const named = { tool: group.tool || NONE, service_version: group.service_version || NONE };
  // The overview's periods begin on the hour.
  const hours = since && parseInt(since) * (since.endsWith("d") ? 24 : 1);
  const start = since && new Date((Math.floor(Date.now() / 3_600_000) - hours) * 3_600_000).toISOString();
  return { ...filtersOf(group), kind, severity, cause, ...named, status: open ? "open" : "", since: start };
}

export const latestOf = (group, since) => latestLink(ofGroup(group, since));

export const kindLabel = ({ kind, severity }) => [
  h("span.dot", { "data-tone": severity, role: "img", "aria-label": severity, title: severity }),
  kindTitle(kind),
];

export const named = (text) => (text ? h("code.short", { title: text }, text) : h("span.muted", "–"));

export const causeOf = ({ cause }) => (cause && cause !== "unknown" ? causeTitle(cause) : named());

export function groupTable(groups, since) {
  const columns = {
    Finding: (group) => h("a.plain", { href: listLink(ofGroup(group, since)) }, kindLabel(group)),
    Cause: causeOf,
    Version: (group) => named(group.service_version),
    Tool: (group) => named(group.tool),
    Open: (group) => [
      count(group.open),
      group.resolved > 0 && h("span.muted", ` · ${count(group.resolved)} resolved`),
    ],
    "First seen": (group) => ago(group.first_seen),
    "Last seen": (group) => ago(group.last_seen),
    Trace: (group) => h("a", { href: latestOf(group, since) }, "Latest →"),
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
    Open: (group) => h("a", { href: listLink(ofGroup(group)) }, count(group.open)),
    "First seen": (group) => moment(group.first_seen),
  };
  return [
    first && h("p", "All stored cases in this agent come from ", first, second && [" and ", second], "."),
    table("changes", columns, ordered.slice(0, 8)),
    ordered.length > 8 && h("p.muted", `And ${count(ordered.length - 8)} that began earlier.`),
  ];
}
