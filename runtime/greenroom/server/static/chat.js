// A session with an agent, or a form that starts a graph.

import { follow, get, post, repeat, report, runPath } from "./api.js";
import { badge, form, h, reconcile, runLink, said } from "./dom.js";
import { fields } from "./fields.js";
import { showInterrupts } from "./inbox.js";
import { Steps } from "./steps.js";

const TURNS = 20;
const sessionLink = (session) => `#/chat/${encodeURIComponent(session)}`;
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
const newSession = () => `chat-${newId()}`;

/** Starts runs. Sending the same thing again after a lost reply reaches the run that the first try started. */
function sender() {
  let [last, run_id] = [];
  return async (body) => {
    if (last !== JSON.stringify(body)) [last, run_id] = [JSON.stringify(body), newId()];
    const started = await post("runs", { ...body, run_id });
    last = null;
    return started;
  };
}

function turn(id, signal) {
  const [asked, replies, waiting] = [h("p.bubble.user"), h("div.replies"), h("div.cards")];
  const [status, problem, steps, lines] = [h("span", { role: "status" }), h("p.problem"), new Steps(), new Map()];
  let reading = Promise.resolve();
  const answer = h("p.bubble", { hidden: true });
  let [queued, hasEnded] = [false, false];

  // In order, and at most one waiting: a long history replays many events at once.
  function refresh() {
    if (queued) return;
    queued = true;
    reading = reading
      .then(async () => {
        queued = false;
        const run = await get(runPath(id));
        asked.textContent = said(run.input);
        // A typed answer, or a tool's direct result, is in no reply's text.
        const output = run.status === "completed" && run.output != null ? said(run.output) : "";
        answer.textContent = typeof run.output === "string" && !hasEnded ? "" : output;
        answer.hidden = !answer.textContent || [...replies.children].some((each) => each.textContent === output);
        problem.textContent = run.error?.message ?? "";
        status.replaceChildren(badge(run.status));
        showInterrupts(waiting, run.interrupts);
      })
      .catch(report);
  }

  function line(step, selector) {
    if (!lines.has(step)) lines.set(step, replies.appendChild(h(selector)));
    return lines.get(step);
  }

  refresh();
  follow(id, signal, (event) => {
    const following = innerHeight + scrollY > document.body.scrollHeight - 80;
    const step = steps.add(event);
    if (step.arguments) {
      const chip = line(step, "span.badge");
      [chip.textContent, chip.dataset.status, chip.title] = [step.name, step.status, step.status];
    } else if (step.text || lines.has(step)) {
      const bubble = line(step, "p.bubble");
      [bubble.textContent, bubble.dataset.agent] = [step.text, step.agent];
    }
    hasEnded = event.type === "end";
    if (event.type === "end" || event.type === "interrupt" || event.attempt > 1) refresh();
    if (following) scrollTo(0, document.body.scrollHeight);
  });
  return h("section.turn", {}, asked, replies, answer, waiting, problem, h("small", {}, status, " ", runLink(id)));
}

function starter(root) {
  const [input, submit] = [fields(root.input_schema, undefined, "Input"), sender()];
  async function start() {
    location.hash = `#/${runPath((await submit({ input: input.read() })).run_id)}`;
  }
  const button = h("div.actions", {}, h("button.primary", {}, "Start"));
  return [h("h1", {}, `Start ${root.name}`), form("form.card.padded", start, input.element, button)];
}

export function chatView({ root, id, signal }) {
  if (root.input_schema) return starter(root);
  const session = id || newSession();
  const [turns, sessions] = [h("div.turns", { "data-empty": `Say something to ${root.name}.` }), h("div.sessions")];
  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form.requestSubmit();
  }
  const box = h("textarea", { "aria-label": "Message", placeholder: "Message", rows: 1, required: true, autofocus: true, onkeydown });
  const submit = sender();
  async function send() {
    const input = box.value;
    await submit({ input, session });
    // What was typed meanwhile stays.
    if (box.value.startsWith(input)) box.value = box.value.slice(input.length);
    if (!signal.aborted) history.replaceState(null, "", sessionLink(session));
  }
  repeat(signal, async () => {
    const [runs, known] = await Promise.all([get("runs", { session, limit: TURNS }), get("sessions")]);
    reconcile(turns, runs.reverse(), (run) => run.run_id, (run) => turn(run.run_id, signal));
    const link = (name) => h("a", { href: sessionLink(name), "aria-current": name === session && "page" }, name);
    reconcile(sessions, known.map((each) => each.session), String, link);
  });
  const onclick = () => (location.hash = sessionLink(newSession()));
  const side = h("aside", {}, h("h1", {}, "Chat"), h("button", { onclick }, "New chat"), sessions);
  const composer = form("form.composer", send, box, h("button.primary", {}, "Send"));
  return [h("div.chat", {}, side, h("div.conversation", {}, turns, composer))];
}
