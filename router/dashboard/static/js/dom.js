// Building elements. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";
// Controls, and the marks that reorder or hide the text around them.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]/g;

function visible(text) {
  return text.replace(UNSEEN, (character) => {
    const code = character.charCodeAt(0);
    return code < 32 ? String.fromCharCode(0x2400 + code) : `‹U+${code.toString(16).toUpperCase().padStart(4, "0")}›`;
  });
}

const absent = (value) => value === null || value === undefined || value === false;

function fragment(children) {
  const all = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (!absent(child)) all.append(child instanceof Node ? child : visible(String(child)));
  }
  return all;
}

function build(element, classes, children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (absent(value)) continue;
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((rule) => element.style.setProperty(...rule));
    else element.setAttribute(name, value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(fragment(children));
  return element;
}

/** h("a.big", {href, onclick}, "text", child). The attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS(SVG, tag), classes, children);
}

/** Replaces an element's children, and hands the keyboard's focus to the successor of the control that had it. */
export function fill(element, ...children) {
  const controls = () => [...element.querySelectorAll("a, button, select, input")];
  const focused = element.contains(document.activeElement) ? controls().indexOf(document.activeElement) : -1;
  element.replaceChildren(fragment(children));
  if (focused >= 0) controls()[focused]?.focus({ preventScroll: true });
}

/** An element that is drawn again only when what it shows has changed, so that polling disturbs no selection. */
export function live(selector, draw) {
  const element = h(selector);
  let shown;
  element.show = (...data) => {
    const next = JSON.stringify(data);
    if (next !== shown) fill(element, draw(...data));
    shown = next;
  };
  return element;
}
