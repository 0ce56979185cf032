// The charts that are drawn of a queue's batches.

import { change } from "../address.js";
import { chart, colourOf } from "../charts/chart.js";
import { fill, h, live } from "../dom.js";
import { number, percent, words } from "../format.js";
import { card, empty, select } from "../parts.js";
import { CAUSES } from "./causes.js";

const COMPONENTS = "reward/components";
const MOST_COMPONENTS = 6;
const SHARE = { format: percent, range: [0, 1] };

const metric = (name, key) => ({ name, read: (metrics) => metrics[key] });
const dropped = ([cause, { colour }]) => ({
  name: words(cause),
  colour,
  read: (metrics) => metrics[`groups/dropped/${cause}`] / metrics["groups/seen"],
});

const FIXED = [
  ["Reward", [metric("all rollouts", "reward/mean"), metric("trained", "reward/mean_trained")]],
  ["Groups dropped", Object.entries(CAUSES).map(dropped), { ...SHARE, stacked: true, none: "No group was dropped" }],
  ["Stop rate", [metric("stopped by itself", "stop_rate"), metric("solved", "solve_rate")], SHARE],
  [
    "Length in tokens",
    [metric("mean", "length/mean"), metric("unsolved", "length/unsolved_mean"), metric("solved", "length/solved_mean")],
  ],
  ["Staleness in versions", [metric("mean", "staleness/mean_trained"), metric("max", "staleness/max_trained")]],
];

/** `show` takes the lines, the batches and how many came before them, and gives each line's latest value. */
function batchChart(title, { none = "No values", ...options } = {}) {
  const [plot, body] = [chart(title), h("div")];

  function show(lines, batches, start) {
    const valuesOf = (read) => batches.map(({ metrics }) => read(metrics) ?? null);
    const series = lines
      .map(({ name, colour, read }, index) => ({ name, colour: colour ?? colourOf(index), values: valuesOf(read) }))
      .filter(({ values }) => values.some((value) => (options.stacked ? value : value !== null)));
    const xs = batches.map((_, index) => start + index + 1);
    const describe = (first, last) =>
      first === last
        ? `Batch ${number(xs[first])}: ${batches[first].name}`
        : `Mean of batches ${number(xs[first])} to ${number(xs[last])}`;
    if (series.length) {
      if (!plot.isConnected) fill(body, plot);
      plot.show({ ...options, xs, series, describe });
    } else {
      fill(body, empty(none, "in these batches"));
    }
    return series.map(({ values }) => values.at(-1));
  }

  return Object.assign(body, { show });
}

function fixedPanel([title, lines, options = {}]) {
  const [body, latest] = [batchChart(title, options), h("b.latest", { title: "In the last batch" })];

  function show(batches, start) {
    const values = body.show(lines, batches, start);
    fill(
      latest,
      (options.format ?? number)(options.stacked ? values.reduce((sum, value) => sum + value, 0) : values[0]),
    );
  }

  return Object.assign(card(title, latest, body), { show });
}

/** Any one metric, or the reward's components together. */
function chosenPanel() {
  const body = batchChart("The chosen metric");
  const picker = live("span", (keys, chosen) =>
    select(
      "Metric",
      keys.map((key) => [key, key]),
      chosen,
      (key) => change({ metric: key }),
    ),
  );

  function show(batches, start, keys, asked) {
    const parts = keys.filter((key) => key.startsWith(`${COMPONENTS}/`)).slice(0, MOST_COMPONENTS);
    const chosen = asked ?? (parts.length ? COMPONENTS : "time/waited");
    const together = parts.map((key) => metric(key.slice(COMPONENTS.length + 1), key));
    picker.show(parts.length ? [COMPONENTS, ...keys] : keys, chosen);
    body.show(chosen === COMPONENTS ? together : [metric(chosen, chosen)], batches, start);
  }

  return Object.assign(card("Any metric", picker, body), { show });
}

export const batchPanels = () => [...FIXED.map(fixedPanel), chosenPanel()];
