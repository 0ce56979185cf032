// One session: how it ended, its tree, and the chosen branch as messages or as tokens.

import { changed, here } from "../address.js";
import { get, poll } from "../api.js";
import { fill, h, live } from "../dom.js";
import { counted, number } from "../format.js";
import { choices, empty, outage } from "../parts.js";
import { hideTooltip } from "../tooltip.js";
import { messages } from "./messages.js";
import { summary } from "./summary.js";
import { tokens } from "./tokens.js";
import { tree } from "./tree.js";

const EVERY_MS = 3000;
const SHOWS = [
  ["Messages", undefined],
  ["Loss mask", "loss"],
  ["Logprob", "logprob"],
  ["Version", "version"],
];

function heading(sample, samples, length, show) {
  const title = h(
    "h2",
    `Sample ${number(sample + 1)} of ${number(samples)} `,
    h("span.muted", counted(length, "token")),
  );
  return [
    title,
    choices(
      "Show as",
      SHOWS.map(([label, value]) => [label, changed({ show: value }), value === show]),
    ),
  ];
}

export function session(root, signal, key) {
  const [about, turns] = [live("div", summary), tree()];
  const [head, pane] = [live("header", heading), h("div")];
  const detail = h("div.detail", turns, h("section.card.branch", head, pane));
  const body = h("div");
  let nodes, branch, request, views, outgrown;

  async function load(turn) {
    request?.abort();
    request = new AbortController();
    const mine = AbortSignal.any([signal, request.signal]);
    try {
      branch = await get(`api/sessions/${key}/turns/${turn}/branch`, mine);
      [views, outgrown] = [{}, false];
      return true;
    } catch (error) {
      if (!mine.aborted)
        fill(
          pane,
          empty("This branch could not be read", `${error.message} `, h("button", { onclick: update }, "Try again")),
        );
      return false;
    }
  }

  async function update() {
    if (!nodes?.length) return;
    const { params } = here();
    const turn = Number(params.turn ?? 0);
    const grown = outgrown;
    const held = !grown && branch?.steps.some((step) => step.turn === turn && step.trained);
    if (held) request.abort();
    turns.choose(turn);
    if (!held && !(await load(turn))) return;
    const show = SHOWS.find(([, value]) => value === here().params.show)?.[1];
    turns.light(branch.steps.map((step) => step.turn));
    head.show(branch.sample, branch.samples, branch.arrays.tokens.length, show, here().params);
    const view = show ? (views.tokens ??= tokens(branch, key, signal)) : (views.messages ??= messages(branch));
    view.colourBy?.(show);
    hideTooltip();
    const scrolled = pane.querySelector(".reader")?.scrollTop;
    const moved = !view.isConnected || view.turn !== turn;
    if (!view.isConnected) fill(pane, view);
    const reader = view.querySelector(".reader");
    if (grown && scrolled) reader.scrollTop = scrolled;
    else if (moved) reader.scrollTop = reader.querySelector(`[data-turn="${turn}"]`).offsetTop;
    view.turn = turn;
  }

  async function step() {
    const found = await get(`api/sessions/${key}`, signal);
    outage();
    if (!nodes) fill(root, about, body);
    about.show(found.short_id, found.session, found.group);
    if (found.tree.length !== nodes?.length) {
      nodes = found.tree;
      turns.show(nodes);
      if (!nodes.length)
        fill(body, h("div.card", empty("No turns", "No model call of this session has been answered.")));
      else if (!detail.isConnected) fill(body, detail);
      outgrown = true;
      await update();
    }
    return found.session.state === "open";
  }

  function failed(error) {
    if (nodes) outage(`${error.message} This is the session as it was last read.`);
    else
      fill(
        root,
        empty(
          "This session cannot be shown",
          `${error.message} `,
          h("a", { href: "#/sessions" }, "See the stored sessions"),
        ),
      );
    return !(error.status < 500);
  }

  fill(root, empty("Loading…"));
  poll(step, EVERY_MS, signal, failed);
  return update;
}
