// A branch in words: each turn's new messages, then the reply that was sampled.

import { h } from "../dom.js";
import { counted, words } from "../format.js";
import { REASONS } from "./reasons.js";
import { folded, longText } from "./text.js";

function message({ role, name, content, reasoning, tool_calls: calls = [] }, sampled, ...notes) {
  return h(
    "div.message",
    { class: sampled && "sampled" },
    h(
      "div.row",
      h("strong", role),
      name && h("span.tag", name),
      role === "assistant" && !sampled && h("span.tag", "not sampled here"),
      notes,
    ),
    reasoning && h("div.reasoning", longText(reasoning)),
    content && longText(content),
    calls.map((call) => h("div.call", h("span.tag", `calls ${call.name}`), longText(call.arguments))),
    !content && !reasoning && !calls.length && h("p.muted", "(empty)"),
  );
}

export function turnHeading({ turn, words: { branch } }) {
  return h(
    "h3.turn",
    `Turn ${turn}`,
    branch && [h("span.tag.reason", words(branch)), h("span.muted", REASONS[branch])],
  );
}

function turn(step) {
  const { frame, messages, reply, sampling, finish_reason: ending } = step.words;
  const settings = ["temperature", "top_p", "top_k", "min_p"]
    .filter((name) => name in sampling)
    .map((name) => `${name} ${sampling[name]}`);
  const notes = [
    ending === "length" && h("span.tag.warn", "ran out of tokens"),
    !step.trained && h("span.tag", "trained in an earlier sample"),
    h("small", [counted(step.sampled, "token"), ...settings].join(" · ")),
  ];
  const framed =
    frame &&
    Object.keys(frame).length > 0 &&
    folded("Tools and template arguments", () => JSON.stringify(frame, null, 2));
  return h(
    "section",
    { "data-turn": step.turn },
    turnHeading(step),
    framed,
    messages.map((each) => message(each, false)),
    message(reply, true, notes),
  );
}

export const messages = (branch) =>
  h("div", h("div.reader", { tabindex: 0, role: "region", "aria-label": "Messages" }, branch.steps.map(turn)));
