// Jobs: their progress, one job's scores, failures and rows, a row's samples side by side, and two jobs compared.

import { get, getPage, repeat, runPath } from "./api.js";
import { markdown, typed } from "./content.js";
import { badge, count, dollars, duration, h, plural, reconcile, runLink, table, tokens, withQuery } from "./dom.js";
import { choiceBox, filters, pager, searchBox } from "./lists.js";
import { differencesTable, figure, scoresTable, signed, toneOf } from "./scores.js";

const STATUSES = ["completed", "failed", "cancelled", "paused", "waiting", "running", "queued"];
const SETTLED = STATUSES.slice(0, 4);
const TONES = { finished: "completed", halted: "failed" };
const [JOBS, ROWS, CAUSES] = [12, 50, 10];
const jobPath = (id) => `jobs/${encodeURIComponent(id)}`;
const jobLink = (id, parameters = {}) => withQuery(`#/${jobPath(id)}`, parameters);
const sum = (counts, statuses) => statuses.reduce((total, status) => total + (counts[status] ?? 0), 0);
const stateBadge = (state) => h("span.badge", { "data-status": TONES[state] ?? state }, state);
const section = (title, ...children) => h("section.card.sheet", { "aria-label": title }, h("h2", {}, title), ...children);
const figures = (pairs) =>
  h(
    "dl.figures",
    {},
    pairs.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
const scrolling = (child) => h("div.scrolls", { tabindex: 0 }, child);
const crumbs = (...links) =>
  h(
    "p.muted",
    {},
    [["Jobs", "#/jobs"], ...links].flatMap(([label, href]) => [h("a", { href }, label), " / "]),
  );

/** Like `repeat`, but it reads only when the job has moved or is running, and rests longer the longer that takes. */
function whileMoving(signal, id, step) {
  let [seen, restUntil] = [null, 0];
  repeat(signal, async () => {
    const [summary] = await get("jobs", { job: id, limit: 1 });
    const [now, began] = [JSON.stringify(summary ?? ""), performance.now()];
    if ((now === seen && summary?.state !== "running") || began < restUntil) return;
    await step();
    [seen, restUntil] = [now, began + 10 * (performance.now() - began)];
  });
}

function progress({ counts, total, to_score, reason }) {
  const present = STATUSES.filter((status) => counts[status]);
  const unread = (total ?? 0) - sum(counts, STATUSES);
  const parts = [...present.map((status) => [status, counts[status]]), ...(unread > 0 ? [["queued", unread]] : [])].map(
    ([status, size]) => {
      const part = h("span", { "data-status": status });
      part.style.flexGrow = size;
      return part;
    },
  );
  const words = [...present.map((status) => `${count(counts[status])} ${status}`), to_score && `${count(to_score)} to score`];
  return [
    h("div.progress", {}, parts),
    h("span.muted.counts", {}, words.filter(Boolean).join(" · ")),
    reason && h("p.problem", {}, reason),
  ];
}

function rate(perSecond) {
  const [size, unit] = perSecond >= 1 ? [1, "s"] : perSecond >= 1 / 60 ? [60, "min"] : [3600, "h"];
  return perSecond ? `${(size * perSecond).toLocaleString([], { maximumSignificantDigits: 3 })}/${unit}` : "–";
}

function stats({ summary, report, per_second, seconds_left }, more = {}) {
  const done = `${count(sum(summary.counts, SETTLED))} ${summary.total == null ? "so far" : `of ${count(summary.total)}`}`;
  const named = {
    Samples: done,
    Rate: rate(per_second),
    "Time left": seconds_left == null ? "–" : duration(seconds_left),
    Cost: dollars(report.usage.cost),
    ...more,
  };
  return figures(Object.entries(named));
}

function jobCard(first, signal) {
  const [state, body, id] = [h("span", {}, stateBadge(first.state)), h("div.tally", {}, progress(first)), first.job_id];
  const title = h("div.title", {}, h("h2", {}, h("a", { href: jobLink(id) }, id)), state);
  const element = h("article.card.padded", { "aria-label": id }, title, body);
  whileMoving(signal, id, async () => {
    const detail = await get(jobPath(id));
    const [name, score] = Object.entries(detail.report.scores)[0] ?? [];
    state.replaceChildren(stateBadge(detail.summary.state));
    body.replaceChildren(h("div.tally", {}, progress(detail.summary), stats(detail, name && { [name]: figure(score.mean) })));
  });
  return element;
}

function listView(signal) {
  const [list, pages] = [h("div"), pager("before")];
  const search = filters(signal, [searchBox("Search jobs")], "before", ({ text, before }, showing) => {
    const [cards, empty] = [h("div.cards"), h("p.empty")];
    list.replaceChildren(cards, empty);
    repeat(showing, async () => {
      const page = await getPage("jobs", { text, before, limit: JOBS });
      if (showing.aborted) return;
      // A scorer's runs are a job of their own, which only a search shows.
      const jobs = page.items.filter((job) => text || !job.job_id.endsWith(".scores") || job.total != null);
      reconcile(
        cards,
        jobs,
        (job) => job.job_id,
        (job) => jobCard(job, showing),
      );
      empty.textContent = page.items.length
        ? ""
        : text
          ? "Nothing matches."
          : "No jobs yet. Start one with greenroom job, or with runner.map.";
      pages.update(page.next);
    });
  });
  return [h("h1", {}, "Jobs"), search, list, pages];
}

function sampleMark({ status, scores, error }) {
  const values = Object.values(scores);
  const title = [status, ...Object.entries(scores).map(([name, value]) => `${name} ${figure(value)}`), error?.message]
    .filter(Boolean)
    .join(" · ");
  const tone = values.length && Number(values[0]) === 0 ? "level" : status;
  return h(
    "span.badge",
    { "data-status": tone, title },
    values.length ? figure(values[0]) : error && status === "completed" ? "unscored" : status,
  );
}

function rowsOf(id, { text, status, cause, after }, signal, pages) {
  const [body, total] = [h("tbody"), h("p.muted")];
  const row = ({ key, samples }) =>
    h(
      "tr",
      {},
      h("td", {}, h("a", { href: jobLink(id, { row: key }) }, key)),
      h("td", {}, h("div.marks", {}, samples.map(sampleMark))),
      h("td.why", {}, h("span.line", {}, samples.find((sample) => sample.error)?.error.message)),
    );
  whileMoving(signal, id, async () => {
    const page = await getPage(`${jobPath(id)}/rows`, { text, status, cause, after, limit: ROWS });
    if (signal.aborted) return;
    reconcile(body, page.items, JSON.stringify, row);
    const every = h("a", { href: jobLink(id) }, "Show every row");
    const [score] = page.items.flatMap(({ samples }) => samples.flatMap((sample) => Object.keys(sample.scores)));
    const words = `${plural(page.total, "row")}${cause ? ` with the failure “${cause}”` : ""}${score ? `, showing the score “${score}”` : ""}. `;
    total.replaceChildren(words, cause ? every : "");
    pages.update(page.next);
  });
  return [total, scrolling(table(["Row", "Samples", "Error"], body))];
}

function causeItem(id, { cause, samples, example, in_scorer }) {
  const link = h("a", { href: jobLink(id, { cause }) }, cause);
  const like = example !== cause && h("small.muted.line", { title: example }, `Such as: ${example}`);
  return h(
    "li",
    {},
    h("span.badge", { "data-status": in_scorer ? "paused" : "failed" }, count(samples)),
    h("div", {}, link, like),
  );
}

function compareWith(id) {
  const known = h("datalist", { id: "known-jobs" });
  async function onfocus() {
    const jobs = (await get("jobs")).filter(({ job_id }) => job_id !== id);
    known.replaceChildren(...jobs.map(({ job_id }) => h("option", { value: job_id })));
  }
  const other = h("input", { list: known.id, required: true, "aria-label": "Compare with", placeholder: "Another job", onfocus });
  function onsubmit(event) {
    event.preventDefault();
    location.hash = jobLink(id, { with: other.value });
  }
  return h("form.actions", { onsubmit }, other, known, h("button", {}, "Compare"));
}

function jobView(id, signal) {
  const [state, head, scores, causes, rows, pages] = [
    h("span"),
    h("div.card.padded"),
    h("div"),
    h("ul.causes"),
    h("div.samples"),
    pager("after"),
  ];
  const [scored, failures] = [section("Scores", scrolling(scores)), section("Failures", causes)];
  const inbox = h("a.button", { href: withQuery("#/inbox", { job: id }), hidden: true }, "Answer in the inbox");
  scored.hidden = failures.hidden = true;
  whileMoving(signal, id, async () => {
    const [detail, found] = await Promise.all([get(jobPath(id)), get(`${jobPath(id)}/failures`)]);
    const { summary, report, intervals } = detail;
    const more = {
      Tokens: tokens(report.usage),
      ...(report.scoring_usage.model_calls && { "Cost to score": dollars(report.scoring_usage.cost) }),
    };
    state.replaceChildren(stateBadge(summary.state));
    head.replaceChildren(h("div.tally", {}, stats(detail, more), progress(summary)));
    scores.replaceChildren(scoresTable(report.scores, intervals));
    const rest = found.slice(CAUSES).reduce((total, each) => total + each.samples, 0);
    const others = () =>
      h("li.muted", {}, `${plural(rest, "more sample")} failed for ${plural(found.length - CAUSES, "other cause")}.`);
    reconcile(causes, [...found.slice(0, CAUSES), ...(rest ? [rest] : [])], JSON.stringify, (each) =>
      each === rest ? others() : causeItem(id, each),
    );
    [scored.hidden, failures.hidden, inbox.hidden] = [!Object.keys(report.scores).length, !found.length, !summary.counts.paused];
  });
  const controls = [searchBox("Search keys"), choiceBox("status", "Status", "Every status", STATUSES)];
  const search = filters(signal, controls, "after", (chosen, showing) =>
    rows.replaceChildren(...rowsOf(id, chosen, showing, pages)),
  );
  const runs = h("a.button", { href: withQuery("#/runs", { job: id }) }, "Its runs");
  const title = h("div.title", {}, h("h1", {}, id), state, h("span.spacer"), inbox, runs, compareWith(id));
  return [h("div", {}, crumbs(), title), head, scored, failures, section("Rows", search, rows), pages];
}

function sampleCard({ sample, run_id, status, scores, error }, turn) {
  const { output, lines = [], run } = turn ?? {};
  const reply = lines.findLast((line) => line.text === output);
  const calls = lines
    .filter((line) => line.type === "call")
    .map((line) => h("span.badge", { "data-status": line.status }, line.name));
  return h(
    "article.card.padded",
    {},
    h("div.title", {}, h("h2", {}, `Sample ${sample}`), badge(run_id ? status : "refused")),
    Object.keys(scores).length > 0 && figures(Object.entries(scores).map(([name, value]) => [name, figure(value)])),
    calls.length > 0 && h("div.marks", {}, calls),
    status === "completed" && h("div.output", {}, reply ? markdown(reply.markdown, reply.text) : typed(output)),
    error && h("p.problem", {}, status === "completed" ? `The scorer failed: ${error.message}` : error.message),
    run &&
      h(
        "small.muted",
        {},
        runLink(run_id),
        ` · ${tokens(run.usage)} tokens`,
        run.usage.cost != null && ` · ${dollars(run.usage.cost)}`,
      ),
  );
}

/** With two jobs, each has a line of samples. */
function rowView(ids, key, signal) {
  const parts = ids.map((id) => {
    const part = h("section.tally", { "aria-label": id });
    let shown;
    whileMoving(signal, id, async () => {
      const [{ samples = [] } = {}] = await get(`${jobPath(id)}/rows`, { key });
      const turns = await Promise.all(samples.map(({ run_id }) => run_id && get(`${runPath(run_id)}/turn`)));
      const latest = JSON.stringify([samples, turns]);
      if (latest === shown) return;
      shown = latest;
      const first = turns.find(Boolean);
      const cards = h(
        "div.beside",
        {},
        samples.map((sample, at) => sampleCard(sample, turns[at])),
      );
      const input = first && h("div.card.padded", {}, h("h3", {}, "Input"), h("div.output", {}, typed(first.input)));
      const heading = ids.length > 1 && h("h2", {}, h("a", { href: jobLink(id) }, id));
      part.replaceChildren(
        ...[heading, input, samples.length ? cards : h("p.empty", {}, `${id} has no such row.`)].filter(Boolean),
      );
    });
    return part;
  });
  const [a, b] = ids;
  return [
    h(
      "div",
      {},
      crumbs([a, jobLink(a)], ...(b ? [[`compared with ${b}`, jobLink(a, { with: b })]] : [])),
      h("h1", {}, `Row ${key}`),
    ),
    ...parts,
  ];
}

function changedRows({ a, b, rows }, name, after, pages) {
  const paired = rows.filter((row) => Object.hasOwn(row.a, name) && Object.hasOwn(row.b, name));
  const changed = paired
    .map((row) => ({ ...row, change: row.b[name] - row.a[name] }))
    .filter(({ change }) => Math.abs(change) > 1e-12);
  changed.sort((one, other) => one.change - other.change);
  const lines = changed.slice(after, after + ROWS).map((row) =>
    h(
      "tr",
      { "data-status": toneOf(row.change) },
      h("td", {}, h("a", { href: jobLink(a, { with: b, row: row.key }) }, row.key)),
      [row.a, row.b].map((scores) => h("td.number", {}, figure(scores[name]))),
      h("td.number.change", {}, signed(row.change)),
    ),
  );
  pages.update(after + ROWS < changed.length && { after: after + ROWS });
  const note = `${name} differs in ${count(changed.length)} of ${plural(paired.length, "row")}. The largest fall comes first.`;
  return [h("p.muted", {}, note), scrolling(table(["Row", `${a}#`, `${b}#`, "Difference#"], h("tbody", {}, lines)))];
}

function comparisonView(a, b, signal) {
  const [body, pages] = [h("div.tally"), pager("after")];
  repeat(signal, async () => {
    const comparison = await get(`${jobPath(a)}/compare/${encodeURIComponent(b)}`).catch((error) => {
      if (![404, 422].includes(error.status)) throw error;
      body.replaceChildren(h("p.problem", { role: "alert" }, error.message));
    });
    if (!comparison) return true;
    const [names, rows] = [Object.keys(comparison.scores), h("div.samples")];
    const pick = choiceBox("score", "Score", names[0], names.slice(1));
    const show = ({ score, after }) =>
      rows.replaceChildren(...changedRows(comparison, names.includes(score) ? score : names[0], Number(after) || 0, pages));
    const choice = Object.assign(filters(signal, [pick], "after", show), { hidden: names.length < 2 });
    body.replaceChildren(section("Scores", scrolling(differencesTable(comparison))), section("Rows that differ", choice, rows));
    return true;
  });
  const title = h(
    "div.title",
    {},
    h("h1", {}, `From ${a} to ${b}`),
    h("span.spacer"),
    h("a.button", { href: jobLink(b, { with: a }) }, "Swap"),
  );
  return [h("div", {}, crumbs([a, jobLink(a)]), title), body, pages];
}

export function jobsView({ id, query, signal }) {
  if (!id) return listView(signal);
  if (query.row) return rowView(query.with ? [id, query.with] : [id], query.row, signal);
  return query.with ? comparisonView(id, query.with, signal) : jobView(id, signal);
}
