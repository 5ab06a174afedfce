// A form for the filters in the URL. One that is given several times has an array for its value.

import { h } from "./dom.js";
import { spelled } from "./words.js";

export const only = (values, names) =>
  Object.fromEntries(names.filter((name) => values[name]).map((name) => [name, values[name]]));

function control({ name, options, title, placeholder = "Any" }, value) {
  if (!options) return h("input", { name, value, placeholder, autocomplete: "off", spellcheck: "false" });
  // A link may carry a value that is not on offer, such as an exact time.
  const choices = [...new Set(["", ...options, value ?? ""])].map((one) =>
    h("option", { value: one, selected: one === value }, options.includes(one) ? title(one) : one || "Any"),
  );
  return h("select", { name, onchange: (event) => event.target.form.requestSubmit() }, choices);
}

/** `link` makes a URL from the filters that change. Those without a field show as chips. */
export function filterForm(fields, filters, link, cleared) {
  const shown = fields.filter(({ name }) => !Array.isArray(filters[name]));
  const submit = (event) => {
    event.preventDefault();
    const form = event.currentTarget;
    delete form.dataset.edited;
    location.hash = link(Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()])));
  };
  const chips = Object.entries(filters)
    .filter(([name]) => !shown.some((field) => field.name === name))
    .flatMap(([name, values]) =>
      [values].flat().map((value) => {
        const href = link({ [name]: [values].flat().filter((other) => other !== value) });
        return h("a.chip", { href, title: "Remove this filter" }, `${spelled(name)}: ${value} ×`);
      }),
    );
  return h(
    "form.card.filters",
    { role: "search", onsubmit: submit, oninput: (event) => (event.currentTarget.dataset.edited = "") },
    shown.map((field) => h("label", h("span.label", field.label), control(field, filters[field.name]))),
    h(".actions", h("button.button", "Apply"), Object.keys(filters).length > 0 && h("a", { href: cleared }, "Clear")),
    chips.length > 0 && h(".chips", chips),
  );
}
