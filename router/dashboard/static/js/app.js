// Shows the view that the address names. A view is given a signal that ends its work, and gives back its update.

import { here } from "./address.js";
import { adminKey, events } from "./api.js";
import { fill, h } from "./dom.js";
import { keyPrompt } from "./key-prompt.js";
import { overview } from "./overview/view.js";
import { empty, outage } from "./parts.js";
import { session } from "./session/view.js";
import { sessions } from "./sessions.js";
import { hideTooltip } from "./tooltip.js";
import "./theme.js";

const VIEWS = [
  [/^$/, "Overview", overview],
  [/^sessions$/, "Sessions", sessions],
  [/^sessions\/(\d+)$/, "Session", session],
];
const main = document.querySelector("main");
const lock = document.getElementById("lock");
let current = null;

function nowhere(root) {
  fill(root, empty("There is no such view", h("a", { href: "#/" }, "Go to the overview")));
}

function leave() {
  current?.controller.abort();
  current = null;
  hideTooltip();
  outage();
  lock.hidden = !adminKey.get();
}

function route() {
  const { path, params } = here();
  if (current?.path !== path) {
    leave();
    const [pattern, title, view] = VIEWS.find(([pattern]) => pattern.test(path)) ?? [/^/, "Not found", nowhere];
    const controller = new AbortController();
    document.title = `${title} · rollout-router`;
    for (const tab of document.querySelectorAll("[data-section]")) {
      tab.ariaCurrent = tab.dataset.section === path.split("/")[0] ? "page" : null;
    }
    current = { path, controller, update: view(main, controller.signal, path.match(pattern)[1]) };
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  current.update?.(params);
}

function askForKey(refused) {
  adminKey.forget();
  leave();
  keyPrompt(main, refused, route);
}

events.addEventListener("locked", () => askForKey(Boolean(adminKey.get())));
lock.addEventListener("click", () => askForKey(false));
addEventListener("hashchange", route);
route();
