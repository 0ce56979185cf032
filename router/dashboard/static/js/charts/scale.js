// Axes that end on round numbers, and series with no more points than there is room to draw.

export function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

/** Round values that cover low to high in about `count` steps, none smaller than `least`. */
export function ticks(low, high, count, least = 0) {
  if (high - low <= Math.abs(high) * 1e-6) [low, high] = [Math.min(low, 0), Math.max(high, 0) || (low ? 0 : 1)];
  const rough = Math.max((high - low) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

export const linear = (low, high, from, to) => (value) =>
  low === high ? (from + to) / 2 : from + ((value - low) / (high - low)) * (to - from);

/** At most `most` runs of neighbouring points, each with the mean and extent of every series. */
export function buckets(xs, series, most) {
  const size = Math.ceil(xs.length / most);
  return Array.from({ length: Math.ceil(xs.length / size) }, (_, index) => {
    const [first, last] = [index * size, Math.min((index + 1) * size, xs.length) - 1];
    const known = series.map(({ values }) => values.slice(first, last + 1).filter((value) => value !== null));
    const means = known.map((values) =>
      values.length ? values.reduce((sum, value) => sum + value) / values.length : null,
    );
    return { first, last, x: (xs[first] + xs[last]) / 2, means, spread: known[0].length ? extent(known[0]) : null };
  });
}
