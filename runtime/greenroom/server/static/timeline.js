// A run's steps as a tree with a timeline. Only the rows in view exist, so a long run costs no more than a short one.

import { count, duration, h, query, reconcile, remember, shown, tokens } from "./dom.js";

const ROW = 30;
const SPARE_ROWS = 10;

export const titleOf = (step) => (step.kind === "model" ? (step.agent ?? step.name) : step.name);

function gistOf(step) {
  const given = () => Object.entries(step.arguments ?? {}).map(([name, value]) => `${name}: ${shown(value)}`).join(", ");
  const calls = step.calls?.length && `→ ${step.calls.join(", ")}`;
  return step.error?.message || step.result || step.text || calls || given() || (/#(?!1$)\d+$/.exec(step.address)?.[0] ?? "");
}

function holds(step, text) {
  const parts = [step.address, step.agent, step.error?.message, step.result, step.text, JSON.stringify(step.arguments)];
  return parts.some((part) => part?.toLowerCase().includes(text));
}

/** `statusOf` may overrule what the events say of a step. `onSelect` is given the step that is chosen. */
export function timeline(steps, statusOf, onSelect) {
  const closed = new Set();
  let [listed, selected, wanted, serial] = [[], null, query().step, 0];
  const rows = h("div.rows");
  const tree = h("div.tree", { role: "tree", "aria-label": "Steps", tabindex: 0, onkeydown, onkeyup: keep, onclick: keep, onscroll: () => draw() }, rows);
  const search = h("input", { type: "search", "aria-label": "Find steps", placeholder: "Find steps", oninput: refilter });
  const failed = h("input", { type: "checkbox", onchange: refilter });
  const total = h("span.muted.total");
  let clock = () => steps.clock;

  function list() {
    const text = search.value.trim().toLowerCase();
    const all = [...steps.all.values()];
    const isFiltered = text || failed.checked;
    const visit = (step) => {
      listed.push(step);
      if (!closed.has(step)) step.children.forEach(visit);
    };
    listed = isFiltered ? all.filter((step) => (!failed.checked || step.status === "failed") && (!text || holds(step, text))) : [];
    if (!isFiltered) all.filter((step) => !step.parent).forEach(visit);
    total.textContent = isFiltered ? `${count(listed.length)} of ${count(all.length)}` : count(all.length);
    rows.style.height = `${listed.length * ROW}px`;
  }

  function refilter() {
    list();
    tree.scrollTop = 0;
    draw();
  }

  function row(step) {
    const fold = h("span.fold", { "aria-hidden": "true", onclick: () => open(step, closed.has(step)) });
    const parts = { dot: h("span.dot", { role: "img" }), kind: h("span.kind"), name: h("b"), gist: h("span.gist") };
    const [used, time, bar] = [h("span.number.used"), h("span.number"), h("span.bar")];
    const attributes = { role: "treeitem", id: `step-${++serial}`, "aria-level": step.depth + 1, onclick: () => select(step) };
    const element = h("div", attributes, h("span.what", {}, fold, Object.values(parts)), used, time, h("span.track", {}, bar));
    element.style.setProperty("--depth", step.depth);
    return Object.assign(element, { parts: { ...parts, used, time, bar } });
  }

  function fill(element, position, now) {
    const [step, { dot, kind, name, gist, used, time, bar }] = [element.key, element.parts];
    const seconds = (step.end ?? now) - step.start;
    const status = (element.dataset.status = dot.ariaLabel = dot.title = statusOf(step));
    element.ariaSelected = step === selected;
    element.ariaExpanded = step.children.length ? !closed.has(step) : null;
    element.style.top = `${position * ROW}px`;
    const about = status === "unstopped" ? "Could not be stopped, and may still take effect" : gistOf(step).slice(0, 200);
    const texts = [[kind, step.kind], [name, titleOf(step)], [gist, about], [used, step.usage ? `${tokens(step.usage)} tok` : ""], [time, duration(seconds)]];
    for (const [part, text] of texts) if (part.textContent !== text) part.textContent = text;
    bar.style.left = `${(100 * step.start) / (now || 1)}%`;
    bar.style.width = `${(100 * seconds) / (now || 1)}%`;
  }

  function draw() {
    const first = Math.max(0, Math.floor(tree.scrollTop / ROW) - SPARE_ROWS);
    const inView = listed.slice(first, first + Math.ceil(innerHeight / ROW) + 2 * SPARE_ROWS);
    reconcile(rows, inView, (step) => step, row);
    [...rows.children].forEach((element, at) => fill(element, first + at, clock()));
    tree.setAttribute("aria-activedescendant", rows.querySelector("[aria-selected=true]")?.id ?? "");
  }

  function open(step, isOpen) {
    if (isOpen) closed.delete(step);
    else closed.add(step);
    list();
    draw();
  }

  function select(step) {
    if (!step) return;
    [selected, wanted] = [step, null];
    const top = listed.indexOf(step) * ROW;
    if (top >= 0) tree.scrollTop = Math.min(top, Math.max(tree.scrollTop, top + ROW - tree.clientHeight));
    draw();
    onSelect(step);
  }

  // Not at each move, since a browser limits how often the address may change.
  function keep() {
    if (selected) remember({ step: selected.address });
  }

  function onkeydown(event) {
    const [at, page] = [listed.indexOf(selected), Math.floor(tree.clientHeight / ROW)];
    const move = (to) => select(listed[Math.max(0, Math.min(listed.length - 1, to))]);
    const action = {
      ArrowDown: () => move(at + 1),
      ArrowUp: () => move(at - 1),
      PageDown: () => move(at + page),
      PageUp: () => move(at - page),
      Home: () => move(0),
      End: () => move(Infinity),
      ArrowRight: () => (closed.has(selected) ? open(selected, true) : select(selected?.children[0])),
      ArrowLeft: () => (selected?.children.length && !closed.has(selected) ? open(selected, false) : select(selected?.parent)),
    }[event.key];
    if (!action || event.altKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  /** After new events. A tree that is scrolled to its end follows a run that is at work. */
  function update(isAtWork) {
    const follows = isAtWork && !selected && tree.scrollTop + tree.clientHeight >= tree.scrollHeight - ROW;
    clock = isAtWork ? () => steps.now : () => steps.clock;
    list();
    if (follows) tree.scrollTop = tree.scrollHeight;
    draw();
    select(steps.all.get(wanted));
  }

  const tools = h("div.title", {}, h("h2", {}, "Steps"), total, h("span.spacer"), h("label.check", {}, failed, "Failed only"), search);
  const show = (address) => (steps.all.has(address) ? select(steps.all.get(address)) : (wanted = address));
  return { element: h("section.card.steps", {}, tools, tree), update, show };
}
