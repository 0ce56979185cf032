// Text of any length. What is long is laid out only when it is asked for.

import { fill, h } from "../dom.js";
import { number } from "../format.js";

const AT_FIRST = 4000;

export function longText(text) {
  const element = h("pre", text.slice(0, AT_FIRST).toWellFormed());
  if (text.length > AT_FIRST) {
    element.append(
      h("button.more", { onclick: () => fill(element, text) }, `Show all ${number(text.length)} characters`),
    );
  }
  return element;
}

export function folded(title, text) {
  const element = h("details", h("summary", title));
  element.addEventListener("toggle", () => element.append(longText(text())), { once: true });
  return element;
}
