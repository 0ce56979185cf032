// Evals by the step that opened them. Those whose names differ only in that step make one curve.

import { change } from "../address.js";
import { get, poll } from "../api.js";
import { chart, colourOf } from "../charts/chart.js";
import { fill, h, live } from "../dom.js";
import { number, percent } from "../format.js";
import { card, empty, select, table } from "../parts.js";

const EVERY_MS = 10_000;
const MOST_CURVES = 6;
const MOST_ROWS = 50;
const METRIC = /^(reward\/mean|pass@\d+|stop_rate|length\/mean)$/;

const COLUMNS = {
  Eval: ["td.text", (each) => each.name],
  Step: ["td.number", (each) => number(each.step)],
  Groups: [
    "td.number",
    (each) => [!each.complete && h("span.tag", "running"), ` ${number(each.finished)} of ${number(each.expected)}`],
  ],
  Reward: ["td.number", (each) => number(each.metrics["reward/mean"])],
  "pass@1": ["td.number", (each) => percent(each.metrics["pass@1"])],
};

function family({ name, step }) {
  const rest = name.replace(new RegExp(`^(.*)(?<!\\d)0*${step}(?!\\d)`), "$1");
  return rest.replace(/^[-_/:@. ]+|[-_/:@. ]+$/g, "") || "eval";
}

function plotted(all, metric) {
  const xs = [...new Set(all.map((each) => each.step))].sort((a, b) => a - b);
  const series = [...Map.groupBy(all, family)].slice(-MOST_CURVES).map(([name, members], index) => {
    const byStep = new Map(members.map((each) => [each.step, each]));
    const values = xs.map((step) => byStep.get(step)?.metrics[metric] ?? null);
    return { name, colour: colourOf(index), values, partial: xs.map((step) => byStep.get(step)?.complete === false) };
  });
  const describe = (first, last) =>
    first < last
      ? `Mean of steps ${number(xs[first])} to ${number(xs[last])}`
      : `Step ${number(xs[first])}${series.some(({ partial }) => partial[first]) ? ", still running" : ""}`;
  return { xs, series, describe, format: /^pass@|_rate$/.test(metric) ? percent : number };
}

export function evals(signal) {
  const [plot, frame, body] = [chart("Evals by step"), h("div"), h("div")];
  const picker = live("span", (keys, chosen) =>
    select(
      "Eval metric",
      keys.map((key) => [key, key]),
      chosen,
      (key) => change({ eval: key }),
    ),
  );
  const rows = live("div", (latest) => card("Latest", null, table(COLUMNS, latest)));
  const grid = h("div.evals", card("By step", picker, frame), rows);
  let metric, all;

  function show(chosen = "reward/mean") {
    if (chosen === metric) return;
    metric = chosen;
    draw();
  }

  function draw() {
    if (!all || !metric) return;
    if (!all.length)
      return fill(body, h("div.card", empty("No evals", "Open one with ", h("code", "PUT /evals/{name}"), ".")));
    if (!grid.isConnected) fill(body, grid);
    picker.show(
      [...new Set(all.flatMap((each) => Object.keys(each.metrics)))].filter((key) => METRIC.test(key)),
      metric,
    );
    rows.show(all.slice(-MOST_ROWS).reverse());
    const spec = plotted(all, metric);
    if (spec.series.every(({ values }) => values.every((value) => value === null))) {
      return fill(frame, empty("No results yet", "A group counts once all its sessions have ended."));
    }
    if (!plot.isConnected) fill(frame, plot);
    plot.show(spec);
  }

  async function step() {
    const found = [];
    for (let cursor = ""; cursor !== null;) {
      const page = await get(`../evals?cursor=${cursor}`, signal);
      found.push(...page.evals);
      cursor = page.next_cursor;
    }
    all = found;
    draw();
  }

  poll(step, EVERY_MS, signal, (error) =>
    fill(body, h("div.card", empty("The evals could not be read", error.message))),
  );
  return Object.assign(h("section", h("div.row.title", h("h2", "Evals")), body), { show });
}
