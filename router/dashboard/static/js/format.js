// Numbers and times as people read them. What is not known is a dash.

const formatter = (options) => {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => ((value ?? null) === null ? "–" : format(value));
};

const plain = formatter({ maximumSignificantDigits: 4, maximumFractionDigits: 0, roundingPriority: "morePrecision" });
const extreme = (value) => value && (Math.abs(value) >= 1e12 || Math.abs(value) < 1e-4);

export const number = (value) => (extreme(value) ? value.toExponential(2) : plain(value));
export const percent = formatter({ style: "percent", maximumFractionDigits: 1 });
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

export function duration(seconds) {
  const [size, unit] = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.max(seconds / size, 0).toFixed(seconds < 10 ? 1 : 0)} ${unit}`;
}

const clock = new Intl.DateTimeFormat("en", {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});

export const time = (seconds) => clock.format(seconds * 1000);
export const words = (name) => name.replaceAll("_", " ");
