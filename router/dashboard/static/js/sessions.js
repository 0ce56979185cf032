// The list of sessions. It holds still while it is read, and is fetched again only when asked.

import { changed, here, link, queryOf } from "./address.js";
import { get } from "./api.js";
import { fill, h, live } from "./dom.js";
import { duration, number, time } from "./format.js";
import { choices, empty, select, state, table } from "./parts.js";

const FIRST_PAGE = { offset: null, up_to: null };
const ORDERS = [
  ["", "Newest first"],
  ["highest", "Highest reward"],
  ["lowest", "Lowest reward"],
];
const FREED = "A group's sessions are freed when its batch is acknowledged.";

const COLUMNS = {
  Session: [
    "td.fit",
    (row) => [
      h("a.mono", { href: link(`sessions/${row.key}`) }, row.short_id),
      row.evaluation && h("span.tag", "eval"),
    ],
  ],
  State: ["td.fit", (row) => state(row.state)],
  Reward: ["td.number", (row) => h("b", number(row.reward))],
  Turns: ["td.number", (row) => number(row.turn_count)],
  "Last reply, or why it failed": [
    "td.text",
    (row) => h("span", { class: row.error && "error" }, row.error ?? row.last_reply),
  ],
  Prompt: ["td.text.narrow", (row) => row.prompt_id],
  Took: ["td.number", (row) => row.finished_at && duration(row.finished_at - row.created_at)],
  Created: ["td.number", (row) => h("span.muted", time(row.created_at))],
};

function narrow(params) {
  location.hash = changed({ ...params, ...FIRST_PAGE });
}

function states(counts, chosen) {
  const all = Object.values(counts).reduce((sum, count) => sum + count, 0);
  const option = ([name, count]) => [
    [name ? name[0].toUpperCase() + name.slice(1) : "All", " ", h("small", number(count))],
    changed({ state: name, ...FIRST_PAGE }),
    name === chosen,
  ];
  return choices("State", [["", all], ...Object.entries(counts)].map(option));
}

function scopes(params) {
  const remover = (name) =>
    h(
      "a.button",
      { href: changed({ [name]: null, ...FIRST_PAGE }), title: "Remove this filter" },
      `× ${name} ${params[name]}`,
    );
  return ["queue", "group"].filter((name) => params[name]).map(remover);
}

function bound(name, label) {
  const onchange = (event) => narrow({ [name]: event.target.value });
  return h("input", {
    name,
    type: "number",
    step: "any",
    placeholder: label,
    "aria-label": `${label} reward`,
    onchange,
  });
}

function results(page, params, filtered) {
  if (!page.sessions.length) {
    return filtered
      ? empty("No stored session matches", `${FREED} `, h("a", { href: link("sessions") }, "Clear the filters"))
      : empty(
          "No sessions are stored",
          "Create one with ",
          h("code", "POST /sessions"),
          " or ",
          h("code", "POST /groups"),
          `. ${FREED}`,
        );
  }
  const first = Number(params.offset ?? 0) + 1;
  const turn = (label, offset) =>
    offset !== null && h("a.button", { href: changed({ offset, up_to: page.up_to }) }, label);
  const place = h("span.muted", `${number(first)} to ${number(first + page.sessions.length - 1)}`);
  return [
    table(COLUMNS, page.sessions),
    h("footer.row", place, turn("Previous", page.previous), turn("Next", page.next)),
  ];
}

export function sessions(root, signal) {
  const stateChoices = live("div", states);
  const scope = live("span.row", scopes);
  const bounds = [bound("min_reward", "Min"), bound("max_reward", "Max")];
  const order = select("Order", ORDERS, "", (order) => narrow({ order }));
  const reload = () => (location.hash === changed(FIRST_PAGE) ? update(here().params) : narrow({}));
  // An ID is a secret, so it stays out of the view's address.
  const id = h("input.id", {
    type: "search",
    placeholder: "Start of an ID",
    "aria-label": "Start of a session's ID",
    oninput: reload,
  });
  const list = h("section.card.flush", empty("Loading…"));
  let request;

  async function update(params) {
    request?.abort();
    request = new AbortController();
    const mine = AbortSignal.any([signal, request.signal]);
    for (const field of bounds) field.value = params[field.name] ?? "";
    order.value = params.order ?? "";
    const typed = id.value.match(/^\s*(?:rrs_?)?(\w*)/)[1];
    const query = queryOf({ ...params, id_prefix: typed && `rrs_${typed}` });
    try {
      const page = await get(`api/sessions${query}`, mine);
      stateChoices.show(page.counts, params.state ?? "", params);
      scope.show(params);
      fill(list, results(page, params, query !== ""));
    } catch (error) {
      if (!mine.aborted) fill(list, empty("The sessions could not be read", error.message));
    }
  }

  const refresh = h("button", { type: "button", onclick: reload }, "Refresh");
  const filters = h(
    "div.row.filters",
    stateChoices,
    h("span.row", h("span.muted", "Reward"), bounds),
    order,
    id,
    scope,
  );
  fill(root, h("div.row.title", h("h1", "Sessions"), refresh), filters, list);
  return update;
}
