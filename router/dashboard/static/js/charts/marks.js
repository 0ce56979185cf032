// The ink of a chart: lines, or bars that stack.

import { svg } from "../dom.js";

const DOTS_UP_TO = 40;
const path = (points) => `M${points.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join("L")}`;

export function lines(points, series, x, y) {
  const spread = points.filter((point) => point.spread && point.last > point.first);
  const edge = (side) => spread.map((point) => [x(point.x), y(point.spread[side])]);
  const band =
    spread.length > 0 &&
    svg("path.band", { d: path([...edge(0), ...edge(1).reverse()]), style: { fill: series[0].colour } });
  const drawn = series.map(({ colour, partial }, index) => {
    const known = points.filter((point) => point.means[index] !== null);
    const places = known.map((point) => [x(point.x), y(point.means[index])]);
    const dot = ([cx, cy], at) => svg("circle", { cx, cy, r: 2.5, class: partial?.[known[at].last] && "partial" });
    const line = known.length > 0 && svg("path", { d: path(places) });
    return svg("g.line", { style: { color: colour } }, line, known.length <= DOTS_UP_TO && places.map(dot));
  });
  return [band, drawn.reverse()];
}

export function bars(points, series, x, y, room) {
  const width = Math.min(room > 6 ? room * 0.75 : room + 0.5, 28);
  const floors = points.map(() => 0);
  return series.map(({ colour }, index) => {
    const boxes = points.map((point, at) => {
      const [bottom, top] = [y(floors[at]), y((floors[at] += point.means[index] ?? 0))];
      return `M${x(point.x) - width / 2},${bottom}V${top}h${width}V${bottom}z`;
    });
    return svg("path", { d: boxes.join(""), style: { fill: colour } });
  });
}
