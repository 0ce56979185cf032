// A sample's tokens. Only the blocks that have come near the window are elements.

import { fill, h } from "../dom.js";
import { legend } from "../parts.js";
import { blocks, clusters } from "./clusters.js";
import { colours } from "./colours.js";
import { inspector } from "./inspector.js";
import { turnHeading } from "./messages.js";

const GUESSED_LINE_LENGTH = 100;

export function tokens(branch, session, signal) {
  const { arrays, pieces } = branch;
  const [palette, inspect, special] = [colours(arrays), inspector(branch, session, signal), new Set(branch.special)];
  const pieceAt = (index) => pieces[arrays.tokens[index]];
  const reader = h("div.reader.tokens", {
    tabindex: 0,
    role: "region",
    "aria-label": "Tokens. The left and right arrow keys inspect them.",
  });
  const key = h("div.key-to-colours");
  const all = [];
  let marked;

  function span(cluster, turn) {
    const sampled = cluster.first >= turn.replyStart;
    const classes = [
      sampled && "sampled",
      cluster.count > 1 && "split",
      special.has(arrays.tokens[cluster.first]) && "special",
    ];
    const attributes = {
      class: classes.filter(Boolean).join(" ") || null,
      style: sampled && palette.of(cluster, turn.step.trained),
    };
    return Object.assign(h("span", attributes, cluster.text.replaceAll("\n", "↵\n") || "∅"), {
      cluster: { ...cluster, turn },
    });
  }

  function laidOut(element) {
    if (element && !element.firstChild) {
      const { start, end, turn } = element.block;
      const reply = Math.min(Math.max(turn.replyStart, start), end);
      fill(
        element,
        [...clusters(pieceAt, start, reply), ...clusters(pieceAt, reply, end)].map((cluster) => span(cluster, turn)),
      );
      near.unobserve(element);
    }
    return element;
  }

  const near = new IntersectionObserver(
    (entries) => entries.forEach((entry) => entry.isIntersecting && laidOut(entry.target)),
    { root: reader, rootMargin: "400px" },
  );
  let start = 0;
  for (const step of branch.steps) {
    const turn = { step, replyStart: start + step.context };
    const elements = blocks(pieceAt, start, (start = turn.replyStart + step.sampled)).map((block) => {
      const lines = Math.max(block.lines, Math.ceil(block.characters / GUESSED_LINE_LENGTH));
      return Object.assign(h("div.block", { style: { "--lines": lines } }), { block: { ...block, turn } });
    });
    reader.append(h("section", { "data-turn": step.turn }, turnHeading(step), elements));
    all.push(...elements);
  }
  for (const element of all) near.observe(element);

  function mark(element) {
    marked?.classList.remove("marked");
    marked = element;
    marked?.classList.add("marked");
    if (marked) inspect.show(marked);
    else inspect.hide();
  }

  function neighbour(by) {
    if (!marked)
      return laidOut(all.find((element) => element.offsetTop + element.offsetHeight > reader.scrollTop)).firstChild;
    const beside = () => laidOut(all[all.indexOf(marked.parentNode) + by]);
    return (
      (by > 0 ? (marked.nextSibling ?? beside()?.firstChild) : (marked.previousSibling ?? beside()?.lastChild)) ??
      marked
    );
  }

  reader.addEventListener("keydown", (event) => {
    const moves = {
      ArrowLeft: () => neighbour(-1),
      ArrowRight: () => neighbour(1),
      Home: () => laidOut(all[0]).firstChild,
      End: () => laidOut(all.at(-1)).lastChild,
    };
    const next = moves[event.key]?.();
    if (!next) return;
    event.preventDefault();
    next.scrollIntoView({ block: "nearest" });
    mark(next);
  });
  reader.addEventListener("pointermove", ({ target }) => target !== marked && mark(target.cluster ? target : null));
  for (const leaving of ["pointerleave", "blur"]) reader.addEventListener(leaving, () => mark(null));

  function colourBy(kind) {
    reader.dataset.colour = kind;
    fill(key, legend(palette.legends[kind]));
  }

  return Object.assign(h("div", key, reader), { colourBy });
}
