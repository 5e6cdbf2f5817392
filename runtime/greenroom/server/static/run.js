// One run: how it stands, what it waits for, its plan, its steps and its files.

import { follow, get, repeat, runPath } from "./api.js";
import { controls, isHold } from "./controls.js";
import { badge, count, dollars, duration, fact, h, reconcile, runLink, said, shown, tokens, when } from "./dom.js";
import { filesPanel } from "./files.js";
import { showInterrupts } from "./cards.js";
import { inspector } from "./inspector.js";
import { runsLink } from "./runs.js";
import { Steps } from "./steps.js";
import { timeline } from "./timeline.js";

const PAINT_MS = 100;
const DECIDED = { approve: "Approved", reject: "Rejected", value: "Answered", retry: "Ran again", completed: "Took effect", expired: "Expired" };

const stat = (title, ...value) => h("div", {}, h("dt", {}, title), h("dd", {}, ...value));
const show = (parent, items, build) => reconcile(parent, items, JSON.stringify, build);

/** A titled list, which is hidden while it is empty. */
function panel(title) {
  const list = h("ul");
  return { element: h("section.card.padded.panel", { "aria-label": title }, h("h3", {}, title), list), list };
}

function originOf(run) {
  const parts = [
    [runsLink({ root: run.root }, run.root)],
    [`started ${when(run.created_at)}`],
    run.session && ["session ", runsLink({ session: run.session }, run.session)],
    run.job && ["job ", runsLink({ job: run.job }, run.job)],
    run.parent && ["child of ", runLink(run.parent)],
    run.forked_from && ["forked from ", runLink(run.forked_from[0])],
  ];
  return h("p.muted", {}, parts.filter(Boolean).flatMap((part) => [" · ", ...part]).slice(1));
}

function usageOf(usage) {
  const figures = { "Model calls": count(usage.model_calls), "Tool calls": count(usage.tool_calls), Tokens: tokens(usage), Cost: dollars(usage.cost) };
  return Object.entries(figures).map(([title, value]) => stat(title, value));
}

function waitItem(wait, send) {
  const { name, until, address, setAside } = wait;
  const children = (wait.children ?? []).flatMap((id) => [", ", runLink(id)]).slice(1);
  const what = name ? ["The message ", h("b", {}, name)] : children.length ? ["The end of ", ...children] : ["A timer"];
  const refused = setAside && h("small.problem", {}, `The last one did not fit: ${setAside}`);
  const button = name && h("button", { onclick: () => send(wait) }, "Send it");
  return h("li", {}, h("div", {}, h("p", {}, what, until && `, until ${when(until)}`), h("small.id.muted", {}, address), refused), button);
}

function decisionItem({ interrupt, kind, by, reason, value, arguments: edited }) {
  const about = interrupt.info?.tool ?? (typeof interrupt.info === "string" ? interrupt.info : interrupt.address);
  const detail = reason || (edited ?? value);
  const text = h("p", {}, h("b", {}, DECIDED[kind] ?? kind), by && ` by ${by}`, `: ${about}`);
  return h("li", {}, h("div", {}, text, detail != null && h("pre.muted", {}, shown(detail))));
}

const todoItem = ({ text, status }) => h("li.todo", { "data-todo": status }, h("span", { role: "img", "aria-label": status.replace("_", " ") }), text);
const childItem = (child) => h("li", {}, h("div", {}, runLink(child.run_id), h("small.muted", {}, `${child.root} · ${tokens(child.usage)} tokens · ${dollars(child.usage.cost)}`)), badge(child.status));

export function runView({ id, query, signal }) {
  const [status, origin, time, usage] = [h("span", { role: "status" }), h("div"), h("span"), h("div")];
  const [warning, ends, asking] = [h("p.warning", { role: "alert" }), h("div.ends"), h("div.cards")];
  const [waits, plan, children, decisions] = ["Waiting for", "Plan", "Children", "Decisions"].map(panel);
  const [steps, actions, files] = [new Steps(), controls(id), filesPanel(id)];
  let [run, seen, isStale, filesSeen] = [null, 0, false, null];

  function statusOf(step) {
    if (run?.unstopped.includes(step.address)) return "unstopped";
    return run?.status === "waiting" && ["running", "paused"].includes(step.status) ? "waiting" : step.status;
  }

  const details = inspector(id, statusOf, actions.fork);
  const tree = timeline(steps, statusOf, details.show);

  function paintSteps() {
    const isAtWork = run?.status === "running";
    if (!isStale && !isAtWork) return;
    isStale = false;
    time.textContent = duration(isAtWork ? steps.now : steps.clock);
    tree.update(isAtWork);
    details.show();
    show(plan.list, (steps.plan?.todos ?? []).map((todo, at) => ({ ...todo, at })), todoItem);
    const open = (run?.waits ?? []).map((wait) => ({ ...wait, setAside: steps.all.get(wait.address)?.setAside }));
    show(waits.list, open, (wait) => waitItem(wait, actions.message));
  }

  function paintRun() {
    status.replaceChildren(badge(run.status));
    if (!origin.firstChild) origin.append(originOf(run));
    usage.replaceChildren(...usageOf(run.usage));
    warning.textContent = run.unstopped.length ? `This could not be stopped, and may still take effect: ${run.unstopped.join(", ")}` : "";
    const known = Object.entries({ Input: run.input, Output: run.output, Error: run.error?.message }).filter(([, value]) => value != null);
    show(ends, known, ([title, value]) => fact(title, said(value)));
    showInterrupts(asking, run.interrupts.filter((each) => !isHold(each)));
    show(children.list, run.children ?? [], childItem);
    show(decisions.list, run.decisions, decisionItem);
    actions.update(run);
    isStale = true;
  }

  repeat(signal, async () => {
    const [before, latest] = [run, await get(runPath(id))];
    if (signal.aborted) return;
    run = latest;
    if (JSON.stringify(before) !== JSON.stringify(run)) paintRun();
    if (run.error?.address && !before && !query.step) tree.show(run.error.address);
    // Files change only while the run moves.
    const version = `${run.status} ${run.updated_at} ${seen}`;
    if (filesSeen !== version) await files.refresh();
    filesSeen = version;
    return ["completed", "cancelled"].includes(run.status);
  });
  follow(id, signal, (event) => {
    steps.add(event);
    [seen, isStale] = [event.cursor, true];
  });
  const painting = setInterval(paintSteps, PAINT_MS);
  signal.addEventListener("abort", () => clearInterval(painting));

  return [
    h("div.heading", {}, h("div.title", {}, h("h1", {}, `Run ${id}`), status, h("span.spacer"), actions.element), origin),
    warning,
    h("dl.card.stats", {}, stat("Time at work", time), usage),
    h("div.panels", {}, ends, [waits, plan, children, decisions].map((each) => each.element)),
    asking,
    h("div.work", {}, tree.element, details.element),
    files.element,
  ];
}
