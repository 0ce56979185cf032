// What a session was given, and how it ended.

import { link } from "../address.js";
import { h } from "../dom.js";
import { counted, duration, number, time, words } from "../format.js";
import { facts, state } from "../parts.js";
import { folded, longText } from "./text.js";

function fate({ open, cause, batch, queue, eval: evalName }) {
  if (evalName !== null) return `in eval ${evalName}`;
  if (open) return `${number(open)} still open`;
  if (batch !== null) return cause ? `dropped as ${words(cause)} by ${batch}` : `in batch ${batch}`;
  return queue === null ? "complete" : `waiting in ${queue}`;
}

export function summary(shortId, session, group) {
  const { metadata: _, ...settings } = session.settings;
  const given = Object.fromEntries(Object.entries(settings).filter(([, value]) => value !== null));
  const json = (value) => JSON.stringify(value, null, 2);
  const siblings =
    group && h("a", { href: link("sessions", { group: group.group_id }) }, counted(group.size, "session"));
  return [
    h("div.row.title", h("h1.mono", shortId), state(session.state), settings.evaluation && h("span.tag", "evaluation")),
    session.error &&
      h("div.finding.problem", h("div", h("strong", "It failed, and is not trained on"), longText(session.error))),
    h(
      "section.card.summary",
      facts([
        ["Reward", h("b", number(session.reward))],
        ...Object.entries(session.components ?? {}).map(([name, value]) => [name, number(value)]),
        session.prompt_id && ["Prompt", session.prompt_id],
        group && ["Group", [siblings, `, ${fate(group)}`]],
        ["Created", time(session.created_at)],
        session.finished_at && ["Took", duration(session.finished_at - session.created_at)],
      ]),
      folded("ID, settings and metadata", () =>
        json({ session_id: session.session_id, settings: given, metadata: session.metadata }),
      ),
    ),
  ];
}
