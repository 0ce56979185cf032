// Each queue's progress toward its next batch, and what became of its latest groups.

import { changed } from "../address.js";
import { fill, h } from "../dom.js";
import { counted, duration, number, words } from "../format.js";
import { card, empty, legend } from "../parts.js";
import { CAUSES } from "./causes.js";

const KEPT = "var(--series-0)";

function bar(shares, whole) {
  const part = ([colour, count]) =>
    h("i", { style: { background: colour, width: `${Math.min(count / whole, 1) * 100}%` } });
  return h("div.meter", shares.filter(([, count]) => count).map(part));
}

function progress({ counts, rules }) {
  const unusable = counts.ready - counts.usable;
  const goal = rules ? ` of ${counted(rules.groups, "group")}` : ` usable ${counts.usable === 1 ? "group" : "groups"}`;
  return h(
    "div",
    h("h3", rules ? "Next batch" : "First batch"),
    h("p.figure", h("b", number(counts.usable)), goal),
    rules ? bar([[KEPT, counts.usable]], rules.groups) : h("p.muted", "Its size shows once one has been cut."),
    h("p.muted", `${number(counts.open)} still running · ${number(unusable)} to be dropped`),
  );
}

function fates({ recent }) {
  const drops = Object.entries(CAUSES).filter(([cause]) => recent.dropped[cause]);
  const dropped = drops.reduce((sum, [cause]) => sum + recent.dropped[cause], 0);
  const shares = [
    [KEPT, recent.groups - dropped, " usable"],
    ...drops.map(([cause, { colour, meaning }]) => [
      colour,
      recent.dropped[cause],
      h("span", { title: meaning }, ` ${words(cause)}`),
    ]),
  ];
  return h(
    "div",
    h("h3", "Dropped lately"),
    h("p.figure", h("b", number(dropped)), ` of ${counted(recent.groups, "group")}`),
    bar(shares, recent.groups),
    legend(shares.map(([colour, count, label]) => [colour, h("span", number(count), label)])),
  );
}

function age(since) {
  const element = h("time");
  element.tick = (now) => fill(element, `, the last ${duration(now - since)} ago`);
  return element;
}

export function queues(all, chosen, more) {
  if (!all.length) {
    return card(
      "Queues",
      null,
      empty(
        "No queue yet",
        "Groups made with ",
        h("code", "POST /groups"),
        " wait in a queue until a batch takes them.",
      ),
    );
  }
  const rows = all.map((queue) => {
    const { name, batches, episodes } = queue.counts;
    const title =
      all.length > 1
        ? h("a", { href: changed({ queue: name }), "aria-current": queue.key === chosen && "true" }, name)
        : name;
    const history = h(
      "span.muted",
      `${counted(episodes, "rollout")} trained in ${counted(batches, "batch", "batches")}`,
      queue.last_cut_at && age(queue.last_cut_at),
    );
    return h("article.queue", h("header.row", h("strong", title), history), progress(queue), fates(queue));
  });
  return card("Queues", more && h("span.muted", `The newest ${all.length}`), h("div.queue-list", rows));
}
