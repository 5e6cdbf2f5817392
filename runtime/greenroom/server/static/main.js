// The shell: it takes the key, and shows the view that the fragment names, as in `#/runs/ID?step=ADDRESS`.

import { get, getPage, hasKey, onRefused, repeat, report, useKey } from "./api.js";
import { chatView } from "./chat.js";
import { count, form, h, query } from "./dom.js";
import { graphView } from "./graph.js";
import { inboxView } from "./inbox.js";
import { jobsView } from "./jobs.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";
import { schedulesView, workersView } from "./workers.js";

const VIEWS = new Map([
  ["runs", (place) => (place.id ? runView(place) : runsView(place))],
  ["inbox", inboxView],
  ["chat", chatView],
  ["jobs", jobsView],
  ["graph", graphView],
  ["workers", workersView],
  ["schedules", schedulesView],
]);
const THEME = "greenroom:theme";
const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
let leaving = new AbortController();

/** Stops the present view, and gives the signal that will stop the next. */
function leave() {
  leaving.abort();
  leaving = new AbortController();
  report(null);
  return leaving.signal;
}

function show(...children) {
  main.replaceChildren(...children);
  document.title = [main.querySelector("h1")?.textContent, "Greenroom"].filter(Boolean).join(" · ");
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

/** The address stays as it is, so signing in leads back to the same place. */
function signOut(reason = "Open the link that the server printed, or paste a key.") {
  leave();
  useKey("");
  document.body.classList.add("signed-out");
  const key = h("input", { type: "password", required: true, autocomplete: "off", autofocus: true });
  async function signIn() {
    useKey(key.value);
    await get("root").catch((error) => {
      useKey("");
      throw error.status === 401 ? new Error("The server does not know this key. Check that you copied all of it.") : error;
    });
    await route();
  }
  const parts = [h("h1", {}, "Sign in"), h("p.muted", {}, reason), h("label", {}, "API key", key)];
  show(form("form.card.padded.sign-in", signIn, parts, h("button.primary", {}, "Sign in")));
}

async function route() {
  const signal = leave();
  try {
    if (location.hash.startsWith("#token=")) {
      useKey(decodeURIComponent(location.hash.slice("#token=".length)));
      history.replaceState(null, "", "#/runs");
    }
    if (!hasKey()) return signOut();
    document.body.classList.remove("signed-out");
    const [, asked, id] = location.hash.split("?")[0].split("/").map(decodeURIComponent);
    const name = VIEWS.has(asked) ? asked : "runs";
    const root = await get("root");
    if (signal.aborted) return;
    byId("tenant").textContent = root.tenant;
    for (const link of document.querySelectorAll("header nav a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
    show(...VIEWS.get(name)({ root, id, query: query(), signal }));
    scrollTo(0, 0);
    repeat(signal, async () => {
      const { total } = await getPage("inbox", { limit: 1 });
      byId("waiting").textContent = total ? count(total) : "";
    });
  } catch (error) {
    if (signal.aborted) return;
    const again = h("button", { onclick: route, autofocus: true }, "Try again");
    show(h("div.card.padded.sign-in", {}, h("p.problem", { role: "alert" }, error.message), again));
  }
}

function useTheme(scheme) {
  localStorage.setItem(THEME, scheme);
  document.documentElement.style.colorScheme = byId("theme").value = scheme;
}

function focusSearch(event) {
  const search = main.querySelector("[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  search.focus();
}

onRefused(() => {
  if (!document.body.matches(".signed-out")) signOut("The server no longer accepts your key. Open the link that it printed, or paste a new key.");
});
byId("sign-out").addEventListener("click", () => signOut());
byId("skip").addEventListener("click", () => main.focus());
byId("theme").addEventListener("change", (event) => useTheme(event.target.value));
addEventListener("keydown", focusSearch);
addEventListener("hashchange", route);
useTheme(localStorage.getItem(THEME) ?? "light dark");
route();
