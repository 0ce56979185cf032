// The engines, as this router process sees them.

import { h } from "../dom.js";
import { number, percent } from "../format.js";
import { card, empty, state, table } from "../parts.js";

const COLUMNS = {
  Engine: ["td.wraps", (engine) => [h("span.mono", engine.name), engine.reason && h("p.error", engine.reason)]],
  State: ["td.fit", (engine) => state(engine.state)],
  Load: ["td.number", (engine) => number(engine.load)],
  Version: ["td.number", (engine) => number(engine.version)],
  "Cache hits": ["td.number", (engine) => percent(engine.cache_hit_rate)],
};

export function engines(all) {
  if (!all.length) return card("Engines", null, empty("No engines", "Add one with ", h("code", "POST /engines"), "."));
  const healthy = all.filter((engine) => engine.state === "healthy");
  const troubledFirst = [...all.filter((engine) => engine.state !== "healthy"), ...healthy];
  return card("Engines", h("span.muted", `${healthy.length} of ${all.length} healthy`), table(COLUMNS, troubledFirst));
}
