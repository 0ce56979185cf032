// A chart that fits its box, and gives its values to the pointer and to the arrow keys.

import { fill, h, svg } from "../dom.js";
import { number } from "../format.js";
import { legend } from "../parts.js";
import { hideTooltip, reading, showTooltip } from "../tooltip.js";
import { bars, lines } from "./marks.js";
import { buckets, extent, linear, ticks } from "./scale.js";

const HEIGHT = 168;
const MARGIN = { top: 8, right: 14, bottom: 22 };
const PIXELS_PER_POINT = 3;
const PIXELS_PER_DIGIT = 6.5;

function layOut({ xs, series, stacked, range, format }, width) {
  const points = buckets(xs, series, Math.max(Math.floor(width / PIXELS_PER_POINT), 1));
  const levels = ticks(...(range ?? extent(points.flatMap((point) => [...point.means, ...(point.spread ?? [])]))), 4);
  const left = 12 + PIXELS_PER_DIGIT * Math.max(...levels.map((level) => format(level).length));
  const right = width - MARGIN.right;
  const room = (right - left) / points.length;
  const inset = stacked ? Math.min(room / 2, 20) : 4;
  const x = linear(xs[0], xs.at(-1), left + inset, right - inset);
  const y = linear(levels[0], levels.at(-1), HEIGHT - MARGIN.bottom, MARGIN.top);
  return { points, levels, left, right, room, x, y };
}

function axes({ xs, format }, { levels, left, right, x, y }) {
  const marks = ticks(xs[0], xs.at(-1), (right - left) / 80, 1).filter((mark) => mark >= xs[0] && mark <= xs.at(-1));
  return [
    levels.map((level) => [
      svg("line.grid", { x1: left, x2: right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, format(level)),
    ]),
    (marks.length ? marks : [xs[0]]).map((mark) =>
      svg("text", { x: x(mark), y: HEIGHT - 4, "text-anchor": "middle" }, number(mark)),
    ),
  ];
}

/**
 * `show` takes {xs, series: [{name, colour, values}], describe(first, last), format?, range?, stacked?}.
 * Where points outnumber pixels, a line is their mean, and a band is the first series' extent.
 */
export function chart(label) {
  const plot = h("div.plot", { tabindex: 0, role: "img", "aria-label": `${label}. The arrow keys read its values.` });
  const key = h("div");
  const cursor = svg("line.cursor", { y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom });
  let spec, layout;
  let at = null;

  function draw() {
    if (!spec || !plot.clientWidth) return;
    layout = layOut(spec, plot.clientWidth);
    const ink = (spec.stacked ? bars : lines)(layout.points, spec.series, layout.x, layout.y, layout.room);
    fill(plot, svg("svg", { width: plot.clientWidth, height: HEIGHT }, axes(spec, layout), ink, cursor));
    if (at !== null) read(at);
  }

  function read(index) {
    at = Math.max(Math.min(index, layout.points.length - 1), 0);
    const point = layout.points[at];
    const [x, box] = [layout.x(point.x), plot.getBoundingClientRect()];
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x);
    plot.classList.add("reading-on");
    const values = spec.series.map(({ name, colour }, index) => reading(name, spec.format(point.means[index]), colour));
    showTooltip(new DOMRect(box.left + x, box.top, 0, 0), h("strong", spec.describe(point.first, point.last)), values);
  }

  function rest() {
    at = null;
    plot.classList.remove("reading-on");
    hideTooltip();
  }

  plot.addEventListener("pointermove", (event) => {
    const x = event.clientX - plot.getBoundingClientRect().left;
    const distances = layout.points.map((point) => Math.abs(layout.x(point.x) - x));
    read(distances.indexOf(Math.min(...distances)));
  });
  plot.addEventListener("keydown", (event) => {
    const from = at ?? layout.points.length;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: Infinity }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    read(to);
  });
  for (const leaving of ["pointerleave", "blur"]) plot.addEventListener(leaving, rest);
  new ResizeObserver(draw).observe(plot);

  const show = (next) => {
    spec = { format: number, ...next };
    fill(key, legend(spec.series.map(({ colour, name }) => [colour, name])));
    draw();
  };
  return Object.assign(h("div", plot, key), { show });
}

export const colourOf = (index) => `var(--series-${index % 6})`;
