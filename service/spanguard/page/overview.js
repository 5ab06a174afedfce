// Loss and coverage per agent, worst first.

import { get } from "./api.js";
import { agentLink, h, listLink, query } from "./dom.js";
import { advice, figures, history, periodOf, periodPicker, standing, standingNames, standingTitle } from "./figures.js";
import { filterForm, only } from "./filters.js";
import { ago, count, labels, owner, plural, sum } from "./format.js";
import { filtersOf, groupTable } from "./groups.js";
import { hopNotices, noRuns, summaryCard } from "./headline.js";
import { sampledNotice, state } from "./states.js";

const PAGE_SIZE = 20;
const MAX_GROUPS = 6;
const FILTERS = ["q", "standing", "environment", "namespace", "tenant", "owner", "service", "agent"];

function agentCard(agent, period, about) {
  const hidden = agent.groups.length + agent.more_groups - MAX_GROUPS;
  const link = agentLink({ ...filtersOf(agent), since: period });
  return h(
    "section.card.agent",
    h(
      "header",
      h(
        ".who",
        h("h2", h("a.plain", { href: link }, owner(agent))),
        h("p.muted", standing(agent), labels(agent), agent.last_run && ["Last run ", ago(agent.last_run)]),
      ),
      figures(agent),
      history(agent, period),
    ),
    agent.groups.length > 0 && groupTable(agent.groups.slice(0, MAX_GROUPS), period),
    hidden > 0 && h("p.aside", h("a", { href: link }, `${plural(hidden, "more group")} →`)),
    advice(agent, about),
  );
}

function pages(offset, total, link) {
  const button = (to, label) => h("a.button", { href: link({ offset: to }) }, label);
  return h(
    "nav.actions",
    { "aria-label": "Pages" },
    offset > 0 && button(Math.max(0, offset - PAGE_SIZE), "← Worse"),
    offset + PAGE_SIZE < total && button(offset + PAGE_SIZE, "Next →"),
    h("span.muted", `${count(offset + 1)} to ${count(Math.min(total, offset + PAGE_SIZE))} of ${plural(total, "agent")}`),
  );
}

export function overviewView(values) {
  const [period, filters] = [periodOf(values.since), only(values, FILTERS)];
  const offset = Math.max(0, parseInt(values.offset) || 0);
  const link = (changes) => `#/${query({ ...filters, since: period, ...changes })}`;
  // A trace's id is no part of any name.
  const search = (chosen) => (/^[0-9a-f]{32}$/i.test(chosen.q) ? listLink({ id: chosen.q }) : link(chosen));
  const asId = filters.q && h("a.button", { href: listLink({ id: filters.q }) }, "Look it up as a trace or call id");
  const fields = [
    { name: "q", label: "Search", placeholder: "Service, agent, team or trace id" },
    { name: "standing", label: "Standing", options: standingNames, title: standingTitle },
    { name: "environment", label: "Environment" },
    { name: "tenant", label: "Tenant" },
  ];
  return {
    section: "overview",
    period,
    load: () => Promise.all([get("api/overview", { ...filters, since: period, offset, limit: PAGE_SIZE }), get("api/status")]),
    render([overview, status], about) {
      const { agents } = overview;
      const [total, isNarrowed] = [sum(Object.values(overview.standings)), Object.keys(filters).length > 0 || offset > 0];
      const body = [
        h(".title", h("h1", "Overview"), periodPicker(period, (since) => link({ since }))),
        hopNotices(status),
        agents.length > 0 && !offset && summaryCard(overview, status, period, isNarrowed),
        (isNarrowed || total > 1) && filterForm(fields, filters, search, `#/?since=${period}`),
        !agents.length && (isNarrowed ? state("info", "No agent matches", asId) : noRuns(overview, status, period, about)),
        agents.map((agent) => agentCard(agent, period, about)),
        agents.length > 0 && total > agents.length && pages(offset, total, link),
        overview.sampled && sampledNotice(),
      ];
      return { title: "Overview", body, soon: !agents.length };
    },
  };
}
