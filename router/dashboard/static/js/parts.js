// The pieces that several views share.

import { fill, h } from "./dom.js";

const TONES = { healthy: "good", finished: "good", open: "busy", down: "bad", misfit: "bad", failed: "bad" };

export const state = (name) => h(`span.state.${TONES[name] ?? "warn"}`, name);
export const card = (title, aside, ...body) => h("section.card", h("header", h("h2", title), aside), body);
export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p", advice));
export const swatch = (colour) => h("i.swatch", { style: { background: colour } });
export const legend = (entries) =>
  h(
    "ul.legend",
    entries.map(([colour, ...label]) => h("li", swatch(colour), label)),
  );
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

/** `columns` maps each heading to the cell's selector and to what it shows of a row. */
export function table(columns, rows) {
  const cells = Object.values(columns);
  const head = Object.entries(columns).map(([name, [selector]]) =>
    h(selector.replace("td", "th"), { scope: "col" }, name),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      cells.map(([selector, show]) => h(selector, show(row))),
    ),
  );
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/** Links of which one is the current choice. Each is [label, address, whether it is current]. */
export function choices(label, options) {
  const links = options.map(([text, href, current]) => h("a", { href, "aria-current": current && "true" }, text));
  return h("div.choices", { role: "group", "aria-label": label }, links);
}

/** Each option is [value, label]. */
export function select(label, options, chosen, onchange) {
  const items = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("select", { "aria-label": label, onchange: (event) => onchange(event.target.value) }, items);
}

/** The page's banner for data that could not be read. With no message it goes away. */
export function outage(message) {
  const banner = document.getElementById("outage");
  if (banner.textContent !== (message ?? "")) fill(banner, message);
}
