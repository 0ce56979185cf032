// The overview: what is wrong, then the state of the run, then its curves.

import { here, link } from "../address.js";
import { get, poll } from "../api.js";
import { fill, h, live } from "../dom.js";
import { number, time } from "../format.js";
import { empty, outage } from "../parts.js";
import { curves } from "./curves.js";
import { engines } from "./engines.js";
import { evals } from "./evals.js";
import { queues } from "./queues.js";
import { sessionCounts } from "./session-counts.js";

const EVERY_MS = 2000;

function heading(model, version, paused) {
  return [
    h("h1.model", { title: model }, model),
    h("span.tag", `weights version ${number(version)}`),
    paused && h("span.tag.warn", "paused"),
  ];
}

function finding({ level, title, advice, queue, sessions }) {
  const text = h("div", h("strong", title), queue && h("span.tag", `queue ${queue}`), h("p", advice));
  return h(
    `div.finding.${level}`,
    text,
    sessions && h("a.button", { href: link("sessions", { ...sessions, queue }) }, "Read sessions"),
  );
}

function findings(found, started) {
  if (found.length) return found.map(finding);
  const [title, advice] = started
    ? ["Nothing looks wrong", "Engines, failures, dropped groups, truncation and weight updates were checked."]
    : ["Ready for rollouts", "No session has been recorded yet."];
  return finding({ level: "fine", title, advice });
}

export function overview(root, signal) {
  const parts = {
    heading: live("div.row.title", heading),
    findings: live("div.findings", findings),
    queues: live("div.queues", queues),
    sessions: live("div.counts", sessionCounts),
    engines: live("div.engines", engines),
  };
  const [batchCurves, evalCurves] = [curves(signal), evals(signal)];
  let run, readAt;

  function draw() {
    const { params } = here();
    const [lastToCut] = run.queues.toSorted((a, b) => b.last_cut_at - a.last_cut_at);
    const queue = run.queues.find((queue) => queue.counts.name === params.queue) ?? lastToCut;
    parts.heading.show(run.model, run.version, run.paused);
    parts.findings.show(run.findings, run.endings.ended + run.sessions.open + run.queues.length > 0);
    parts.queues.show(run.queues, queue?.key, run.more_queues, params);
    for (const age of parts.queues.querySelectorAll("time")) age.tick(run.now);
    parts.sessions.show(run.sessions, run.endings);
    parts.engines.show(run.engines);
    evalCurves.show(params.eval);
    batchCurves.show(queue, params).catch(failed);
  }

  async function step() {
    const first = !run;
    run = await get("api/overview", signal);
    readAt = Date.now() / 1000;
    outage();
    if (first)
      fill(
        root,
        parts.heading,
        parts.findings,
        h("div.state-of-run", parts.queues, parts.sessions, parts.engines),
        batchCurves,
        evalCurves,
      );
    draw();
  }

  function failed(error) {
    if (signal.aborted) return;
    if (run) outage(`${error.message} This is the run as of ${time(readAt)}.`);
    else fill(root, empty("The run could not be read", error.message));
  }

  fill(root, empty("Loading…"));
  poll(step, EVERY_MS, signal, failed);
  return () => run && draw();
}
