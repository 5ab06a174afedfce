// The overview's first words: what needs attention, or what has arrived if no run has.

import { command, copyable, facts, h, notice, prose } from "./dom.js";
import { figure, figures, runsOf } from "./figures.js";
import { ago, count, duration, labels, owner, percent, plural } from "./format.js";
import { latestOf } from "./groups.js";
import { state } from "./states.js";
import { PERIODS, causeTitle, kindTitle } from "./words.js";

const SILENT_MS = 3_600_000;

const whose = (agent) => [h("strong", owner(agent)), labels(agent).map((label) => [" ", label])];

const silence = ({ last_run: last }) =>
  last && Date.now() - new Date(last) > SILENT_MS && ["The last run was ", ago(last), ". Check that the applications still export to this hop."];

export const hopNotices = (status) => [
  status.problems.map(({ message }) => notice("error", prose(message))),
  status.unrecognised.length > 0 &&
    notice(
      "warning",
      "These spans look like an LLM's, but match no dialect, so they are not checked: ",
      status.unrecognised.slice(0, 3).map((one) => [h("code", `${one.service}, ${one.scope || "no scope"}`), ` (${count(one.spans)}). `]),
      prose("Describe them under `dialects` in the settings file."),
    ),
];

function brokenHeadline({ agents: [worst], standings }, period) {
  const broken = standings.missing + standings.broken;
  const [group] = worst.groups.filter((one) => one.open && one.severity === "error");
  const text = group
    ? [
        ` has ${count(group.open)} open “${kindTitle(group.kind)}”`,
        group.tool && [" of tool ", h("code", group.tool)],
        group.service_version && [" in version ", h("code.version", group.service_version)],
        ", first seen ",
        ago(group.first_seen),
        group.cause !== "unknown" && `. Cause: ${causeTitle(group.cause).toLowerCase()}`,
        ".",
      ]
    : ` has ${plural(worst.open_errors, "open error")}.`;
  const action = group && h("a.button.primary", { href: latestOf(group, period) }, "Show the broken trace");
  return ["error", `${plural(broken, "agent")} ${broken > 1 ? "have" : "has"} broken traces`, [whose(worst), text], action];
}

function headline(overview, status, period, isNarrowed) {
  const { agents: [worst], standings, totals } = overview;
  if (standings.missing + standings.broken) return brokenHeadline(overview, period);
  if (status.problems.length) return ["error", "The hop needs attention", "Until that is mended, these figures may leave runs out."];
  if (silence(overview)) return ["warning", "Runs have stopped arriving", silence(overview)];
  if (standings.uncovered) {
    const coverage = percent(worst.turns.covered, worst.turns.covered + worst.turns.uncovered);
    const text = ` has tool spans for ${coverage} of the turns that asked for tools. Instrument its tools, or add a manifest to prove the loss.`;
    return ["warning", "Tools are running without spans", [whose(worst), text]];
  }
  if (standings.warnings) return ["warning", "No open errors", "There are warnings below."];
  if (standings.inconclusive) {
    return ["info", "No open errors", `${plural(totals.runs.inconclusive, "run")} could not be seen whole. The reasons are below.`];
  }
  const title = totals.runs.ok === runsOf(totals) ? "Every run is whole" : "No open errors";
  return ["ok", title, `Nothing from the last ${PERIODS[period]} needs your attention${isNarrowed ? " in the agents that match" : ""}.`];
}

export function summaryCard(overview, status, period, isNarrowed) {
  const [tone, title, text, action] = headline(overview, status, period, isNarrowed);
  const unaccounted = duration(overview.totals.unaccounted_seconds * 1000);
  return h(
    "section.card.headline",
    { "data-tone": tone },
    h("header", h("div", h("h2", title), h("p", text)), action),
    tone === "error" && silence(overview) && h("p.aside", h("strong", "Runs have stopped arriving. "), silence(overview)),
    h(".figures", figures(overview.totals), figure("Unaccounted time", unaccounted, "in runs that lost a span")),
  );
}

function whatArrived({ last_run: last }, status, period) {
  if (status.problems.length) return ["error", "The hop needs attention", "No run has been judged in this period."];
  if (last) return ["warning", `No agent runs in the last ${PERIODS[period]}`, ["The last was ", ago(last), ". Check that the applications still export here:"]];
  if (!status.spans_received) return ["info", "Waiting for agent runs", "Point an SDK or a Collector's OTLP exporter at this hop, and its runs appear here."];
  const next = status.unrecognised.length
    ? "Some look like an LLM's; see above."
    : "None is a GenAI span so far. Instrument the agent framework or the model client, and export here:";
  return ["warning", `${plural(status.spans_received, "span")} arrived, but no agent run`, next];
}

export function noRuns(overview, status, period, about) {
  // A wildcard is no address to send to, but the name that reached this page may be.
  const url = (address) => `${about.scheme}://${address.replace(/^(0\.0\.0\.0|\[::\])/, location.hostname)}`;
  const variables = [
    `export OTEL_EXPORTER_OTLP_ENDPOINT=${url(about.http_listen)}`,
    "export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
    about.needs_intake_token && "export OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer%20TOKEN",
  ];
  const [tone, title, text] = whatArrived(overview, status, period);
  return state(
    tone,
    title,
    h("p", text),
    facts([
      ["OTLP/gRPC", copyable(url(about.grpc_listen))],
      ["OTLP/HTTP", copyable(url(about.http_listen))],
    ]),
    command(variables.filter(Boolean).join("\n")),
    h("p.muted", prose("Only traces with GenAI spans are judged. `spanguard demo` simulates some.")),
  );
}
