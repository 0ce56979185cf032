// A queue's curves, batch by batch. A batch's metrics never change, so each is fetched once.

import { changed } from "../address.js";
import { get } from "../api.js";
import { fill, h, live } from "../dom.js";
import { choices, empty } from "../parts.js";
import { batchPanels } from "./panels.js";

const SPANS = [
  ["All", undefined],
  ["Last 200", "200"],
  ["Last 20", "20"],
];

function heading(name, any, { last }) {
  const spans = SPANS.map(([label, span]) => [label, changed({ last: span }), span === last]);
  return [h("h2", "By batch", name && h("span.muted", ` in ${name}`)), any && choices("Batches shown", spans)];
}

export function curves(signal) {
  const [head, body] = [live("div.row.title", heading), h("div")];
  const panels = batchPanels();
  const grid = h("div.charts", panels);
  const histories = new Map();
  let drawn, wanted;

  async function history({ key, counts }) {
    if (!histories.has(key)) histories.set(key, { batches: [], keys: new Set() });
    const { batches, keys } = histories.get(key);
    while (batches.length < counts.batches) {
      const page = await get(`api/queues/${key}/batches?after=${batches.at(-1)?.key ?? 0}`, signal);
      if (!page.length) break;
      // Another call may have fetched the same page meanwhile.
      for (const batch of page.filter((batch) => batch.key > (batches.at(-1)?.key ?? 0))) {
        batches.push(batch);
        for (const name in batch.metrics) keys.add(name);
      }
    }
    return { batches, keys: [...keys].sort() };
  }

  async function show(queue, params) {
    const mine = (wanted = JSON.stringify([queue?.key, queue?.counts.batches, params]));
    if (mine === drawn) return;
    const { batches, keys } = queue ? await history(queue) : { batches: [] };
    if (mine !== wanted) return;
    drawn = mine;
    head.show(queue?.counts.name, batches.length > 0, params);
    if (!batches.length) {
      const advice = [
        "Reward, length and stop rate are drawn for each batch that a trainer takes with ",
        h("code", "PUT /batches/{name}"),
        ".",
      ];
      return fill(body, h("div.card", empty("No batch has been cut", advice)));
    }
    if (!grid.isConnected) fill(body, grid);
    const shown = params.last >= 1 ? batches.slice(-params.last) : batches;
    for (const each of panels) each.show(shown, batches.length - shown.length, keys, params.metric);
  }

  return Object.assign(h("section", head, body), { show });
}
