// The page's one tooltip. It stays inside the window, and never covers the box that it explains.

import { fill, h } from "./dom.js";
import { swatch } from "./parts.js";

const GAP = 10;
const element = document.getElementById("tooltip");

export function showTooltip(box, ...content) {
  fill(element, content);
  element.hidden = false;
  const { width, height } = element.getBoundingClientRect();
  const room = document.documentElement.clientWidth;
  const left = box.right + GAP + width <= room ? box.right + GAP : box.left - GAP - width;
  const top = box.bottom + GAP + height <= innerHeight ? box.bottom + GAP : box.top - GAP - height;
  element.style.translate = `${Math.max(left, GAP)}px ${Math.max(top, GAP)}px`;
}

export function hideTooltip() {
  element.hidden = true;
}

export const reading = (name, value, colour) =>
  h("div.reading", h("span", colour && swatch(colour), name), h("b", value));

addEventListener("keydown", (event) => event.key === "Escape" && hideTooltip());
addEventListener("wheel", hideTooltip, { passive: true });
