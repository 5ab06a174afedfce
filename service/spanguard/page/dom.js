// Builds elements. Strings only ever become text nodes or attribute values, never markup.

/** `h("a.button", {href}, "Open")`. Children may be nested arrays; false and null are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    // The content security policy forbids style attributes, but allows the object model.
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** A query string without its empty values, with its question mark. An array repeats its name. */
export function query(values = {}) {
  const pairs = Object.entries(values).flatMap(([name, some]) => [some].flat().map((value) => [name, value]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

// In a filter, this stands for a label that has no value.
export const NONE = "(none)";

export const agentLink = (filters) => `#/agent${query(filters)}`;
export const listLink = (filters) => `#/findings${query(filters)}`;
export const latestLink = (filters) => `#/latest${query(filters)}`;
export const findingLink = (finding) => `#/findings/${encodeURIComponent(finding.id)}`;

/** Turns the backticks in spanguard's own texts into code. Not for text from spans. */
export const prose = (text) => text.split("`").map((part, n) => (n % 2 ? h("code", part) : part));

export const badge = (text, tone) => h("span.badge", { "data-tone": tone }, text);

export const card = (title, ...body) => h("section.card", h("h2", title), body);

export const notice = (tone, ...body) => h("p.notice", { "data-tone": tone }, body);

/** A description list of those `[term, value]` pairs that have a value. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value || value === 0);
  return h("dl.facts", known.map(([term, value]) => [h("dt", term), h("dd", value)]));
}

/** `columns` maps each heading to a function from a row to its cell. Headings label narrow cells. */
export function table(name, columns, rows) {
  const entries = Object.entries(columns);
  const cells = (row) => entries.map(([head, cell]) => h("td", { "data-label": head }, cell(row)));
  return h(
    `table.${name}`,
    h("thead", h("tr", entries.map(([head]) => h("th", { scope: "col" }, head)))),
    h("tbody", rows.map((row) => h("tr", cells(row)))),
  );
}

async function copy({ currentTarget: button }) {
  const source = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    // Browsers offer the clipboard only over HTTPS and on loopback.
    getSelection().selectAllChildren(source);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

const copyButton = () => h("button.copy", { type: "button", onclick: copy }, "Copy");

export const copyable = (text) => text && h("span.copyable", h("code", text), copyButton());

export const command = (text) => h(".command", h("pre", text), copyButton());
