// Numbers and times as people read them.

import { NONE, h } from "./dom.js";

const UNITS = [["d", 86_400_000], ["h", 3_600_000], ["min", 60_000], ["s", 1000]];

export const count = (number) => number.toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const sum = (items, pick = (item) => item) => items.reduce((all, x) => all + pick(x), 0);

/** Never rounds a fault away: only none is 0%, and only all is 100%. */
export function percent(part, whole) {
  if (!whole) return "–";
  const share = (100 * part) / whole;
  if (share > 0 && share < 0.1) return "<0.1%";
  if (share > 99.9 && share < 100) return ">99.9%";
  return `${Number(share.toFixed(1))}%`;
}

export function duration(ms) {
  const size = Math.abs(ms);
  if (size < 1000) return `${Number(ms.toFixed(size < 10 ? 2 : 0))} ms`;
  const [unit, length] = UNITS.find(([name, each]) => name === "s" || size >= 2 * each);
  return `${count(Number((ms / length).toFixed(unit === "s" ? 2 : 1)))} ${unit}`;
}

export const clock = (time) =>
  new Date(time).toLocaleString(undefined, {
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    hourCycle: "h23",
    timeZoneName: "short",
  });

function elapsed(time) {
  const ms = Date.now() - new Date(time);
  const [unit, length] = UNITS.find(([name, each]) => name === "min" || ms >= 2 * each);
  return ms < 60_000 ? "just now" : `${Math.floor(ms / length)} ${unit} ago`;
}

export const ago = (time) =>
  h("time", { datetime: new Date(time).toISOString(), title: clock(time) }, elapsed(time));

export const moment = (time) => [clock(time), h("span.muted", " · ", ago(time))];

export const owner = ({ service, agent }) =>
  [service || "unnamed service", agent !== NONE && agent].filter(Boolean).join(" / ");

/** What tells apart the agents of one name. */
export function labels({ environment, namespace, tenant, owner: more }) {
  const known = Object.entries({ environment, namespace, tenant, ...more }).filter(([, value]) => value);
  return known.map(([name, value]) => h("span.chip", { title: name }, name === "environment" ? value : `${name}: ${value}`));
}
