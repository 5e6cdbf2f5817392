// Open interrupts, each with the form that its kind and schema call for.

import { get, post, repeat, runPath } from "./api.js";
import { fact, form, h, runLink, when } from "./dom.js";
import { fields } from "./fields.js";

const LIMIT = 100;
const SETTLE_MS = 500;
const OUTCOMES = {
  approve: "You approved this",
  reject: "You rejected this",
  value: "You answered this",
  completed: "You said that it took effect",
  retry: "You chose to run it again",
};

function rejection(label) {
  const reason = h("input", { "aria-label": "Reason", placeholder: "Reason, if you reject" });
  return { label, style: ".danger", beside: reason, answer: () => ({ kind: "reject", reason: reason.value }) };
}

const KINDS = {
  approval({ info, schema }) {
    const given = fields(schema, info.arguments, "Arguments");
    const answer = () => ({ kind: "approve", ...(given.edited() && { arguments: given.read() }) });
    const choices = [{ label: "Approve", style: ".primary", answer }, rejection("Reject")];
    return { title: `Approve ${info.tool}?`, body: [given.element], choices };
  },
  question({ info, schema }) {
    const given = fields(schema, undefined, "Your answer");
    const plain = typeof info === "string";
    const choices = [{ label: "Answer", style: ".primary", answer: () => ({ kind: "value", value: given.read() }) }];
    return { title: plain ? info : "A question", body: [!plain && fact("Asked", info), given.element], choices };
  },
  breakpoint({ info, schema }) {
    const state = schema.properties && fields(schema, info.state, "State");
    const answer = () => ({ kind: "approve", ...(state?.edited() && { arguments: state.edits() }) });
    const sides = ["after", "before"].filter((side) => info[side]?.length);
    const title = `Paused ${sides.map((side) => `${side} ${info[side].join(", ")}`).join(" and ")}`;
    return { title, body: [state?.element], choices: [{ label: "Continue", style: ".primary", answer }] };
  },
  unknown_outcome({ info, schema }) {
    const result = fields(schema, undefined, "Its result, if it did");
    const choices = [
      { label: "It took effect", answer: () => ({ kind: "completed", result: result.edited() ? result.read() : null }) },
      { label: "Run it again", answer: () => ({ kind: "retry" }) },
      rejection("Give up"),
    ];
    return { title: `Did ${info.name ?? "this step"} take effect?`, body: [fact("Cut off", info), result.element], choices };
  },
};

/** A button that ignores the pointer while it is new or has just moved: that click was aimed at something else. */
function steadyButton(style, label) {
  const button = h(`button.unsettled${style}`, { onclick }, label);
  let place, since;
  function unsettled() {
    const { x, y } = button.getBoundingClientRect();
    if (!place || Math.hypot(x - place.x, y - place.y) > 2) [place, since] = [{ x, y }, performance.now()];
    return button.classList.toggle("unsettled", performance.now() - since < SETTLE_MS);
  }
  // It may have moved since the last frame. A key press has no `detail`, and goes to the focus wherever that is.
  function onclick(event) {
    if (event.detail && unsettled()) event.preventDefault();
  }
  // No event tells of every move, such as content growing above.
  function watch() {
    if (!button.isConnected || button.disabled) return;
    unsettled();
    requestAnimationFrame(watch);
  }
  requestAnimationFrame(watch);
  return button;
}

function card(interrupt) {
  const { id, run_id, address, kind, expires_at } = interrupt;
  const { title, body, choices } = KINDS[kind](interrupt);
  const [badge, outcome] = [h("span.badge", { "data-status": "paused" }, kind.replace("_", " ")), h("p.outcome", { "aria-live": "polite" })];
  function close(text) {
    if (element.answered || outcome.textContent === text) return;
    outcome.textContent = text;
    badge.dataset.status = "closed";
    element.classList.add("closed");
    for (const control of element.querySelectorAll("button, input, select, textarea")) control.disabled = true;
  }
  async function send(answer) {
    await post(`${runPath(run_id)}/answers`, { answers: { [id]: answer } });
    close(OUTCOMES[answer.kind]);
    element.answered = true;
  }
  // A form for each choice, and the fields in none: Enter in a field must never approve.
  const forms = choices.map(({ label, style = "", beside, answer }) =>
    form("form.actions", () => send(answer()), beside, steadyButton(style, label)),
  );
  const element = h(
    "article.card.padded.interrupt",
    { "aria-label": title },
    h("div.title", {}, h("h2", {}, title), badge),
    h("small.muted", {}, runLink(run_id), ` · ${address}`, expires_at && ` · expires ${when(expires_at)}`),
    body,
    h("div.choices", {}, forms, outcome),
  );
  return Object.assign(element, { close });
}

/** Cards are closed in place and added at the end, so that none slides under the pointer. */
export function showInterrupts(parent, interrupts, gone = "Answered elsewhere, or no longer needed") {
  const open = new Map(interrupts.map((each) => [`${each.id} ${each.run_id}`, each]));
  const build = (key) => Object.assign(card(open.get(key)), { key });
  for (const child of [...parent.children]) {
    if (!open.has(child.key)) child.close(gone);
    // One that dropped off the list unanswered can come back.
    else if (child.matches(".closed") && !child.answered) child.replaceWith(build(child.key));
    open.delete(child.key);
  }
  parent.append(...[...open.keys()].map(build));
}

export function inboxView({ signal }) {
  const [cards, note] = [h("div.cards"), h("p.empty")];
  repeat(signal, async () => {
    const open = await get("inbox", { limit: LIMIT });
    const full = open.length >= LIMIT;
    showInterrupts(cards, open, full ? `No longer among the first ${LIMIT} waiting` : undefined);
    const more = full ? `These are the first ${LIMIT}. More appear as you answer.` : "";
    note.textContent = open.length ? more : "Nothing is waiting for you.";
  });
  return [h("h1", {}, "Inbox"), cards, note];
}
