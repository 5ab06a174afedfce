// An agent's figures, and their course over time.

import { badge, h, prose } from "./dom.js";
import { clock, count, percent, plural, sum } from "./format.js";
import { PERIODS, reasonTitle } from "./words.js";

const HOUR_MS = 3_600_000;
const STANDINGS = {
  missing: ["Missing spans", "error"],
  broken: ["Broken runs", "error"],
  uncovered: ["Tools without spans", "warning"],
  warnings: ["Warnings", "warning"],
  inconclusive: ["Not seen whole", "info"],
  healthy: ["Healthy", "ok"],
};

export const standingNames = Object.keys(STANDINGS);
export const standingTitle = (name) => STANDINGS[name][0];
export const periodOf = (since) => (Object.hasOwn(PERIODS, since) ? since : "24h");
export const runsOf = ({ runs }) => sum(Object.values(runs));

export const standing = (agent) =>
  agent.standing === "healthy" && agent.runs.violated ? badge("No open errors", "ok") : badge(...STANDINGS[agent.standing]);

export const figure = (label, value, note, tone) =>
  h(".figure", h("span.label", label), h("strong", { "data-tone": tone }, value), h("span.muted", note));

export function figures(sums) {
  const { runs, turns, missing_calls: missing, judged_calls: judged } = sums;
  const asked = turns.covered + turns.uncovered;
  // Each run that is still broken has an open error.
  const broken = sums.open_errors < runs.violated ? "broken at first sight" : "broken";
  const verdicts = [
    runs.violated && `${count(runs.violated)} ${sums.open_errors ? broken : "since resolved"}`,
    runs.inconclusive && `${count(runs.inconclusive)} inconclusive`,
  ].filter(Boolean);
  // Where no run's calls could all be seen, 0% would claim too much.
  const unknown = !missing && runs.inconclusive > 0 && runs.inconclusive === runsOf(sums);
  return [
    unknown
      ? figure("Loss rate", "–", "cannot be judged")
      : figure("Loss rate", percent(missing, judged), `${count(missing)} of ${plural(judged, "call")}`, missing > 0 && "error"),
    figure("Tool coverage", percent(turns.covered, asked), `${count(turns.covered)} of ${plural(asked, "turn")}${turns.uncovered > missing && runs.violated ? ", at first sight" : ""}`),
    figure("Runs", count(runsOf(sums)), verdicts.join(", ") || (runs.ok ? "all whole" : "none")),
  ];
}

const SERIES = {
  Calls: [(hour) => Math.max(hour.calls, hour.open), (hour) => hour.open, "missing"],
  Runs: [runsOf, (hour) => hour.runs.violated + hour.runs.inconclusive, "not seen whole"],
};

/** Calls or runs over time, with the faulty share of each bar in red. */
export function history(agent, period, what = "Calls") {
  const [whole, part, word] = SERIES[what];
  const hours = parseInt(period) * (period.endsWith("d") ? 24 : 1) + 1;
  const size = Math.ceil(hours / 29);
  const latest = Math.floor(Date.now() / HOUR_MS);
  const bars = Array.from({ length: Math.ceil(hours / size) }, () => ({ all: 0, bad: 0 }));
  for (const hour of agent.hours) {
    const bar = bars[Math.floor(Math.max(0, latest - new Date(hour.start) / HOUR_MS) / size)];
    if (!bar) continue;
    bar.all += whole(hour);
    bar.bad += part(hour);
  }
  const most = Math.max(1, ...bars.map((bar) => bar.all));
  const startOf = (age) => clock((latest + 1 - (age + 1) * size) * HOUR_MS);
  const drawn = bars.map(({ all, bad }, age) =>
    h("span", {
      title: `From ${startOf(age)}: ${count(bad)} of ${count(all)} ${word}`,
      "data-empty": !all,
      "--height": all / most,
      "--missing": bad ? `max(2px, ${(100 * bad) / all}%)` : "0%",
    }),
  );
  return h(
    ".figure",
    h("span.label", `${what} per ${size > 1 ? `${size} hours` : "hour"}`, h("span.scale", `: up to ${count(most)}; red is ${word}`)),
    h(".history", { "aria-hidden": "true" }, drawn.reverse()),
    h("span.scale.ends.muted", h("span", startOf(bars.length - 1)), h("span", "now")),
  );
}

/** What keeps an agent's runs from being seen whole, and what to do. */
export function advice(agent, about) {
  const aside = (title, text) => h("p.aside", h("strong", `${title}. `), prose(text));
  const { covered, uncovered } = agent.turns;
  return [
    agent.agent === "_other" &&
      aside("Several agents share these figures", "There are more than `--max-agents`. Raise it, or keep ids out of agents' names. Their findings keep their own names."),
    uncovered > 0 && !covered && !agent.calls.matched &&
      aside("No tool is traced", "The model asks for tools, and none has a span. Wrap each in an `execute_tool` span."),
    Object.entries(agent.inconclusive_reasons).map(([reason, runs]) =>
      aside(`${reasonTitle(reason)} in ${plural(runs, "run")}`, about.reasons[reason] ?? ""),
    ),
  ];
}

export const periodPicker = (period, link) =>
  h(
    "nav.segments",
    { "aria-label": "Period" },
    Object.keys(PERIODS).map((name) => h("a", { href: link(name), "aria-current": name === period && "true" }, name)),
  );
