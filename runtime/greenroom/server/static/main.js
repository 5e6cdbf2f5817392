// Takes the key, and shows the view that the fragment names.

import { get, repeat, report, useKey } from "./api.js";
import { chatView } from "./chat.js";
import { form, h } from "./dom.js";
import { graphView } from "./graph.js";
import { inboxView } from "./inbox.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";

const VIEWS = new Map(Object.entries({ runs: runsView, inbox: inboxView, chat: chatView, graph: graphView }));
const main = document.querySelector("main");
let leaving = new AbortController();

function signIn() {
  const key = h("input", { type: "password", required: true, autocomplete: "off" });
  async function submit() {
    useKey(key.value.trim());
    await get("root");
    await route();
  }
  return form(
    "form.card.padded.sign-in",
    submit,
    h("h1", {}, "Sign in"),
    h("p.muted", {}, "Open the link that the server printed, or paste a key."),
    h("label", {}, "API key", key),
    h("button.primary", {}, "Sign in"),
  );
}

async function route() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  report(null);
  try {
    if (location.hash.startsWith("#token=")) {
      useKey(decodeURIComponent(location.hash.slice("#token=".length)));
      history.replaceState(null, "", "#/runs");
    }
    const [, name = "runs", id] = location.hash.split("/").map(decodeURIComponent);
    const root = await get("root");
    if (signal.aborted) return;
    document.getElementById("tenant").textContent = [root.name, root.tenant].filter(Boolean).join(" · ");
    for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
    const view = name === "runs" && id ? runView : (VIEWS.get(name) ?? runsView);
    main.replaceChildren(...view({ root, id, signal }));
    (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
    repeat(signal, async () => {
      if (document.hidden) return;
      const { length } = await get("inbox", { limit: 100 });
      document.getElementById("waiting").textContent = length > 99 ? "99+" : length || "";
    });
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return main.replaceChildren(signIn());
    main.replaceChildren(h("p.problem", { role: "alert" }, error.message), h("button", { onclick: route }, "Try again"));
  }
}

addEventListener("hashchange", route);
route();
