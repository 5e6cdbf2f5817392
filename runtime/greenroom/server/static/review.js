// Many interrupts answered at once. Only those that were listed and ticked here are answered, each by its id.

import { choiceForms, FORMS, hasEdits, inline, isOwn, sendAnswer, TITLES, told, watchButtons } from "./cards.js";
import { count, h, runLink } from "./dom.js";
import { isRecord } from "./fields.js";

const PER_REQUEST = 50;

/** What a person must see of an interrupt, by column. */
function factsOf({ kind, info }) {
  const facts = kind === "approval" ? info.arguments : info;
  return isRecord(facts) ? facts : { asked: facts };
}

function row(interrupt, columns) {
  const [tick, outcome, facts] = [
    h("input", { type: "checkbox", checked: true, "aria-label": `Include ${interrupt.run_id}` }),
    h("td"),
    factsOf(interrupt),
  ];
  const cells = columns.map((name) => h("td.code", {}, Object.hasOwn(facts, name) && inline(facts[name])));
  const element = h("tr", {}, h("td", {}, tick), cells, h("td", {}, runLink(interrupt.run_id)), outcome);
  function settle({ error, decision }) {
    element.taken = Boolean(decision) && isOwn(decision);
    outcome.textContent = element.taken ? told(decision, "You") : decision ? told(decision) : error?.message;
    outcome.className = element.taken ? "" : "problem";
    if (decision) [tick.checked, tick.disabled] = [false, true];
  }
  return Object.assign(element, { interrupt, tick, settle });
}

/** Interrupts that can take one answer: those of one kind, with one title and schema. */
function section(interrupts, dialog) {
  const [first] = interrupts;
  const { editor, option, choices } = FORMS[first.kind](first);
  const columns = [...new Set(interrupts.flatMap((each) => Object.keys(factsOf(each))))];
  const rows = interrupts.map((each) => row(each, columns));
  const ticked = () => rows.filter((each) => each.tick.checked);
  const progress = h("p", { role: "status", tabindex: -1 });

  async function send(answer) {
    const chosen = ticked();
    progress.focus();
    controls.disabled = true;
    try {
      for (let done = 0; done < chosen.length && dialog.open; done += PER_REQUEST) {
        progress.textContent = `Answering… ${count(done)} of ${count(chosen.length)}`;
        const part = chosen.slice(done, done + PER_REQUEST);
        const outcomes = await sendAnswer(
          part.map((each) => each.interrupt),
          answer,
        );
        part.forEach((each, at) => each.settle(outcomes[at]));
      }
    } finally {
      const missed = chosen.filter((each) => !each.taken);
      const rest = missed.length ? ` ${count(missed.length)} did not, and are now listed first.` : "";
      progress.textContent = `${count(chosen.length - missed.length)} took your answer.${rest}`;
      body.prepend(...missed);
      controls.disabled = false;
      recount();
    }
  }

  function recount() {
    const { length } = ticked();
    for (const [at, form] of forms.entries()) {
      Object.assign(form.querySelector("button"), { textContent: `${choices[at].label} (${count(length)})`, disabled: !length });
    }
    if (length) watchButtons();
  }

  const [forms, body] = [choiceForms(choices, send), h("tbody", { onchange: recount }, rows)];
  const head = h(
    "tr",
    {},
    ["", ...columns, "Run", ""].map((name) => h("th", {}, name)),
  );
  const title = TITLES[first.kind](first.info);
  const controls = h("fieldset.answering", {}, first.kind === "question" && editor.element, option, h("div.choices", {}, forms));
  recount();
  const table = h(
    "div.covered",
    { tabindex: 0, role: "group", "aria-label": "What this covers" },
    h("table", {}, h("thead", {}, head), body),
  );
  return h("section", { "aria-label": title }, h("h2", {}, title), table, controls, progress);
}

/** `total` is how many there are, if these are only the first. */
export function review(interrupts, total = interrupts.length) {
  const plain = interrupts.filter((each) => !hasEdits(each));
  const groups = Map.groupBy(plain, ({ kind, info, schema }) => JSON.stringify([kind, TITLES[kind](info), schema]));
  const notes = [
    total > interrupts.length && `These are the oldest ${count(interrupts.length)} of ${count(total)}.`,
    plain.length < interrupts.length &&
      `This leaves out ${interrupts.length - plain.length} that you have edited: answer from the card.`,
    "Only what is ticked here is answered. Anything that arrives meanwhile stays in the inbox.",
  ];
  const dialog = h("dialog.card.review", { "aria-label": "Review", onclose: () => dialog.remove() });
  dialog.append(
    h(
      "div.title",
      {},
      h("h1", {}, `Review ${count(plain.length)}`),
      h("span.spacer"),
      h("button", { autofocus: true, onclick: () => dialog.close() }, "Close"),
    ),
    h("p.muted", {}, notes.filter(Boolean).join(" ")),
    ...[...groups.values()].map((group) => section(group, dialog)),
  );
  document.querySelector("main").append(dialog);
  dialog.showModal();
  return dialog;
}
