// A queue's curves, batch by batch. A batch's metrics never change, so each is fetched once.

import { change, changed } from "../address.js";
import { get } from "../api.js";
import { chart, colourOf } from "../charts/chart.js";
import { fill, h, live } from "../dom.js";
import { number, percent, words } from "../format.js";
import { card, choices, empty, select } from "../parts.js";
import { CAUSES } from "./causes.js";

const SPANS = [["All", undefined], ["Last 200", "200"], ["Last 20", "20"]];
const COMPONENT = "reward/components/";
const MOST_COMPONENTS = 6;
const SHARE = { format: percent, range: [0, 1] };

const metric = (name, key) => ({ name, read: (metrics) => metrics[key] });
const dropped = ([cause, { colour }]) => ({
  name: words(cause),
  colour,
  read: (metrics) => metrics[`groups/dropped/${cause}`] / metrics["groups/seen"],
});

const PANELS = [
  { title: "Reward", lines: () => [metric("all rollouts", "reward/mean"), metric("trained", "reward/mean_trained")] },
  { title: "Groups dropped", ...SHARE, stacked: true, lines: () => Object.entries(CAUSES).map(dropped) },
  { title: "Stop rate", ...SHARE, lines: () => [metric("stopped by itself", "stop_rate"), metric("solved", "solve_rate")] },
  {
    title: "Length in tokens",
    lines: () => [metric("mean", "length/mean"), metric("unsolved", "length/unsolved_mean"), metric("solved", "length/solved_mean")],
  },
  {
    title: "Reward components",
    unrelated: true,
    none: "Finish sessions with components to see the parts of the reward.",
    lines: (keys) => keys.filter((key) => key.startsWith(COMPONENT)).slice(0, MOST_COMPONENTS).map((key) => metric(key.slice(COMPONENT.length), key)),
  },
  { title: "Other", lines: (_, chosen) => [metric(chosen, chosen)], picks: true },
];

function panel({ title, lines, picks, unrelated, none = "These batches have no value for it.", ...options }) {
  const [plot, body] = [chart(title), h("div")];
  const latest = live("b.latest", (text) => text);
  const picker = live("span", (keys, chosen) => select("Metric", keys.map((key) => [key, key]), chosen, (metric) => change({ metric })));

  function show(batches, start, keys, chosen) {
    const series = lines(keys, chosen)
      .map(({ name, colour, read }, index) => ({ name, colour: colour ?? colourOf(index), values: batches.map(({ metrics }) => read(metrics) ?? null) }))
      .filter(({ values }) => values.some((value) => value !== null));
    if (picks) picker.show(keys, chosen);
    const last = series.map(({ values }) => values.at(-1));
    latest.show(unrelated ? "" : (options.format ?? number)(options.stacked ? last.reduce((sum, value) => sum + value, 0) : last[0]));
    if (!series.length) return fill(body, empty("No data", none));
    if (!plot.isConnected) fill(body, plot);
    const describe = (first, last) =>
      first === last ? `Batch ${number(start + first + 1)}: ${batches[first].name}` : `Mean of batches ${number(start + first + 1)} to ${number(start + last + 1)}`;
    plot.show({ ...options, xs: batches.map((_, index) => start + index + 1), series, describe });
  }

  return Object.assign(card(title, picks ? picker : latest, body), { show });
}

function heading(name, any, { last }) {
  const spans = SPANS.map(([label, span]) => [label, changed({ last: span }), span === last]);
  return [h("h2", "By batch", name && h("span.muted", ` in ${name}`)), any && choices("Batches shown", spans)];
}

export function curves(signal) {
  const [head, body] = [live("div.row.title", heading), h("div")];
  const panels = PANELS.map(panel);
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
      const advice = ["Reward, length and stop rate are drawn for each batch that a trainer takes with ", h("code", "PUT /batches/{name}"), "."];
      return fill(body, h("div.card", empty("No batch has been cut", advice)));
    }
    if (!grid.isConnected) fill(body, grid);
    const shown = params.last >= 1 ? batches.slice(-params.last) : batches;
    for (const each of panels) each.show(shown, batches.length - shown.length, keys, params.metric ?? "staleness/mean_trained");
  }

  return Object.assign(h("section", head, body), { show });
}
