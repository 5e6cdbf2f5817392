// What waits for an answer, and who decided what.

import { getPage, repeat } from "./api.js";
import { inline, keyOf, nameField, showInterrupts, TITLES, told } from "./cards.js";
import { count, form, h, plural, reconcile, runLink, withQuery } from "./dom.js";
import { choiceBox, filters, pager, searchBox, textBox } from "./lists.js";
import { review } from "./review.js";

const [PAGE, REVIEW] = [24, 1000];
const FILTERS = ["text", "kind", "tool", "root", "session", "job"];
const TONES = { approve: "completed", value: "completed", completed: "completed", reject: "failed", retry: "running" };
const chosen = (query) => Object.fromEntries(FILTERS.map((name) => [name, query[name]]));
const isNarrowed = (query) => FILTERS.some((name) => query[name]);

function waiting(query, signal, pages) {
  const [total, empty, cards] = [h("b.total"), h("p.empty"), h("div.cards", { onchange: recount })];
  const picks = () => [...cards.querySelectorAll(".pick:enabled")];
  const picked = () =>
    picks()
      .filter((pick) => pick.checked)
      .map((pick) => pick.closest("article").interrupt);
  const all = h("input", { type: "checkbox", onchange: pickAll });
  const [some, every] = [h("button", { value: "selected" }), h("button", { value: "all" })];
  const clear = h("button", { type: "button", onclick: clearClosed }, "Clear answered");

  function recount() {
    const { length } = picked();
    Object.assign(all, {
      checked: length > 0 && length === picks().length,
      indeterminate: length > 0 && length < picks().length,
    });
    Object.assign(some, { textContent: `Review ${length} selected`, disabled: !length });
    clear.disabled = !cards.querySelector(".closed");
  }

  function pickAll() {
    for (const pick of picks()) pick.checked = all.checked;
    recount();
  }

  function clearClosed() {
    for (const card of cards.querySelectorAll(".closed")) card.remove();
    recount();
  }

  async function open(which) {
    const found = which === "all" ? await getPage("inbox", { ...chosen(query), limit: REVIEW }) : { items: picked() };
    if (!signal.aborted) review(found.items, found.total).addEventListener("close", clearClosed);
  }

  const tools = form("form.actions", open, h("label.check", {}, all, "Whole page"), some, every, clear);
  tools.hidden = true;
  repeat(signal, async () => {
    const page = await getPage("inbox", { ...chosen(query), after: query.after, limit: PAGE });
    if (signal.aborted) return;
    total.textContent = `${count(page.total)} waiting`;
    Object.assign(every, { textContent: `Review all ${count(page.total)}`, disabled: !page.total });
    const none = page.total
      ? "Nothing more is on this page."
      : isNarrowed(query)
        ? "Nothing matches."
        : "Nothing is waiting for you.";
    empty.textContent = page.items.length ? "" : none;
    pages.update(page.next);
    tools.hidden &&= !page.total;
    await showInterrupts(cards, page.items);
    recount();
  });
  recount();
  return [h("div.title.toolbar", {}, total, h("span.spacer"), tools), cards, empty];
}

function decisionRow(decision) {
  const { kind, info, run_id } = decision.interrupt;
  return h(
    "li",
    { "data-status": TONES[decision.kind] ?? "closed" },
    h("div", {}, h("b", {}, TITLES[kind](info)), kind === "approval" && h("div.code.muted", {}, inline(info.arguments))),
    h("span.told", {}, told(decision)),
    runLink(run_id),
  );
}

function decided(query, signal, pages) {
  const [total, empty, rows] = [h("b.total"), h("p.empty"), h("ul.card.decisions")];
  repeat(signal, async () => {
    const page = await getPage("decisions", { ...chosen(query), after: query.after, limit: 2 * PAGE });
    if (signal.aborted) return;
    total.textContent = plural(page.total, "decision");
    reconcile(rows, page.items, (decision) => keyOf(decision.interrupt), decisionRow);
    empty.textContent = page.items.length ? "" : isNarrowed(query) ? "Nothing matches." : "Nothing has been decided yet.";
    pages.update(page.next);
    // A search reads every decision, so it is made once.
    return Boolean(query.text || query.kind || query.tool);
  });
  return [h("div.title.toolbar", {}, total), rows, empty];
}

export function inboxView({ root, id, signal }) {
  const [list, pages, views] = [h("div.inbox"), pager("after"), h("div.switch")];
  const roots = root.roots.length > 1 ? [choiceBox("root", "Root", "Every root", root.roots)] : [];
  const controls = [
    searchBox(id ? "Search calls, answers and names" : "Search calls and questions"),
    choiceBox("kind", "Kind", "Every kind", Object.keys(TITLES)),
    ...roots,
    ...["Tool", "Session", "Job"].map((label) => textBox(label.toLowerCase(), label)),
  ];
  const search = filters(signal, controls, "after", (query, showing) => {
    const links = { Waiting: withQuery("#/inbox", chosen(query)), Decided: withQuery("#/inbox/decided", chosen(query)) };
    const current = id ? links.Decided : links.Waiting;
    views.replaceChildren(
      ...Object.entries(links).map(([label, href]) => h("a", { href, "aria-current": href === current && "page" }, label)),
    );
    list.replaceChildren(...(id ? decided : waiting)(query, showing, pages));
  });
  return [h("div.title", {}, h("h1", {}, "Inbox"), views, h("span.spacer"), nameField()), search, list, pages];
}
