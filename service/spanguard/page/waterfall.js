// Draws a trace's skeleton on a time line, with each fault where it happened.
//
// Times are nanoseconds as BigInt until they are made relative: a double would round them.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { kindTitle } from "./words.js";

const MAX_INDENT = 8;
const ROLES = { agent: "Agent", model: "Model", tool: "Tool", other: "Other", backfilled: "Backfilled from a log" };
const GAPS = { tool_span_lost: "Lost span", model_span_lost: "Lost span", tool_span_detached: "In another trace" };
// A long trace shows this many rows on each side of the fault, until it is unfolded.
const NEARBY = 8;

// The id of the finding whose trace is unfolded, so that a refresh leaves it so.
let unfolded;

const byStart = (a, b) => (a.start < b.start ? -1 : a.start > b.start ? 1 : 0);
const earlier = (a, b) => (a < b ? a : b);
const later = (a, b) => (a > b ? a : b);
const ms = (nanoseconds) => Number(nanoseconds) / 1e6;

function spanRow(span) {
  const start = BigInt(span.start_unix_nano);
  const end = BigInt(span.end_unix_nano);
  const role = span.backfilled ? "backfilled" : Object.hasOwn(ROLES, span.role) ? span.role : "other";
  // A time of zero is unset, and would squeeze the rest of the trace into a pixel.
  const timed = start > 0n && end >= start;
  return { id: span.span_id, parent: span.parent_span_id, name: span.name || "unnamed", role, start, end, timed, faults: [] };
}

function gapRow(finding) {
  const start = BigInt(finding.evidence.gap_start_unix_nano);
  const end = BigInt(finding.evidence.gap_end_unix_nano);
  const name = finding.tool || (finding.kind === "model_span_lost" ? "model call" : "tool call");
  return { parent: finding.span_id, name, role: "gap", start, end, timed: start > 0n, faults: [finding] };
}

/** Orders rows depth first. Ids come from outside, so a cycle must neither hang nor hide a row. */
function inTreeOrder(rows, spans) {
  const children = new Map();
  for (const row of rows.sort(byStart)) {
    if (!children.has(row.parent)) children.set(row.parent, []);
    children.get(row.parent).push(row);
  }
  const ordered = new Set();
  const visit = (row, depth) => {
    if (ordered.has(row)) return;
    ordered.add(Object.assign(row, { depth }));
    if (row.id) for (const child of children.get(row.id) ?? []) visit(child, depth + 1);
  };
  for (const row of [...rows.filter((row) => !spans.has(row.parent)), ...rows]) visit(row, 0);
  return [...ordered];
}

/** Marks the rows that are neither near the finding's row nor above it in the tree. */
function fold(ordered, finding) {
  if (ordered.length <= 3 * NEARBY) return;
  const place = ordered.findIndex((row) => row.faults[0] === finding);
  const chosen = place >= 0 ? place : ordered.findIndex((row) => row.id === finding.span_id);
  let depth = Infinity;
  for (const [n, row] of [...ordered.entries()].reverse()) {
    const ancestor = n <= chosen && row.depth < depth;
    if (ancestor) depth = row.depth;
    row.far = !ancestor && Math.abs(n - chosen) > NEARBY;
  }
}

function unfoldButton(finding, hidden) {
  const label = () => (unfolded === finding.id ? "Show only those near the fault" : `Show ${hidden} more`);
  const onclick = ({ currentTarget: button }) => {
    unfolded = button.closest(".waterfall").toggleAttribute("data-whole") && finding.id;
    button.textContent = label();
  };
  return h("button", { type: "button", onclick }, label());
}

function ticks(total) {
  const magnitude = 10 ** Math.floor(Math.log10(total / 5));
  const step = magnitude * [1, 2, 5, 10].find((factor) => total / (factor * magnitude) <= 7);
  return Array.from({ length: Math.ceil((total * 0.95) / step) }, (_, n) => n * step);
}

/** The stretches of a span that lie outside its run, by the findings that say so. */
function excesses(row, spans) {
  return row.faults.flatMap((fault) => {
    const run = spans.get(fault.run_span_id);
    if (!run?.timed || row.role === "gap") return [];
    const { kind, evidence } = fault;
    if (kind === "agent_truncated") {
      const text = `${duration(evidence.overrun_ms)} past its run`;
      return [{ fault, text, edge: run.end, start: later(run.end, row.start), end: row.end }];
    }
    if (kind !== "child_before_parent") return [];
    const text = `${duration(evidence.early_ms)} before its run`;
    return [{ fault, text, edge: run.start, start: row.start, end: earlier(run.start, row.end) }];
  });
}

function note(row, outside) {
  const [fault] = row.faults;
  if (row.role === "gap") return GAPS[fault.kind] ?? "No span, unconfirmed";
  return outside.find((part) => part.fault === fault)?.text ?? kindTitle(fault.kind);
}

/** Unless the skeleton `isWhole`, other findings' gaps are left out, since their neighbours are. */
export function waterfall(skeleton, finding, related, isWhole) {
  const spans = new Map(skeleton.map((span) => [span.span_id, spanRow(span)]));
  const rows = [...spans.values()];
  // The chosen finding comes first, so that it speaks for a span that has several.
  const faults = [finding, ...related.filter((other) => other.id !== finding.id)];
  // A mute closes a finding, and leaves its trace as it was.
  for (const fault of faults.filter((f) => (f.status === "open" || f.resolved_by === "rule") && f.trace_id === finding.trace_id)) {
    if (!fault.evidence.gap_start_unix_nano) spans.get(fault.span_id)?.faults.push(fault);
    else if (fault === finding || isWhole) rows.push(gapRow(fault));
  }
  const ordered = inTreeOrder(rows, spans);
  fold(ordered, finding);
  const hidden = ordered.filter((row) => row.far).length;
  const timed = rows.filter((row) => row.timed);
  const first = timed.map((row) => row.start).reduce(earlier, timed[0]?.start ?? 0n);
  const total = Math.max(0.1, ms(timed.map((row) => row.end).reduce(later, first) - first));
  const at = (time) => ms(time - first) / total;
  const place = ({ start, end }) => ({ "--from": at(start), "--to": at(end) });
  const edges = new Set(timed.flatMap((row) => excesses(row, spans)).map((part) => at(part.edge)));

  const draw = (row) => {
    const [fault] = row.faults;
    const outside = row.timed ? excesses(row, spans) : [];
    // The note goes where there is room: after the bar, before it, or else on it.
    const side = !row.timed ? "on" : at(row.end) < 0.72 ? "after" : at(row.start) > 0.28 ? "before" : "on";
    return h(
      ".row",
      {
        role: "row",
        "data-role": row.role,
        "data-tone": fault?.severity,
        "data-chosen": fault === finding,
        "data-far": row.far,
      },
      h(".name", { role: "rowheader", title: row.name, "--depth": Math.min(row.depth, MAX_INDENT) }, h("i.key"), h("span", row.name)),
      h(
        ".track",
        { role: "cell" },
        row.timed && h(".bar", { ...place(row), title: `Starts at ${duration(ms(row.start - first))}` }),
        outside.map((part) => h(".excess", place(part))),
        row.role === "backfilled" && h(`span.note.${side}`, place(row), "Backfilled"),
        fault && h(`span.note.${side}`, row.timed ? place(row) : {}, note(row, outside)),
      ),
      h(".time", { role: "cell" }, row.timed ? duration(ms(row.end - row.start)) : "untimed"),
    );
  };

  const marks = ticks(total);
  const scale = marks.map((tick) => h("span", { "--from": tick / total }, tick ? duration(tick) : "0"));
  const legend = [
    ...Object.entries(ROLES).filter(([role]) => rows.some((row) => row.role === role)),
    ...(rows.some((row) => row.role === "gap") ? [["gap", "Where the missing span belongs"]] : []),
    ...(edges.size ? [["excess", "Outside its run"]] : []),
  ];
  return h(
    ".waterfall",
    { "data-whole": unfolded === finding.id },
    h(
      ".plot",
      { role: "table", "aria-label": "Spans on a time line" },
      h(
        ".lines",
        { "aria-hidden": "true" },
        marks.map((tick) => h("i", { "--from": tick / total })),
        [...edges].map((edge) => h("i.edge", { "--from": edge })),
      ),
      h(
        ".row.axis",
        { role: "row" },
        h(".name", { role: "columnheader" }, "Span"),
        h(".track", { role: "columnheader", "aria-label": "Time line" }, scale),
        h(".time", { role: "columnheader" }, "Duration"),
      ),
      ordered.map(draw),
    ),
    h(
      ".legend",
      { "data-tone": finding.severity },
      legend.map(([role, label]) => h("span", { "data-role": role }, h("i.key"), label)),
      hidden > 0 && unfoldButton(finding, hidden),
    ),
  );
}
