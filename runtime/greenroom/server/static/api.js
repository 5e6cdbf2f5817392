// The server's API. Every URL is relative, so the console works under any mount path.

const KEY = `greenroom:${location.pathname}`;
const POLL_MS = 2000;
const changes = new EventTarget();

// A key is printable ASCII. What else is pasted with it, such as curly quotes, no header could hold.
export const useKey = (key) => sessionStorage.setItem(KEY, key.replace(/[^!-~]/g, ""));
export const runPath = (id) => `runs/${encodeURIComponent(id)}`;

/** JSON.parse, except that each number is written again just as it came: 1.0, or an account number past 2^53. */
export const parse = (text) =>
  JSON.parse(text, (_, value, { source } = {}) =>
    typeof value === "number" && source && source !== String(value)
      ? Object.assign(Object(value), { toJSON: () => JSON.rawJSON(source), toString: () => source })
      : value,
  );

async function request(path, options) {
  const key = sessionStorage.getItem(KEY);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`api/${path}`, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function get(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return parse(await (await request(`${path}?${search}`)).text());
}

export async function post(path, body = {}) {
  const reply = await (await request(path, { method: "POST", body: JSON.stringify(body) })).json();
  changes.dispatchEvent(new Event("change"));
  return reply;
}

export function report(error) {
  const lost = error instanceof TypeError ? "The server cannot be reached. Trying again…" : null;
  document.getElementById("trouble").textContent = lost ?? error?.message ?? "";
}

/** Runs `step` until it returns true or `signal` aborts: every two seconds, and at once after this page posts. */
export async function repeat(signal, step) {
  let failing = false;
  while (!signal.aborted) {
    const { promise: due, resolve: wake } = Promise.withResolvers();
    changes.addEventListener("change", wake, { once: true });
    try {
      const done = await step();
      if (failing) report(null);
      failing = false;
      if (done === true) return;
    } catch (error) {
      if (signal.aborted) return;
      failing = true;
      report(error);
      if (error.status === 401 || error.status === 404) return;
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
    for await (const event of events(id, cursor, signal)) {
      if (!event.type) continue;
      cursor = event.cursor;
      over = event.type === "end" && ["completed", "cancelled"].includes(event.status);
      hear(event);
    }
    return over;
  });
}
