// The workers that serve the store, and the schedules that start runs.

import { get, repeat } from "./api.js";
import { badge, count, h, reconcile, runLink, table, when } from "./dom.js";
import { runsLink } from "./runs.js";

const cells = (...contents) => h("tr", {}, contents.map((content) => h("td", {}, content)));

function listing(title, columns) {
  const [rows, note] = [h("tbody"), h("p.empty")];
  const card = h("div.card.scrolls", {}, table(columns, rows), note);
  return { rows, note, view: [h("h1", {}, title), card] };
}

function workerRow({ name, roots, version, running, max_runs, draining }) {
  const state = h("span.badge", { "data-status": draining ? "paused" : "completed" }, draining ? "draining" : "working");
  const load = [h("meter", { value: running, max: max_runs, "aria-label": "Load" }), ` ${count(running)} of ${count(max_runs)}`];
  const served = roots.flatMap((root) => [", ", runsLink({ root }, root)]).slice(1);
  return cells(h("span.id", {}, name), state, served, version ?? "–", load);
}

export function workersView({ signal }) {
  const { rows, note, view } = listing("Workers", ["Worker", "State", "Roots", "Version", "Runs at work"]);
  repeat(signal, async () => {
    try {
      const workers = await get("workers");
      reconcile(rows, workers, JSON.stringify, workerRow);
      note.textContent = workers.length ? "" : "No worker is alive, so queued runs wait. Start one with “greenroom worker”.";
    } catch (error) {
      if (error.status !== 403) throw error;
      note.textContent = error.message;
      return true;
    }
  });
  return view;
}

function scheduleRow({ name, root, cron, tz, next_at, latest }) {
  const last = latest ? [badge(latest.status), " ", runLink(latest.run_id)] : "None yet";
  return cells(runsLink({ root, text: `${name}@` }, name), root, [h("span.code", {}, cron), ` ${tz}`], when(next_at), last);
}

export function schedulesView({ signal }) {
  const { rows, note, view } = listing("Schedules", ["Schedule", "Root", "When", "Next run", "Latest run"]);
  repeat(signal, async () => {
    const schedules = await get("schedules");
    reconcile(rows, schedules, JSON.stringify, scheduleRow);
    note.textContent = schedules.length ? "" : "This server has no schedules. Give its Runner some with schedules=[…].";
  });
  return view;
}
