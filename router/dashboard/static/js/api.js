// Reading from the router. The admin key stays in this tab's session storage, and leaves it only in a header.

const KEY = "rollout-router admin key";
const TIMEOUT_MS = 30_000;
// However slow the router's answers are, a poll spends at most a twentieth of the time waiting for them.
const REST_FACTOR = 20;
const LONGEST_REST_MS = 60_000;

export const adminKey = {
  get: () => sessionStorage.getItem(KEY),
  set: (key) => sessionStorage.setItem(KEY, key),
  forget: () => sessionStorage.removeItem(KEY),
};

/** Tells of "locked", when the router wants another key. */
export const events = new EventTarget();

export async function get(path, signal) {
  const key = adminKey.get();
  // A header holds bytes, and the router compares them with its key's UTF-8.
  const headers = key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  let response, body;
  try {
    const limited = AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]);
    response = await fetch(path, { headers, signal: limited, cache: "no-store" });
    body = await response.json();
  } catch (cause) {
    throw new Error("The router does not answer. Check that it is running.", { cause });
  }
  if (response.ok) return body;
  if (response.status === 401 && !signal.aborted) events.dispatchEvent(new Event("locked"));
  const message = body.error?.message ?? `The router answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Runs `step` again and again while the tab is visible, until it gives false or `signal` aborts. */
export async function poll(step, everyMs, signal, onError) {
  while (!signal.aborted) {
    const start = performance.now();
    let rest = everyMs;
    try {
      if ((await step()) === false) return;
      rest = Math.max(rest, Math.min((performance.now() - start) * REST_FACTOR, LONGEST_REST_MS));
    } catch (error) {
      if (signal.aborted || onError(error) === false) return;
    }
    await new Promise((wake) => setTimeout(wake, rest));
    if (document.hidden)
      await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  }
}
