// The server's API. Every URL is relative, so the console works under any mount path.

const KEY = `greenroom:${location.pathname}`;
const POLL_MS = 2000;
const changes = new EventTarget();
let trouble = null;
document.addEventListener("visibilitychange", () => changes.dispatchEvent(new Event("change")));

// A key is printable ASCII. What else is pasted with it, such as curly quotes, no header could hold.
export const useKey = (key) => sessionStorage.setItem(KEY, key.replace(/[^!-~]/g, ""));
export const hasKey = () => Boolean(sessionStorage.getItem(KEY));
export const onRefused = (listener) => changes.addEventListener("refused", listener);
export const runPath = (id) => `runs/${encodeURIComponent(id)}`;

// An object puts keys such as "10" and "9" in numeric order. So they are read with a mark in front, and then lose it.
const NUMERIC_KEY = /([{,]\s*")(?=(?:\\u0000)*\d+"\s*:)/g;
const MARK = /^\0(?=\0*\d+$)/;
function inGivenOrder(marked) {
  const entries = Object.entries(marked).map(([key, value]) => [key.replace(MARK, ""), value]);
  return new Proxy(Object.fromEntries(entries), { ownKeys: () => entries.map(([key]) => key) });
}

/** JSON.parse, except that all is written again just as it came: 1.0, an account number past 2^53, the order of keys. */
export function parse(text) {
  const marked = text.replace(NUMERIC_KEY, "$1\\u0000");
  return JSON.parse(marked, (_, value, { source } = {}) => {
    if (typeof value === "number" && source && source !== String(value))
      return Object.assign(Object(value), { toJSON: () => JSON.rawJSON(source), toString: () => source });
    const isMarked = marked.length > text.length && typeof value === "object" && Object.keys(value ?? {}).some((key) => MARK.test(key));
    return isMarked ? inGivenOrder(value) : value;
  });
}

async function request(path, options) {
  const key = sessionStorage.getItem(KEY);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`api/${path}`, { headers, cache: "no-store", ...options }).catch(() => {
    throw new TypeError("The server cannot be reached.");
  });
  if (trouble instanceof TypeError) report(null);
  if (response.ok) return response;
  if (response.status === 401 && key === sessionStorage.getItem(KEY)) changes.dispatchEvent(new Event("refused"));
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

const ask = (path, query = {}) => request(`${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`);
export const getText = async (path, query) => (await ask(path, query)).text();
export const get = async (path, query) => parse(await getText(path, query));

/** One page of a list. `total` is null where the server does not count, as in a search. `next` is the next page's query. */
export async function getPage(path, query) {
  const response = await ask(path, query);
  const total = response.headers.get("X-Total-Count");
  const link = response.headers.get("Link")?.match(/<\?(.*)>/);
  const next = link && Object.fromEntries(new URLSearchParams(link[1]));
  return { items: parse(await response.text()), total: total && Number(total), more: Boolean(next), next };
}

export async function post(path, body = {}) {
  const reply = parse(await (await request(path, { method: "POST", body: JSON.stringify(body) })).text());
  changes.dispatchEvent(new Event("change"));
  return reply;
}

/** Shows an error in the banner, or clears it. Any reply from the server clears one that says it cannot be reached. */
export function report(error) {
  trouble = error;
  const lost = error instanceof TypeError ? "The server cannot be reached. Trying again…" : null;
  document.getElementById("trouble").textContent = lost ?? error?.message ?? "";
}

/** Runs `step` until it returns true or `signal` aborts: every two seconds in a visible tab, and at once after a post. */
export async function repeat(signal, step) {
  let failing = false;
  while (!signal.aborted) {
    const { promise: due, resolve: wake } = Promise.withResolvers();
    changes.addEventListener("change", wake, { once: true });
    try {
      const done = !document.hidden && (await step());
      if (signal.aborted) return;
      if (failing) report(null);
      failing = false;
      if (done === true) return;
    } catch (error) {
      if (signal.aborted) return;
      failing = true;
      report(error);
      if ([401, 403, 404, 422].includes(error.status)) return;
    }
    setTimeout(wake, POLL_MS);
    await due;
    changes.removeEventListener("change", wake);
  }
}

// EventSource cannot send a key, so the stream is read by hand.
async function* events(id, after, signal) {
  const response = await request(`${runPath(id)}/events?after=${after}`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield parse(line.slice(5));
  }
}

/** Gives `hear` each event of a run, rejoining by cursor after a pause or a lost connection. */
export function follow(id, signal, hear) {
  let cursor = 0;
  let over = false;
  return repeat(signal, async () => {
    // A browser allows a server six connections for all its tabs, so a hidden tab gives its own up.
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
    try {
      for await (const event of events(id, cursor, AbortSignal.any([signal, hidden.signal]))) {
        if (!event.type) continue;
        cursor = event.cursor;
        over = event.type === "end" && ["completed", "cancelled"].includes(event.status);
        hear(event);
      }
    } catch (error) {
      if (!hidden.signal.aborted) throw error;
    } finally {
      hidden.abort();
    }
    return over;
  });
}
