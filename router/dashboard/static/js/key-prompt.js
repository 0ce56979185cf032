// Asks for the admin key. Its field has no name, so no submission could put the key in an address.

import { adminKey } from "./api.js";
import { fill, h } from "./dom.js";

export function keyPrompt(root, refused, done) {
  const field = h("input", { id: "key", type: "password", autocomplete: "off", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    adminKey.set(field.value.trim());
    done();
  };
  fill(
    root,
    h(
      "form.card.key",
      { onsubmit },
      h("h1", "This router needs its admin key"),
      h(
        "p",
        "It was set with ",
        h("code", "--admin-key"),
        " or ",
        h("code", "ROLLOUT_ROUTER_ADMIN_KEY"),
        ". Only this tab keeps it.",
      ),
      h("label", { for: "key" }, "Admin key"),
      field,
      refused && h("p.error", { role: "alert" }, "The router refused that key."),
      h("button.primary", "Open the dashboard"),
    ),
  );
  field.focus();
}
