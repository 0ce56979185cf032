// A session's turns as an outline. The longest line of descent keeps its indent, so a deep tree stays narrow.

import { change } from "../address.js";
import { fill, h } from "../dom.js";
import { counted, number, words } from "../format.js";
import { card } from "../parts.js";
import { REASONS } from "./reasons.js";

const DEEPEST_INDENT = 8;

/** Each turn with its indent, in reading order. A turn's number is its index, and is higher than its parent's. */
function outline(nodes) {
  const children = Map.groupBy(nodes, (node) => node.parent);
  const heights = nodes.map(() => 0);
  for (const { turn, parent } of nodes.toReversed()) {
    if (parent !== null) heights[parent] = Math.max(heights[parent], heights[turn] + 1);
  }
  const rows = [];
  const stack = (children.get(null) ?? []).toReversed().map((node) => ({ node, indent: 0, forks: false }));
  const descend = (parent, indent) => {
    const all = children.get(parent) ?? [];
    const tallest = all.reduce((most, node) => Math.max(most, heights[node.turn]), 0);
    const heirs = all.filter((node) => heights[node.turn] === tallest);
    const heir = heirs.length === 1 ? heirs[0] : null;
    if (heir) stack.push({ node: heir, indent, forks: false });
    for (const node of all.toReversed()) if (node !== heir) stack.push({ node, indent: indent + 1, forks: true });
  };
  while (stack.length) {
    const row = stack.pop();
    rows.push({ ...row, leaf: !children.has(row.node.turn) });
    descend(row.node.turn, row.indent);
  }
  return rows;
}

function row({ node, indent, forks, leaf }) {
  const { turn, branch_reason: reason } = node;
  const attributes = {
    id: `turn-${turn}`,
    role: "treeitem",
    class: `${forks ? "forks" : node.parent === null ? "root" : "follows"}${leaf ? " leaf" : ""}`,
    "aria-level": indent + 1,
    "data-turn": turn,
    style: { "--indent": Math.min(indent, DEEPEST_INDENT) },
  };
  const tags = [
    reason && h("span.tag.reason", { title: REASONS[reason] }, words(reason)),
    node.finish_reason === "length" && h("span.tag.warn", "cut"),
  ];
  return h("li", attributes, h("b", turn), tags, h("span.preview", node.preview), h("small", number(node.sampled)));
}

export function tree() {
  const go = (item) => item && change({ turn: item.dataset.turn });
  const onkeydown = (event) => {
    const moves = {
      ArrowDown: chosen?.nextSibling,
      ArrowUp: chosen?.previousSibling,
      Home: list.firstChild,
      End: list.lastChild,
    };
    if (!(event.key in moves)) return;
    event.preventDefault();
    go(moves[event.key]);
  };
  const list = h("ul.tree", {
    role: "tree",
    tabindex: 0,
    "aria-label": "Turns",
    onkeydown,
    onclick: (event) => go(event.target.closest("li")),
  });
  const size = h("span.muted");
  let items = new Map();
  let chosen;

  return Object.assign(card("Tree", size, list), {
    show(nodes) {
      const rows = outline(nodes);
      const leaves = rows.filter(({ leaf }) => leaf);
      items = new Map(rows.map((each) => [each.node.turn, row(each)]));
      fill(size, `${counted(nodes.length, "turn")} · ${counted(leaves.length, "branch", "branches")}`);
      fill(list, [...items.values()]);
    },
    choose(turn) {
      chosen?.removeAttribute("aria-selected");
      chosen = items.get(turn);
      if (!chosen) return;
      chosen.ariaSelected = "true";
      list.setAttribute("aria-activedescendant", chosen.id);
      const [top, bottom] = [chosen.offsetTop, chosen.offsetTop + chosen.offsetHeight];
      list.scrollTop = Math.min(Math.max(list.scrollTop, bottom - list.clientHeight), top);
    },
    light(turns) {
      const lit = new Set(turns);
      for (const [turn, item] of items) item.classList.toggle("lit", lit.has(turn));
    },
  });
}
