// Runs, newest first. The search, the filters and the page are kept in the URL.

import { getPage, repeat, runPath } from "./api.js";
import { badge, dollars, duration, h, plural, query, reconcile, remember, table, tokens, when, withQuery } from "./dom.js";

const STATUSES = ["queued", "running", "waiting", "paused", "completed", "failed", "cancelled"];
const PERIODS = { hour: 3600, day: 86400, week: 7 * 86400, month: 30 * 86400 };
const PAGE = 50;
const TYPING_MS = 300;

export const runsLink = (filters, text) => h("a", { href: withQuery("#/runs", filters) }, text);
export const hasEnded = (run) => ["completed", "failed", "cancelled"].includes(run.status);

const runOf = (element) => element.closest("[data-run]")?.dataset.run;

function runRow(run) {
  const groups = ["session", "job"].filter((name) => run[name]).flatMap((name) => [" · ", runsLink({ [name]: run[name] }, `${name} ${run[name]}`)]);
  const asked = h("a.line", { href: `#/${runPath(run.run_id)}`, title: run.asked }, run.asked || "No input");
  return h(
    "tr",
    { "data-run": run.run_id },
    h("td.asked", {}, asked, h("small.line.muted", {}, h("span.id", {}, run.run_id), ` · ${run.root}`, groups)),
    h("td.ended", {}, h("span.line", { title: run.outcome }, badge(run.status), " ", run.outcome)),
    h("td.muted", {}, when(run.created_at)),
    h("td.number.muted", {}, hasEnded(run) && duration(run.updated_at - run.created_at)),
    h("td.number.used", {}, tokens(run.usage)),
    h("td.number", {}, dollars(run.usage.cost)),
  );
}

/** The URL has a moment in UTC, and its control has the local time. */
function localTime(moment) {
  const date = new Date(moment);
  return isNaN(date) ? "" : new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

function filterBar(roots, given, changed) {
  const control = (tag, name, label, attributes, ...options) => h(tag, { name, "aria-label": label, ...attributes }, ...options);
  const input = (name, label, attributes) => control("input", name, label, { placeholder: label, value: given[name], ...attributes });
  const select = (name, label, choices) =>
    control("select", name, label, {}, choices.map(([value, text = value]) => h("option", { value, selected: value === given[name] }, text)));
  const moment = (name, label) => h("label", {}, label, input(name, label, { type: "datetime-local", value: localTime(given[name]) }));
  const between = h("span.between", {}, moment("since", "From"), moment("until", "To"));
  const periods = Object.keys(PERIODS).map((period) => [period, `Past ${period}`]);
  given = { ...given, time: given.since || given.until ? "between" : given.time };
  between.hidden = given.time !== "between";

  let typing;
  function apply(event) {
    event?.preventDefault();
    clearTimeout(typing);
    if (!bar.isConnected) return;
    const chosen = Object.fromEntries(new FormData(bar));
    between.hidden = chosen.time !== "between";
    for (const name of ["since", "until"]) chosen[name] = !between.hidden && chosen[name] && new Date(chosen[name]).toISOString();
    changed(chosen);
  }
  function oninput({ target }) {
    clearTimeout(typing);
    typing = setTimeout(apply, target.matches("select") ? 0 : TYPING_MS);
  }
  const bar = h(
    "form.filters",
    { role: "search", oninput, onsubmit: apply },
    input("text", "Search", { type: "search", placeholder: "Search inputs, ids and sessions", maxlength: 256 }),
    select("status", "Status", [["", "Any status"], ...STATUSES.map((each) => [each])]),
    input("root", "Root", { list: "roots" }),
    h("datalist", { id: "roots" }, roots.map((value) => h("option", { value }))),
    input("session", "Session"),
    input("job", "Job"),
    select("time", "Time", [["", "Any time"], ...periods, ["between", "Between…"]]),
    between,
    // Enter submits only a form that has a button.
    h("button", { hidden: true }),
  );
  return bar;
}

export function runsView({ root, signal }) {
  const onclick = ({ target }) => history.replaceState({ ...history.state, opened: runOf(target) }, "");
  const [rows, total, empty] = [h("tbody", { onclick }), h("span.muted", { role: "status" }), h("p.empty")];
  const list = h("div.card.runs", {}, table(["Run", "Outcome", "Started", "Took#", "Tokens#", "Cost#"], rows), empty);
  const clear = h("a", { href: "#/runs" }, "Clear filters");
  const newer = h("button", { hidden: true, onclick: () => turnTo(pages().slice(0, -1)) }, "Newer");
  const older = h("button", { hidden: true, onclick: () => turnTo([...pages(), rows.lastChild.dataset.run]) }, "Older");
  let loading = new AbortController();

  // The cursors that led to this page. A link has only the last, so from there Newer goes to the first page.
  const pages = () => history.state?.pages ?? [query().before].filter(Boolean);

  function turnTo(pages, filters = {}) {
    history.replaceState({ pages }, "");
    remember({ ...filters, before: pages.at(-1) });
    if (rows.offsetTop < scrollY) scrollTo(0, 0);
    watch();
  }

  function paint({ items, total: found, more }, isFiltered) {
    const cameBackFrom = !rows.firstChild && document.activeElement.matches("main") && history.state?.opened;
    const focused = runOf(document.activeElement) ?? cameBackFrom;
    reconcile(rows, items, JSON.stringify, runRow);
    // A row that has changed is a new element.
    if (focused && !rows.contains(document.activeElement)) {
      rows.querySelector(`[data-run="${CSS.escape(focused)}"] a`)?.focus({ preventScroll: !cameBackFrom });
    }
    const counted = found === null ? `More than ${plural(PAGE, "run")}` : plural(found, "run");
    if (total.textContent !== counted) total.textContent = counted;
    const none = isFiltered ? ["No run matches. Capitals count in a search."] : ["No runs yet. ", h("a", { href: "#/chat" }, "Start one")];
    if (items.length || empty.firstChild?.data !== none[0]) empty.replaceChildren(...(items.length ? [] : none));
    [newer.hidden, older.hidden] = [!pages().length, !more];
  }

  function watch() {
    loading.abort();
    loading = new AbortController();
    const stopped = AbortSignal.any([signal, loading.signal]);
    const { text, status, root, session, job, time, since, until, before } = query();
    const isFiltered = [text, status, root, session, job, time, since, until].some(Boolean);
    clear.hidden = !isFiltered;
    list.ariaBusy = true;
    repeat(stopped, async () => {
      const from = PERIODS[time] ? new Date(Date.now() - PERIODS[time] * 1000).toISOString() : since;
      const page = await getPage("runs", { text, status, root, session, job, since: from, until, before, limit: PAGE, previews: true });
      if (stopped.aborted) return;
      paint(page, isFiltered);
      list.ariaBusy = false;
      // A search may read every run, so it is made again only while one of its results can change.
      return Boolean(text) && page.items.every(hasEnded);
    });
  }

  watch();
  return [
    h("div.title", {}, h("h1", {}, "Runs"), total, h("span.spacer"), clear),
    filterBar(root.roots, query(), (filters) => turnTo([], filters)),
    list,
    h("div.actions", {}, newer, older),
  ];
}
