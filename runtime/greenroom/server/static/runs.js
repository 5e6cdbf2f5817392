// Jobs with their progress, and runs, newest first.

import { get, repeat } from "./api.js";
import { badge, h, reconcile, runLink, tokens, when } from "./dom.js";

const STATUSES = ["completed", "running", "waiting", "paused", "failed", "cancelled", "queued"];
const PAGE = 50;

function jobCard({ job_id, counts }) {
  const present = STATUSES.filter((status) => counts[status]);
  const parts = present.map((status) => {
    const part = h("span", { "data-status": status });
    part.style.flexGrow = counts[status];
    return part;
  });
  return h(
    "div.card.padded",
    {},
    h("h2", {}, `Job ${job_id}`),
    h("div.progress", {}, parts),
    h("span.muted", {}, present.map((status) => `${counts[status].toLocaleString()} ${status}`).join(" · ")),
  );
}

function runRow(run) {
  const cells = [runLink(run.run_id), badge(run.status), run.session ?? "–", when(run.created_at)];
  const counts = [run.usage.model_calls, run.usage.tool_calls, tokens(run.usage)];
  return h("tr", {}, cells.map((cell) => h("td", {}, cell)), counts.map((cell) => h("td.number", {}, cell)));
}

export function runsView({ signal }) {
  const [jobs, rows, pages] = [h("div.jobs"), h("tbody"), []];
  const turn = (move) => () => {
    move();
    load();
  };
  const status = h(
    "select",
    { "aria-label": "Status", onchange: turn(() => pages.splice(0)) },
    h("option", { value: "" }, "Every status"),
    STATUSES.map((each) => h("option", {}, each)),
  );
  const newer = h("button", { hidden: true, onclick: turn(() => pages.pop()) }, "Newer");
  const older = h("button", { hidden: true, onclick: turn(() => pages.push(runs.at(-1).run_id)) }, "Older");
  const empty = h("p.empty", { hidden: true }, "No runs here. ", h("a", { href: "#/chat" }, "Start one"));
  let runs = [];
  let latest = 0;

  async function load() {
    const mine = ++latest;
    const query = { status: status.value, limit: PAGE, before: pages.at(-1) };
    const [found, jobList] = await Promise.all([get("runs", query), get("jobs")]);
    if (mine !== latest) return;
    runs = found;
    reconcile(rows, runs, JSON.stringify, runRow);
    reconcile(jobs, jobList, JSON.stringify, jobCard);
    [empty.hidden, newer.hidden, older.hidden] = [runs.length > 0, !pages.length, runs.length < PAGE];
  }

  repeat(signal, load);
  const head = h(
    "tr",
    {},
    ["Run", "Status", "Session", "Started"].map((title) => h("th", {}, title)),
    ["Model calls", "Tool calls", "Tokens"].map((title) => h("th.number", {}, title)),
  );
  return [
    h("div.title", {}, h("h1", {}, "Runs"), h("span.spacer"), status),
    jobs,
    h("div.card.scrolls", {}, h("table", {}, h("thead", {}, head), rows), empty),
    h("div.actions", {}, newer, older),
  ];
}
