// What an operator can do to a run: resume, pause, steer, send it a message, fork it and cancel it.

import { parse, post, runPath } from "./api.js";
import { dialog, form, h, newId } from "./dom.js";

const UNFINISHED = ["queued", "running", "waiting", "paused"];
const field = (label, control) => h("label", {}, label, control);
/** The breakpoint that Pause makes, and that Resume passes. */
export const isHold = (interrupt) => interrupt.kind === "breakpoint" && interrupt.info.from_outside;

/** An id that stays the same while its content does, so that a second try after a lost reply does nothing twice. */
function retryId() {
  let last, id;
  return (content) => {
    if (last !== JSON.stringify(content)) [last, id] = [JSON.stringify(content), newId()];
    return id;
  };
}

function steerDialog(session) {
  const text = h("textarea", { required: true, rows: 2 });
  const idFor = retryId();
  async function steer() {
    await post(`sessions/${encodeURIComponent(session())}/steer`, { input: text.value, id: idFor(text.value) });
    idFor(null);
  }
  const about = h("p.muted", {}, "The agent reads this before its next model call.");
  return dialog("Steer the agent", h("button.primary", {}, "Steer"), steer, about, field("Message", text));
}

function messageDialog(id) {
  const [name, value] = [h("input", { required: true }), h("textarea.code", { rows: 2, placeholder: 'Such as "text" or {"amount": 5}' })];
  const [schema, idFor] = [h("pre.muted"), retryId()];
  function read() {
    try {
      return value.value.trim() ? parse(value.value) : null;
    } catch {
      throw new Error('The value must be JSON, such as "text", 12.5 or {"amount": 5}.');
    }
  }
  async function send() {
    const message = { name: name.value, value: read() };
    await post(`${runPath(id)}/messages`, { ...message, id: idFor(message) });
    idFor(null);
  }
  const about = h("p.muted", {}, "The run gets this from ctx.receive, now or when it next asks for that name.");
  const element = dialog("Send a message", h("button.primary", {}, "Send"), send, about, field("Name", name), field("Value, as JSON", value), schema);
  function open(wait) {
    name.value = wait?.name ?? name.value;
    schema.textContent = wait?.name && Object.keys(wait.schema ?? {}).length ? `It must fit ${JSON.stringify(wait.schema)}` : "";
    element.showModal();
    if (name.value) value.focus();
  }
  return { element, open };
}

function forkDialog(id) {
  const [about, idFor] = [h("p"), retryId()];
  let at;
  async function fork() {
    location.hash = `#/${runPath((await post(`${runPath(id)}/fork`, { at, fork_id: idFor(at) })).run_id)}`;
  }
  const warning = h("p.muted", {}, "Tools from that point on are called again, with their effects. This run is left as it is.");
  const element = dialog("Fork the run", h("button.primary", {}, "Fork"), fork, about, warning);
  function open(step) {
    at = Math.max(1, (step.first ?? 1) - 1);
    about.textContent = `A new run keeps what had finished before ${step.address}, and does the rest afresh.`;
    element.showModal();
  }
  return { element, open };
}

function cancelDialog(id) {
  const reason = h("input");
  const cancel = () => post(`${runPath(id)}/cancel`, { reason: reason.value });
  const about = h("p.muted", {}, "A cancelled run cannot be resumed.");
  return dialog("Cancel the run?", h("button.danger", {}, "Cancel it"), cancel, about, field("Why, if you like", reason));
}

export function controls(id) {
  let run;
  const [steer, message, fork, cancel] = [steerDialog(() => run.session), messageDialog(id), forkDialog(id), cancelDialog(id)];
  const button = (selector, label, onclick) => h(selector, { hidden: true, onclick }, label);
  const [resume, pause] = [button("button.primary", "Resume"), button("button", "Pause")];
  const buttons = {
    steer: button("button", "Steer", () => steer.showModal()),
    message: button("button", "Send a message", () => message.open(run.waits.find((wait) => wait.name))),
    cancel: button("button.danger", "Cancel run", () => cancel.showModal()),
  };
  const held = () => run.interrupts.filter(isHold);

  function carryOn() {
    if (!held().length) return post(`${runPath(id)}/resume`);
    return post(`${runPath(id)}/answers`, { answers: Object.fromEntries(held().map((each) => [each.id, { kind: "approve" }])) });
  }

  async function bringToRest() {
    pause.textContent = "Pausing…";
    await post(`${runPath(id)}/pause`).finally(() => (pause.textContent = "Pause"));
  }

  function update(latest) {
    run = latest;
    resume.hidden = !(run.status === "failed" || (run.status === "paused" && (held().length || !run.interrupts.length)));
    pause.hidden = !["running", "waiting"].includes(run.status);
    buttons.steer.hidden = !run.steerable;
    buttons.message.hidden = buttons.cancel.hidden = !UNFINISHED.includes(run.status);
  }

  const forms = [form("form.actions", carryOn, resume), form("form.actions", bringToRest, pause)];
  const element = h("div.actions.controls", {}, forms, Object.values(buttons), steer, message.element, fork.element, cancel);
  return { element, update, fork: fork.open, message: message.open };
}
