// Routes by the URL's hash, and keeps the current view fresh.
//
// A view is `{section, load, render}`, made anew for each navigation. `load(about)` fetches, and
// `render(data, about)` returns `{title, body, soon}`; `soon` asks for an early refresh.

import { agentView } from "./agent.js";
import { ApiError, get } from "./api.js";
import { h, notice } from "./dom.js";
import { findingView, latestView } from "./finding.js";
import { listView } from "./list.js";
import { overviewView } from "./overview.js";
import { failure, failureTitle, loading } from "./states.js";

const REFRESH_MS = 20_000;
const SOON_MS = 4000;
const CONTROLS = "a, button, input, select, summary";

const main = document.querySelector("main");
const part = (id) => document.getElementById(id);

// By the entry of the history. Views load too late for the browser to restore it.
const scrolled = new Map();
history.scrollRestoration = "manual";

let about;
let visit;

function route() {
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  const given = new URLSearchParams(search);
  const values = Object.fromEntries([...given].map(([name, one]) => [name, given.getAll(name).length > 1 ? given.getAll(name) : one]));
  const id = path.match(/^\/findings\/([\w-]+)\/?$/)?.[1];
  if (id) return findingView(id);
  if (path === "/agent") return agentView(values);
  if (path === "/latest") return latestView(values);
  return path.startsWith("/findings") ? listView(values) : overviewView(values);
}

async function introduce() {
  about = await get("page.json");
  part("version").textContent = `spanguard ${about.version}`;
  part("mode").hidden = about.mode !== "observe";
}

/** Whether replacing the view would take something from under the reader's hands. */
const inUse = () =>
  !getSelection().isCollapsed ||
  document.activeElement?.matches("select") ||
  main.querySelector("form[data-edited]");

/** Replaces the view if it differs, and keeps the keyboard's place in it. */
function show(body) {
  const next = h(".view", body);
  if (next.isEqualNode(main.firstElementChild)) return;
  const focused = main.contains(document.activeElement) && document.activeElement;
  const same = (control) =>
    ["href", "name"].every((name) => control.getAttribute(name) === focused.getAttribute(name)) &&
    control.textContent === focused.textContent;
  const twins = () => (focused ? [...main.querySelectorAll(CONTROLS)].filter(same) : []);
  const place = twins().indexOf(focused);
  main.replaceChildren(next);
  if (focused) (twins()[place] ?? main).focus({ preventScroll: true });
}

async function refresh(current) {
  clearTimeout(current.timer);
  if (current.busy || (document.hidden && current.started)) return;
  current.busy = current.started = true;
  let wait = REFRESH_MS;
  try {
    if (!about) await introduce();
    const data = await current.view.load(about);
    if (current !== visit) return;
    part("stale").replaceChildren();
    if (!(current.shown && inUse())) {
      const { title, body, soon } = current.view.render(data, about);
      show(body);
      document.title = `${title} · spanguard`;
      current.shown = new Date().toLocaleTimeString(undefined, { hourCycle: "h23" });
      part("updated").textContent = `Updated ${current.shown}`;
      if (soon) wait = SOON_MS;
      if (current.scroll) scrollTo(0, current.scroll);
      current.scroll = 0;
    } else {
      part("updated").textContent = `Paused since ${current.shown}, while you select or choose`;
      wait = SOON_MS;
    }
  } catch (error) {
    if (current !== visit) return;
    if (!(error instanceof ApiError)) console.error(error);
    if (current.shown) {
      const text = `${failureTitle(error)}. What you see is from ${current.shown}.`;
      part("stale").replaceChildren(notice("warning", text));
    } else {
      show(failure(error));
    }
    // Asking again would bring up the browser's password prompt again.
    if (error.status === 401) return;
  } finally {
    current.busy = false;
    clearTimeout(current.slow);
    if (current === visit) main.removeAttribute("aria-busy");
  }
  current.timer = setTimeout(refresh, wait, current);
}

function navigate() {
  const previous = visit;
  clearTimeout(previous?.timer);
  clearTimeout(previous?.slow);
  const path = location.hash.split("?")[0];
  // An entry of the history has a state only if it is being returned to.
  if (!history.state) history.replaceState({ entry: Math.random() }, "");
  const { entry } = history.state;
  if (previous) scrolled.set(previous.entry, scrollY);
  visit = { view: route(), path, entry, scroll: scrolled.get(entry), slow: setTimeout(() => show(loading()), 400) };
  for (const link of document.querySelectorAll("nav [data-section]")) {
    link.ariaCurrent = link.dataset.section === visit.view.section ? "page" : null;
  }
  if (visit.view.period) document.querySelector("[data-section=overview]").href = `#/?since=${visit.view.period}`;
  part("stale").replaceChildren();
  main.setAttribute("aria-busy", "true");
  if (previous && previous.path !== path) main.focus({ preventScroll: true });
  if (!document.activeElement?.closest("form")) scrollTo(0, 0);
  refresh(visit);
}

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => refresh(visit));
navigate();
