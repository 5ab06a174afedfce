// One agent: its figures over time and by version, and all of its faults.

import { get } from "./api.js";
import { agentLink, h, listLink, table } from "./dom.js";
import { advice, figure, figures, history, periodOf, periodPicker, standing } from "./figures.js";
import { only } from "./filters.js";
import { ago, clock, count, duration, labels, owner, percent, plural } from "./format.js";
import { filtersOf, groupTable, named } from "./groups.js";
import { state } from "./states.js";
import { PERIODS } from "./words.js";

const share = (part, whole) => [percent(part, whole), h("span.muted", ` · ${count(part)}`)];

const VERSIONS = {
  Version: (version) => named(version.service_version),
  Runs: (version) => count(version.runs),
  "Damaged at first sight": (version) => share(version.damaged_runs, version.runs),
  Calls: (version) => count(version.judged_calls),
  Missing: (version) => share(version.missing_calls, version.judged_calls),
  "First hour": (version) => clock(version.first_hour),
};

/** The agents that share figures keep their own names in findings. */
const findingsOf = (agent) =>
  agent.agent === "_other" ? { service: agent.service !== "_other" && agent.service } : filtersOf(agent);

function sections(agent, period, about) {
  const findings = listLink({ ...findingsOf(agent), since: period });
  const unaccounted = figure("Unaccounted time", duration(agent.unaccounted_seconds * 1000), "in runs that lost a span");
  return [
    h(
      "section.card",
      h(
        "header",
        h(".who", h("p.muted", standing(agent), labels(agent), agent.last_run && ["Last run ", ago(agent.last_run)])),
        h("a.button", { href: findings }, "Show its findings"),
      ),
      h(".figures", figures(agent), unaccounted),
      agent.accepted_findings > 0 && h("p.aside", `Rules hid ${plural(agent.accepted_findings, "finding")}, which count as accepted.`),
      advice(agent, about),
    ),
    h(".pair.charts", ["Runs", "Calls"].map((what) => h("section.card", history(agent, period, what)))),
    agent.versions.length > 0 && h("section.card", h("header", h("h2", "By version")), table("versions", VERSIONS, agent.versions)),
    agent.groups.length > 0 &&
      h(
        "section.card",
        h("header", h("h2", "Faults")),
        groupTable(agent.groups, period),
        agent.more_groups > 0 && h("p.aside", h("a", { href: findings }, `${plural(agent.more_groups, "more group")} →`)),
      ),
  ];
}

export function agentView(values) {
  const period = periodOf(values.since);
  const who = only(values, ["service", "agent", "environment", "namespace", "tenant", "owner"]);
  return {
    section: "overview",
    period,
    load: () => get("api/overview", { ...who, since: period, limit: 10 }),
    render({ agents }, about) {
      const title = owner(agents[0] ?? who);
      const body = [
        h(".title", h("h1", title), periodPicker(period, (since) => agentLink({ ...who, since }))),
        agents.length ? agents.map((agent) => sections(agent, period, about)) : state("info", `No runs in the last ${PERIODS[period]}`),
      ];
      return { title, body };
    },
  };
}
