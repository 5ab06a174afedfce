// Loss and coverage per service and agent, worst first.

import { ApiError, get } from "./api.js";
import { badge, command, copyable, facts, h, listLink, notice, prose } from "./dom.js";
import { ago, clock, count, duration, owner, percent, plural, sum } from "./format.js";
import { byUrgency, groupTable, latestOf } from "./groups.js";
import { failureTitle, sampledNotice, state } from "./states.js";
import { PERIODS, reasonTitle } from "./words.js";

const HOUR_MS = 3_600_000;
const MAX_AGENTS = 50;
const MAX_GROUPS = 6;
const NO_FIGURES = {
  runs: { ok: 0, violated: 0, inconclusive: 0 },
  inconclusive_reasons: {},
  calls: { matched: 0, lost: 0, detached: 0 },
  turns: { covered: 0, uncovered: 0 },
  resolved_calls: 0,
  hours: [],
};

const hoursIn = (period) => parseInt(period) * (period.endsWith("d") ? 24 : 1);
const keyOf = ({ service, agent }) => JSON.stringify([service || "", agent || ""]);

function measure(agent, groups) {
  const { matched, lost, detached } = agent.calls;
  const errors = groups.filter((group) => group.severity === "error");
  return {
    ...agent,
    groups: groups.sort(byUrgency),
    total: sum(Object.values(agent.runs)),
    judged: matched + lost + detached,
    missing: Math.max(0, lost + detached - agent.resolved_calls),
    covered: agent.turns.covered,
    asked: agent.turns.covered + agent.turns.uncovered,
    errors: sum(errors, (group) => group.open),
  };
}

const share = (part, whole) => (whole ? part / whole : 0);

const worstFirst = (a, b) =>
  share(b.missing, b.judged) - share(a.missing, a.judged) ||
  b.errors - a.errors ||
  share(b.asked - b.covered, b.asked) - share(a.asked - a.covered, a.asked) ||
  b.groups.length - a.groups.length ||
  owner(a).localeCompare(owner(b));

/** Groups are fetched whole and chosen here, so that the period never clips a first-seen time. */
function combine(overview, summary, period) {
  // The figures count whole hours, so the groups do too.
  const from = (Math.floor(Date.now() / HOUR_MS) - hoursIn(period)) * HOUR_MS;
  const agents = new Map(overview.agents.map((agent) => [keyOf(agent), [agent, []]]));
  for (const group of summary.groups ?? []) {
    if (new Date(group.last_seen) < from) continue;
    const key = keyOf(group);
    // A finding need not have a run, and so need not have figures.
    const { service, agent } = group;
    if (!agents.has(key)) agents.set(key, [{ service, agent, ...NO_FIGURES }, []]);
    agents.get(key)[1].push(group);
  }
  return [...agents.values()].map((pair) => measure(...pair)).sort(worstFirst);
}

const figure = (label, value, note, tone) =>
  h(".figure", h("span.label", label), h("strong", { "data-tone": tone }, value), h("span.muted", note));

function figures(agents) {
  const all = (field) => sum(agents, (agent) => agent[field]);
  const runs = (verdict) => sum(agents, (agent) => agent.runs[verdict]);
  const [missing, judged, covered, asked] = ["missing", "judged", "covered", "asked"].map(all);
  const verdicts = [
    runs("violated") && `${count(runs("violated"))} broken`,
    runs("inconclusive") && `${count(runs("inconclusive"))} inconclusive`,
  ].filter(Boolean);
  // Where no run's calls could all be seen, 0% would claim too much.
  const unknown = !missing && all("total") > 0 && runs("inconclusive") === all("total");
  const calls = `${count(missing)} of ${plural(judged, "call")}`;
  return [
    unknown
      ? figure("Loss rate", "–", "cannot be judged")
      : figure("Loss rate", percent(missing, judged), calls, missing > 0 && "error"),
    figure("Tool coverage", percent(covered, asked), `${count(covered)} of ${plural(asked, "turn")}`),
    figure("Runs", count(all("total")), verdicts.join(", ") || (all("total") ? "all whole" : "none")),
  ];
}

/** Calls over time, with the missing share of each bar in red. */
function history(agent, period) {
  const hours = Math.max(2, hoursIn(period));
  const size = Math.ceil(hours / 28);
  const latest = Math.floor(Date.now() / HOUR_MS);
  const bars = Array.from({ length: hours / size }, () => ({ calls: 0, missing: 0 }));
  for (const hour of agent.hours) {
    const bar = bars[Math.floor(Math.max(0, latest - new Date(hour.start) / HOUR_MS) / size)];
    if (!bar) continue;
    bar.calls += hour.calls;
    bar.missing += hour.missing;
  }
  const most = Math.max(...bars.map((bar) => bar.calls));
  const drawn = bars.map(({ calls, missing }, age) => {
    const start = clock((latest + 1 - (age + 1) * size) * HOUR_MS);
    return h("span", {
      title: `From ${start}: ${count(missing)} of ${plural(calls, "call")} missing`,
      "data-empty": !calls,
      "--height": share(calls, most),
      "--missing": missing ? `max(2px, ${100 * share(missing, calls)}%)` : "0%",
    });
  });
  const label = size > 1 ? `Calls per ${size} hours` : "Calls per hour";
  return h(".figure", h("span.label", label), h(".history", { "aria-hidden": "true" }, drawn.reverse()));
}

function standing(agent, groupsKnown) {
  if (agent.missing) return badge("Missing spans", "error");
  if (agent.errors || (!groupsKnown && agent.runs.violated)) return badge("Broken runs", "error");
  if (agent.groups.some((g) => g.severity === "warning" && g.open)) return badge("Warnings", "warning");
  if (agent.runs.inconclusive) return badge(agent.runs.ok ? "Partly judged" : "Inconclusive", "info");
  return badge(agent.runs.violated ? "No open errors" : "Healthy", "ok");
}

function agentCard(agent, period, about, groupsKnown) {
  const link = listLink({ service: agent.service, agent: agent.agent });
  const hidden = agent.groups.length - MAX_GROUPS;
  const reasons = Object.entries(agent.inconclusive_reasons).filter(([, runs]) => runs);
  return h(
    "section.card.agent",
    h(
      "header",
      h(
        ".who",
        h("h2", h("a.plain", { href: link }, owner(agent))),
        h("p.muted", standing(agent, groupsKnown), agent.last_run && ["Last run ", ago(agent.last_run)]),
      ),
      figures([agent]),
      history(agent, period),
    ),
    agent.groups.length > 0 && groupTable(agent.groups.slice(0, MAX_GROUPS)),
    hidden > 0 && h("p.aside", h("a", { href: link }, `${plural(hidden, "more group")} →`)),
    reasons.map(([reason, runs]) =>
      h(
        "p.aside",
        h("strong", `${reasonTitle(reason)} in ${plural(runs, "run")}. `),
        prose(about.reasons[reason] ?? ""),
      ),
    ),
  );
}

function calmHeadline(agents, period) {
  const unsure = sum(agents, (agent) => agent.runs.inconclusive);
  // With message content off, a loss raises no error and shows only as coverage.
  const thin = agents.find((agent) => agent.runs.inconclusive && agent.covered < agent.asked);
  if (thin) {
    const coverage = percent(thin.covered, thin.asked);
    const text = ` has tool spans for ${coverage} of the turns that asked for tools.`;
    return ["warning", "No proven errors, but coverage is short", [h("strong", owner(thin)), text]];
  }
  if (unsure) {
    return ["info", "No open errors", `${plural(unsure, "run")} could not be judged in full. The reasons are below.`];
  }
  if (agents.some((agent) => agent.groups.some((g) => g.open && g.severity === "warning"))) {
    return ["ok", "No open errors", "There are warnings below."];
  }
  const title = agents.some((agent) => agent.runs.violated) ? "No open errors" : "Every run is whole";
  return ["ok", title, `Nothing from the last ${PERIODS[period]} needs your attention.`];
}

function headline(agents, period, groupsKnown) {
  const broken = agents.filter((a) => a.missing || a.errors || (!groupsKnown && a.runs.violated));
  if (!broken.length) return calmHeadline(agents, period);
  const [worst] = broken;
  const [group] = worst.groups;
  const text = [
    h("strong", owner(worst)),
    worst.missing
      ? ` is missing ${percent(worst.missing, worst.judged)} of its tool spans.`
      : ` has ${worst.errors ? plural(worst.errors, "open error") : plural(worst.runs.violated, "broken run")}.`,
    group?.open > 0 && group.severity === "error" && [
      " Its most frequent error was first seen ",
      ago(group.first_seen),
      group.service_version && [", on version ", h("code", group.service_version)],
      group.tool && [", with tool ", h("code", group.tool)],
      ".",
    ],
  ];
  const title = `${plural(broken.length, "agent")} ${broken.length > 1 ? "have" : "has"} broken traces`;
  const action = group && h("a.button.primary", { href: latestOf(group) }, "Show the broken trace");
  return ["error", title, text, action];
}

function summaryCard(agents, period, groupsKnown) {
  const [tone, title, text, action] = headline(agents, period, groupsKnown);
  const unaccounted = sum(agents, (agent) => agent.unaccounted_seconds ?? 0);
  return h(
    "section.card.headline",
    { "data-tone": tone },
    h("header", h("div", h("h2", title), h("p", text)), action),
    h(".figures", figures(agents), figure("Unaccounted time", duration(unaccounted * 1000), "in runs with a missing span")),
  );
}

function welcome(about, period, hasHistory) {
  // A wildcard is no address to send to, but the name that reached this page may be.
  const url = (address) =>
    `${about.scheme}://${address.replace(/^(0\.0\.0\.0|\[::\])/, location.hostname)}`;
  const variables = [
    `export OTEL_EXPORTER_OTLP_ENDPOINT=${url(about.http_listen)}`,
    "export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
    about.needs_intake_token && "export OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer%20TOKEN",
  ];
  return state(
    "info",
    hasHistory ? `No agent runs in the last ${PERIODS[period]}` : "Waiting for agent runs",
    h("p", "Point an SDK or a Collector's OTLP exporter at this hop, and its runs appear here."),
    facts([
      ["OTLP/gRPC", copyable(url(about.grpc_listen))],
      ["OTLP/HTTP", copyable(url(about.http_listen))],
    ]),
    command(variables.filter(Boolean).join("\n")),
    h("p.muted", prose("Only traces with GenAI spans are judged. `spanguard demo` simulates some.")),
  );
}

const periodPicker = (period) =>
  h(
    "nav.segments",
    { "aria-label": "Period" },
    Object.keys(PERIODS).map((name) =>
      h("a", { href: `#/?since=${name}`, "aria-current": name === period && "true" }, name),
    ),
  );

export function overviewView({ since }) {
  const period = Object.hasOwn(PERIODS, since) ? since : "24h";
  const keepGoing = (error) => (error instanceof ApiError ? { error } : Promise.reject(error));
  return {
    section: "overview",
    load: () => Promise.all([get("api/overview", { since: period }), get("api/summary").catch(keepGoing)]),
    render([overview, summary], about) {
      const agents = combine(overview, summary, period);
      const known = !summary.error;
      const rest = agents.length - MAX_AGENTS;
      const body = [
        h(".title", h("h1", "Overview"), periodPicker(period)),
        summary.error && notice("warning", `${failureTitle(summary.error)}, so findings are left out.`),
        agents.length
          ? summaryCard(agents, period, known)
          : welcome(about, period, summary.groups?.length > 0),
        agents.slice(0, MAX_AGENTS).map((agent) => agentCard(agent, period, about, known)),
        rest > 0 && h("p.muted", `These are the worst ${MAX_AGENTS} of ${count(agents.length)} agents.`),
        summary.truncated && notice("info", "There are too many groups to show. Those with the fewest open findings are left out."),
        summary.sampled && sampledNotice(),
      ];
      return { title: "Overview", body, soon: !agents.length };
    },
  };
}
