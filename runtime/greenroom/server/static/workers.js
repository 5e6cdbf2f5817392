// The workers that serve the store, and the schedules that start runs.

import { get, repeat } from "./api.js";
import { badge, count, h, reconcile, runLink, table, when } from "./dom.js";
import { hasEnded, runsLink } from "./runs.js";

// A run begins a moment after its tick.
const STARTING_SECONDS = 2;

/** `rowOf` gives an item's cells. On a phone they are stacked, each beside its title. */
function listing(title, columns, rowOf) {
  const [rows, note] = [h("tbody"), h("p.empty")];
  const row = (item) => h("tr", {}, rowOf(item).map((cell, at) => h("td", { "data-title": columns[at] }, cell)));
  function show(items, ifNone) {
    reconcile(rows, items, JSON.stringify, row);
    note.textContent = items.length ? "" : ifNone;
  }
  return { show, view: [h("h1", {}, title), h("div.card.scrolls.stacks", {}, table(columns, rows), note)] };
}

function workerRow({ name, roots, version, running, max_runs, draining }) {
  const state = h("span.badge", { "data-status": draining ? "paused" : "completed" }, draining ? "draining" : "working");
  const load = [h("meter", { value: running, max: max_runs, "aria-label": "Load" }), ` ${count(running)} of ${count(max_runs)}`];
  const served = roots.flatMap((root) => [", ", runsLink({ root }, root)]).slice(1);
  return [h("span.id", {}, name), state, served, version ?? "–", load];
}

export function workersView({ signal }) {
  const { show, view } = listing("Workers", ["Worker", "State", "Roots", "Version", "Runs at work"], workerRow);
  repeat(signal, async () => {
    try {
      show(await get("workers"), "No worker is alive, so queued runs wait. Start one with “greenroom worker”.");
    } catch (error) {
      if (error.status !== 403) throw error;
      show([], error.message);
      return true;
    }
  });
  return view;
}

function scheduleRow({ name, root, cron, tz, next_at, latest }) {
  const last = latest ? [badge(latest.status), " ", runLink(latest.run_id)] : "None yet";
  return [runsLink({ root, text: `${name}@` }, name), root, [h("span.code", {}, cron), ` ${tz}`], when(next_at), last];
}

export function schedulesView({ signal }) {
  const { show, view } = listing("Schedules", ["Schedule", "Root", "When", "Next run", "Latest run"], scheduleRow);
  let schedules;
  const hasMoved = ({ next_at, latest }) => next_at < Date.now() / 1000 - STARTING_SECONDS || (latest && !hasEnded(latest));
  repeat(signal, async () => {
    // Finding the latest runs is a search, so it waits for something to have happened.
    if (schedules && !schedules.some(hasMoved)) return;
    schedules = await get("schedules");
    show(schedules, "This server has no schedules. Give its Runner some with schedules=[…].");
  });
  return view;
}
