// The overview: what is wrong, then the state of the run, then its curves.

import { here, link } from "../address.js";
import { get, poll } from "../api.js";
import { fill, h, live } from "../dom.js";
import { counted, number, time } from "../format.js";
import { empty, outage } from "../parts.js";
import { curves } from "./curves.js";
import { engines } from "./engines.js";
import { evals } from "./evals.js";
import { queues } from "./queues.js";
import { sessionCounts } from "./session-counts.js";

const EVERY_MS = 2000;

function heading(model, version, paused) {
  return [h("h1", model), h("span.tag", `weights version ${number(version)}`), paused && h("span.tag.warn", "paused")];
}

function finding({ level, title, advice, queue, sessions }) {
  const text = h("div", h("strong", title), queue !== null && h("span.tag", `queue ${queue}`), h("p", advice));
  return h(`div.finding.${level}`, text, sessions && h("a.button", { href: link("sessions", sessions) }, "Read sessions"));
}

function findings(found, engineCount, started) {
  if (found.length) return found.map(finding);
  const ready = `${counted(engineCount, "engine is", "engines are")} healthy`;
  return started
    ? finding({ level: "fine", queue: null, title: "Nothing looks wrong", advice: `${ready}, and nothing else that the router checks stands out.` })
    : finding({ level: "fine", queue: null, title: "Ready for rollouts", advice: `${ready}. No session has been recorded yet.` });
}

export function overview(root, signal) {
  const parts = {
    heading: live("div.row.title", heading),
    findings: live("div.findings", findings),
    queues: live("div.queues", queues),
    sessions: live("div.counts", sessionCounts),
    engines: live("div.engines", engines),
  };
  const batchCurves = curves(signal);
  let run, readAt;

  async function draw() {
    const queue = run.queues.find((queue) => queue.counts.name === here().params.queue) ?? run.queues[0];
    parts.heading.show(run.model, run.version, run.paused);
    parts.findings.show(run.findings, run.engines.length, run.endings.ended + run.sessions.open + run.queues.length > 0);
    parts.queues.show(run.queues, queue?.key, run.more_queues, here().params);
    for (const age of parts.queues.querySelectorAll("time")) age.tick(run.now);
    parts.sessions.show(run.sessions, run.endings);
    parts.engines.show(run.engines);
    await batchCurves.show(queue, here().params);
  }

  async function step() {
    const first = !run;
    run = await get("api/overview", signal);
    readAt = Date.now() / 1000;
    outage();
    if (first) fill(root, parts.heading, parts.findings, h("div.state-of-run", parts.queues, parts.sessions, parts.engines), batchCurves, evals(signal));
    await draw();
  }

  function failed(error) {
    if (signal.aborted) return;
    if (run) outage(`${error.message} This is the run as of ${time(readAt)}.`);
    else fill(root, empty("The run could not be read", error.message));
  }

  fill(root, empty("Loading…"));
  poll(step, EVERY_MS, signal, failed);
  return () => run && draw().catch(failed);
}
