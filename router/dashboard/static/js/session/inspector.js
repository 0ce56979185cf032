// All that was recorded of a token, in the tooltip. A mask is fetched once the pointer has come to rest.

import { get } from "../api.js";
import { h } from "../dom.js";
import { counted, number, percent } from "../format.js";
import { hideTooltip, reading, showTooltip } from "../tooltip.js";
import { spell } from "./clusters.js";

const REST_MS = 120;
const MOST_MASKS = 4;

export function inspector({ arrays, pieces }, session, signal) {
  let current;

  function maskOf(index, mask, most) {
    if (typeof mask === "string") return h("p.muted", mask);
    const chip = ([id, piece]) => h("code", { class: id === arrays.tokens[index] && "drawn" }, spell(piece));
    const rest = arrays.mask_sizes[index] - Math.min(mask.length, most);
    return h("div.mask", mask.slice(0, most).map(chip), rest > 0 && h("span.muted", `and ${number(rest)} more`));
  }

  function token(index, { step, replyStart }, mask, most) {
    const [id, size, logprob] = [arrays.tokens[index], arrays.mask_sizes[index], arrays.logprobs[index]];
    const title = reading(h("code", spell(pieces[id])), h("span.muted", `ID ${id} at ${number(index)}`));
    if (index < replyStart) return h("div.token", title, reading("loss", "0: context"));
    return h(
      "div.token",
      title,
      reading("loss", step.trained ? "1" : "0: trained in an earlier sample"),
      reading("logprob", `${number(logprob)} (${percent(Math.exp(logprob))})`),
      reading("version · temperature", `${arrays.versions[index]} · ${number(arrays.temperatures[index])}`),
      reading("mask", size ? counted(size, "token") : "none recorded"),
      size > 0 && mask && maskOf(index, mask, most),
    );
  }

  async function show(element) {
    current?.abort();
    current = new AbortController();
    const mine = AbortSignal.any([signal, current.signal]);
    const { first, count, turn } = element.cluster;
    const indices = Array.from({ length: count }, (_, offset) => first + offset);
    const title = count > 1 && h("strong", `${element.textContent} is split over ${count} tokens`);
    const draw = (masks) =>
      showTooltip(
        element.getBoundingClientRect(),
        title,
        indices.map((index, at) => token(index, turn, masks[at], count > 1 ? 8 : Infinity)),
      );
    draw([]);
    if (!indices.some((index) => arrays.mask_sizes[index])) return;
    await new Promise((wake) => setTimeout(wake, REST_MS));
    const fetchMask = (index) =>
      arrays.mask_sizes[index] &&
      get(`api/sessions/${session}/turns/${turn.step.turn}/masks/${index - turn.replyStart}`, mine).catch(
        (error) => error.message,
      );
    const masks = await Promise.all(indices.slice(0, MOST_MASKS).map(fetchMask));
    if (!mine.aborted) draw(masks);
  }

  function hide() {
    current?.abort();
    hideTooltip();
  }

  return { show, hide };
}
