// What stands in for a view: loading, failed, or with nothing to show.

import { h, notice, prose } from "./dom.js";

export function state(tone, title, ...body) {
  const sign = { ok: "✓", error: "!", warning: "!" }[tone] ?? "···";
  const mark = h(".sign", { "data-tone": tone, "aria-hidden": "true" }, sign);
  return h("section.card.state", mark, h("h2", title), body);
}

export const loading = () =>
  h(".loading", { role: "status", "aria-label": "Loading" }, h("div"), h("div"), h("div"));

const FAILURES = {
  0: ["The hop does not answer", "Check that it is running. This page keeps trying."],
  401: [
    "A token is needed",
    "Reload, and give the hop's `--admin-token` as the password. Any user name will do.",
  ],
  403: ["The hop refuses this page", ""],
  404: ["No such finding", "It may have passed the store's retention, or be in another hop's store."],
  422: ["That filter is not valid", ""],
  503: [
    "The findings store is unavailable",
    "Forwarding and metrics do not depend on it. This page keeps trying.",
  ],
};

export const failureTitle = (error) => FAILURES[error.status]?.[0] ?? "Something went wrong";

export function failure(error) {
  const advice = FAILURES[error.status]?.[1];
  const action = [404, 422].includes(error.status)
    ? h("a.button", { href: "#/findings" }, "Show all findings")
    : h("button.button", { type: "button", onclick: () => location.reload() }, "Reload");
  const body = [advice && h("p", prose(advice)), h("p.muted", error.message), action];
  return h("div", { role: "alert" }, state("error", failureTitle(error), body));
}

export const sampledNotice = () =>
  notice(
    "info",
    h("strong", "This is a sample. "),
    "Not every finding was stored, so counts and exports here may be short. The metrics count them all.",
  );
