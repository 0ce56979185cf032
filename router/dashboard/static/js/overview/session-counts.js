// The stored sessions by state, and why the latest ones failed.

import { link } from "../address.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { card, state } from "../parts.js";

export function sessionCounts(counts, { ended, failed, failures }) {
  const tile = ([name, count]) =>
    h("a.tile", { href: link("sessions", { state: name }) }, h("b", number(count)), state(name));
  const cause = ([failure, count]) => h("li", h("b", number(count)), h("span", { title: failure }, failure));
  return card(
    "Sessions",
    h("span.muted", "stored now"),
    h("div.tiles", Object.entries(counts).map(tile)),
    h("p.muted", ended ? `${failed || "None"} of the last ${ended} failed` : "None has ended yet"),
    failed > 0 && h("ul.failures", failures.map(cause)),
  );
}
