// One run, as a live tree with a timeline.

import { follow, get, post, repeat, runPath } from "./api.js";
import { badge, fact, form, h, said, shown, tokens, when } from "./dom.js";
import { showInterrupts } from "./inbox.js";
import { Steps } from "./steps.js";

const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);

function factsOf(step) {
  const { usage, error } = step;
  return Object.entries({
    Arguments: step.arguments,
    Reasoning: step.reasoning,
    Reply: step.text,
    Result: step.result,
    Emitted: step.emitted.length && step.emitted,
    Tokens: usage && `${usage.input_tokens} in (${usage.cached_tokens} cached), ${usage.output_tokens} out`,
    Error: error?.traceback || error?.message,
    Address: step.address,
  }).filter(([, value]) => value);
}

function gistOf(step) {
  const given = Object.entries(step.arguments ?? {}).map(([name, value]) => `${name}: ${shown(value)}`);
  const calls = step.calls?.length && `→ ${step.calls.join(", ")}`;
  return (step.error?.message || step.result || step.text || calls || given.join(", ")).slice(0, 200);
}

function stepRow(step, depth) {
  const [kind, name, gist] = [h("span.kind"), h("b"), h("span.gist")];
  const [used, time, bar, facts] = [h("span.number"), h("span.number"), h("span.bar"), h("div.facts")];
  const [dot, children] = [h("span.dot", { role: "img" }), h("ul")];
  const summary = h("summary", {}, h("span.what", {}, dot, kind, name, gist), used, time, h("span.track", {}, bar));
  const details = h("details", { ontoggle: describe }, summary, facts);
  details.style.setProperty("--depth", depth);

  function describe() {
    kind.textContent = step.kind;
    name.textContent = step.kind === "model" ? (step.agent ?? step.name) : step.name;
    gist.textContent = gistOf(step);
    used.textContent = step.usage ? `${tokens(step.usage)} tok` : "";
    if (details.open) facts.replaceChildren(...factsOf(step).map(([title, value]) => fact(title, value)));
  }

  function place(clock) {
    const seconds = (step.end ?? clock) - step.start;
    details.dataset.status = dot.ariaLabel = dot.title = step.status;
    time.textContent = duration(seconds);
    bar.style.left = `${(100 * step.start) / (clock || 1)}%`;
    bar.style.width = `${(100 * seconds) / (clock || 1)}%`;
  }

  return { element: h("li", {}, details, children), children, depth, describe, place };
}

function timeline(id, signal) {
  const [tree, steps, rows, changed] = [h("ul.card.steps", { "aria-label": "Steps" }), new Steps(), new Map(), new Set()];
  function paint() {
    for (const step of changed) {
      if (!rows.has(step)) {
        const parent = rows.get(step.parent);
        rows.set(step, stepRow(step, parent ? parent.depth + 1 : 0));
        (parent?.children ?? tree).append(rows.get(step).element);
      }
      rows.get(step).describe();
      rows.get(step.parent)?.describe();
    }
    changed.clear();
    for (const row of rows.values()) row.place(steps.clock);
  }
  follow(id, signal, (event) => {
    if (!changed.size) requestAnimationFrame(paint);
    changed.add(steps.add(event));
  });
  return tree;
}

export function runView({ id, signal }) {
  const [status, totals, ends, waiting] = [h("span", { role: "status" }), h("p.muted"), h("div.ends"), h("div.cards")];
  const resume = h("button", { value: "resume", hidden: true }, "Resume");
  const cancel = h("button.danger", { value: "cancel", hidden: true }, "Cancel run");
  let before;
  repeat(signal, async () => {
    const run = await get(runPath(id));
    if (before === JSON.stringify(run)) return;
    before = JSON.stringify(run);
    const over = ["completed", "cancelled"].includes(run.status);
    const { model_calls, tool_calls } = run.usage;
    status.replaceChildren(badge(run.status));
    totals.textContent = `${when(run.created_at)} · model calls ${model_calls} · tool calls ${tool_calls} · tokens ${tokens(run.usage)}`;
    const known = Object.entries({ Input: run.input, Output: run.output, Error: run.error?.message });
    ends.replaceChildren(...known.filter(([, value]) => value != null).map(([title, value]) => fact(title, said(value))));
    showInterrupts(waiting, run.interrupts);
    resume.hidden = !["failed", "paused"].includes(run.status);
    cancel.hidden = over || run.status === "failed";
    return over;
  });
  const act = (verb) =>
    (verb === "resume" || confirm("Cancel this run? It cannot be resumed.")) && post(`${runPath(id)}/${verb}`);
  const controls = form("form.actions", act, resume, cancel);
  const title = h("div.title", {}, h("h1", {}, `Run ${id}`), status, totals, h("span.spacer"), controls);
  return [title, ends, timeline(id, signal), waiting];
}
