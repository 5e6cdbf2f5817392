// An interrupt as a card, with the form that its kind and schema call for, and then with who decided what.

import { get, post, runPath } from "./api.js";
import { fact, form, h, runLink, when } from "./dom.js";
import { fields, literal } from "./fields.js";

const [SETTLE_MS, WATCH_MS] = [500, 100];
const NAME = "greenroom:name";
const DEEDS = {
  approve: "approved this",
  reject: "rejected this",
  value: "answered this",
  completed: "said that it took effect",
  retry: "chose to run it again",
};
const EVENTS = { expired: "Nobody answered in time", late: "The step finished after all" };
/** By key, the answers that this tab has sent, and the open cards that have been typed in. */
const [sent, drafts] = [new Map(), new Map()];

export const keyOf = (interrupt) => `${interrupt.id} ${interrupt.run_id}`;
export const hasEdits = (interrupt) => Boolean(drafts.get(keyOf(interrupt))?.edited());
const by = () => localStorage.getItem(NAME)?.trim() || null;

export function nameField() {
  const oninput = ({ target }) => localStorage.setItem(NAME, target.value);
  return h("label.check", {}, "Deciding as", h("input", { value: by(), placeholder: "Your name", maxlength: 256, oninput }));
}

function rejection(label) {
  const reason = h("input", { "aria-label": "Reason", placeholder: "Reason, if you reject" });
  return { label, style: ".danger", beside: reason, answer: () => ({ kind: "reject", reason: reason.value }) };
}

/** One that is asked again says why, and a question is then wrapped. */
const questionIn = (info) => (info?.refused && "question" in info ? info.question : info);

export const TITLES = {
  approval: (info) => `Approve ${info.tool}?`,
  question: (info) => (typeof questionIn(info) === "string" ? questionIn(info) : "A question"),
  breakpoint(info) {
    const sides = ["after", "before"].filter((side) => info[side]?.length);
    return `Paused ${sides.map((side) => `${side} ${info[side].join(", ")}`).join(" and ")}`;
  },
  unknown_outcome: (info) => `Did ${info.name ?? "this step"} take effect?`,
};

/** What each kind shows: `about` it, an `editor`, an `option`, and the `choices` of answer. */
export const FORMS = {
  approval({ info, schema }) {
    const [editor, always] = [fields(schema, info.arguments, "Arguments"), h("input", { type: "checkbox" })];
    const answer = () => ({
      kind: "approve",
      always: always.checked,
      ...(editor.edited() && { arguments: editor.read() }),
    });
    const option = h("label.check", {}, always, "Always, for the same call in the same session");
    return { editor, option, choices: [{ label: "Approve", style: ".primary", answer }, rejection("Reject")] };
  },
  question({ info, schema }) {
    const editor = fields(schema, undefined, "Your answer");
    const choices = [{ label: "Answer", style: ".primary", answer: () => ({ kind: "value", value: editor.read() }) }];
    return { about: typeof questionIn(info) !== "string" && fact("Asked", questionIn(info)), editor, choices };
  },
  breakpoint({ info, schema }) {
    const editor = schema.properties && fields(schema, info.state, "State");
    const answer = () => ({ kind: "approve", ...(editor?.edited() && { arguments: editor.edits() }) });
    return { editor, choices: [{ label: "Continue", style: ".primary", answer }] };
  },
  unknown_outcome({ info, schema }) {
    const editor = fields(schema, undefined, "Its result, if it did");
    const choices = [
      { label: "It took effect", answer: () => ({ kind: "completed", result: editor.edited() ? editor.read() : null }) },
      { label: "Run it again", answer: () => ({ kind: "retry" }) },
      rejection("Give up"),
    ];
    return { about: fact("Cut off", info), editor, choices };
  },
};

export const inline = (value) => literal(value ?? null).replace(/\n\s*/g, " ");

/** A decision in words, such as `ana rejected this: Too late`. */
export function told(decision, who = decision.by ?? "Someone") {
  const { kind, always, reason, value } = decision;
  const detail = reason || (decision.arguments && `edited to ${inline(decision.arguments)}`) || (value != null && inline(value));
  return EVENTS[kind] ?? `${who} ${DEEDS[kind]}${always ? " for the session" : ""}${detail ? `: ${detail}` : ""}`;
}

const gist = (answer) =>
  JSON.stringify([answer.kind, answer.arguments, answer.reason || null, answer.value ?? answer.result, Boolean(answer.always)]);

/** The stored decision is the truth. If no reply has said that this tab's answer was taken, the two must be alike. */
export function isOwn(decision) {
  const answer = sent.get(keyOf(decision.interrupt));
  return answer?.by === decision.by && (answer.taken ?? gist(answer) === gist(decision));
}

function outcomeOf(decision) {
  if (isOwn(decision)) return told(decision, "You");
  const lost = sent.has(keyOf(decision.interrupt)) ? "Your answer came too late. " : "";
  return `${lost}${decision.kind in EVENTS ? "" : "Answered elsewhere: "}${told(decision)}`;
}

/** Gives each interrupt this answer, and closes their cards. Returns the `error` and the `decision` of each. */
export async function sendAnswer(interrupts, given) {
  const answer = { ...given, by: by() };
  for (const interrupt of interrupts) sent.set(keyOf(interrupt), answer);
  const answers = interrupts.map(({ run_id, id }) => ({ run_id, interrupt_id: id, answer }));
  const outcomes = await post("inbox/answers", { answers }).catch((error) => {
    throw error.status ? error : new Error("No reply came from the server. It is safe to try again.");
  });
  const cards = new Map([...document.querySelectorAll(".interrupt")].map((element) => [element.key, element]));
  for (const [at, { error, decision }] of outcomes.entries()) {
    const key = keyOf(interrupts[at]);
    sent.set(key, { ...answer, taken: !error });
    if (decision) cards.get(key)?.close(decision);
  }
  return outcomes;
}

function isUnsettled(button) {
  const { x, y } = button.getBoundingClientRect();
  if (!button.place || Math.hypot(x - button.place.x, y - button.place.y) > 2) button.place = { x, y, since: performance.now() };
  return button.classList.toggle("unsettled", performance.now() - button.place.since < SETTLE_MS);
}

// No event tells of every move, such as content growing above.
let watching;
export function watchButtons() {
  watching ??= setTimeout(() => {
    watching = null;
    const buttons = document.querySelectorAll("button.steady:enabled");
    buttons.forEach(isUnsettled);
    if (buttons.length) watchButtons();
  }, WATCH_MS);
}

/** A button that ignores the pointer while it is new or has just moved: that click was aimed at something else. */
function steadyButton(style, label) {
  // It may have moved since the last look. A key press has no `detail`, and goes to the focus wherever that is.
  const onclick = (event) => event.detail && isUnsettled(event.currentTarget) && event.preventDefault();
  watchButtons();
  return h(`button.steady.unsettled${style}`, { onclick }, label);
}

/** A form for each choice, and the fields in none: Enter in a field must never approve. */
export const choiceForms = (choices, send) =>
  choices.map(({ label, style = "", beside, answer }) =>
    form("form.actions", () => send(answer()), beside, steadyButton(style, label)),
  );

function card(interrupt) {
  const { run_id, address, kind, info, expires_at } = interrupt;
  const [key, title, { about, editor, option, choices }] = [keyOf(interrupt), TITLES[kind](info), FORMS[kind](interrupt)];
  const badge = h("span.badge", { "data-status": "paused" }, kind.replace("_", " "));
  const outcome = h("p.outcome", { "aria-live": "polite", tabindex: -1 });
  const pick = h("input.pick", { type: "checkbox", "aria-label": "Select" });

  /** With a decision, or with why none is needed. */
  function close(decision, why) {
    outcome.textContent = decision ? outcomeOf(decision) : why;
    outcome.classList.toggle("problem", Boolean(decision) && sent.has(key) && !isOwn(decision));
    badge.dataset.status = "closed";
    // Otherwise the keyboard would start again from the top of the page.
    if (element.contains(document.activeElement)) outcome.focus({ preventScroll: true });
    element.classList.add("closed");
    for (const control of element.querySelectorAll("button, input, select, textarea")) control.disabled = true;
    pick.checked = false;
    drafts.delete(key);
  }

  async function send(answer) {
    const [{ error, decision }] = await sendAnswer([interrupt], answer);
    if (!decision) throw new Error(error?.message ?? "This no longer needs an answer.");
  }

  const element = h(
    "article.card.padded.interrupt",
    { "aria-label": title, oninput: ({ target }) => target !== pick && drafts.set(key, element) },
    h("div.title", {}, pick, h("h2", {}, title), badge),
    h("small.muted", {}, runLink(run_id), ` · ${address}`, expires_at && ` · expires ${when(expires_at)}`),
    typeof info?.refused === "string" && h("p.problem", {}, `The last answer did not fit: ${info.refused}`),
    about,
    editor?.element,
    h("div.verdict", {}, h("div.answering", {}, option, h("div.choices", {}, choiceForms(choices, send))), outcome),
  );
  return Object.assign(element, { key, interrupt, close, edited: () => editor?.edited() });
}

function restored(key) {
  for (const button of drafts.get(key)?.querySelectorAll(".steady") ?? []) button.place = null;
  watchButtons();
  return drafts.get(key);
}

/** A card that has left a list may only have been pushed off its page, so its run is asked. */
async function explain(missing) {
  for (const [run_id, cards] of Map.groupBy(missing, (each) => each.interrupt.run_id)) {
    const run = await get(runPath(run_id)).catch(
      (error) => error.status === 404 && { status: "pruned", interrupts: [], decisions: [] },
    );
    for (const each of run ? cards : []) {
      const decision = run.decisions.find(({ interrupt }) => keyOf(interrupt) === each.key);
      const open = run.interrupts.some((interrupt) => keyOf(interrupt) === each.key);
      if (decision || !open) each.close(decision, `No longer needed: the run is ${run.status}`);
    }
  }
}

/** Cards are closed in place and added at the end, so that none slides under the pointer. */
export function showInterrupts(parent, interrupts) {
  const open = new Map(interrupts.map((each) => [keyOf(each), each]));
  const missing = [...parent.children].filter((child) => !open.delete(child.key) && !child.matches(".closed"));
  parent.append(...[...open].map(([key, interrupt]) => restored(key) ?? card(interrupt)));
  return explain(missing);
}
