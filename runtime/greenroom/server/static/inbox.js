// Open interrupts, each with the form that its kind and schema call for.

import { get, post, repeat, runPath } from "./api.js";
import { fact, form, h, reconcile, runLink, when } from "./dom.js";
import { fields } from "./fields.js";

const LIMIT = 100;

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

function card(interrupt) {
  const { id, run_id, address, kind, expires_at } = interrupt;
  const { title, body, choices } = KINDS[kind](interrupt);
  const send = (answer) => post(`${runPath(run_id)}/answers`, { answers: { [id]: answer() } });
  // A form for each choice, and the fields in none: Enter in a field must never approve.
  const forms = choices.map(({ label, style = "", beside, answer }) =>
    form("form.actions", () => send(answer), beside, h(`button${style}`, {}, label)),
  );
  return h(
    "article.card.padded.interrupt",
    { "aria-label": title },
    h("div.title", {}, h("h2", {}, title), h("span.badge", { "data-status": "paused" }, kind.replace("_", " "))),
    h("small.muted", {}, runLink(run_id), ` · ${address}`, expires_at && ` · expires ${when(expires_at)}`),
    body,
    h("div.choices", {}, forms),
  );
}

export const showInterrupts = (parent, interrupts) =>
  reconcile(parent, interrupts, (each) => `${each.id} ${each.run_id}`, card);

export function inboxView({ signal }) {
  const [cards, note] = [h("div.cards"), h("p.empty")];
  repeat(signal, async () => {
    const open = await get("inbox", { limit: LIMIT });
    showInterrupts(cards, open);
    const more = open.length < LIMIT ? "" : `These are the first ${LIMIT}. More appear as you answer.`;
    note.textContent = open.length ? more : "Nothing is waiting for you.";
  });
  return [h("h1", {}, "Inbox"), cards, note];
}
