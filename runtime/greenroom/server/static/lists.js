// A list's filters and page, which live in the URL so that Back, a reload and a link all keep them.

import { h, query, remember, withQuery } from "./dom.js";

const TYPING_MS = 250;
/** For each page's link, that of the page which led to it. */
const cameFrom = new Map();
const here = (changes) => withQuery(location.hash.split("?")[0], { ...query(), ...changes });

export const textBox = (name, label) => h("input", { name, "aria-label": label, placeholder: label, maxlength: 256 });
export const searchBox = (placeholder) =>
  h("input", { type: "search", name: "text", "aria-label": "Search", placeholder, maxlength: 256 });
export const choiceBox = (name, label, any, choices) =>
  h(
    "select",
    { name, "aria-label": label },
    h("option", { value: "" }, any),
    choices.map((value) => h("option", { value }, value.replace("_", " "))),
  );

/**
 * Controls named after the URL's parameters. `show` is called now and at each change, with the parameters and a signal
 * that aborts at the next. A change drops the parameter `cursor`, and so starts from the first page.
 */
export function filters(signal, controls, cursor, show) {
  let [showing, timer] = [];
  function restart() {
    showing?.abort();
    showing = new AbortController();
    show(query(), AbortSignal.any([signal, showing.signal]));
  }
  function oninput() {
    remember({ [cursor]: "", ...Object.fromEntries(new FormData(element)) });
    clearTimeout(timer);
    timer = setTimeout(() => signal.aborted || restart(), TYPING_MS);
  }
  const element = h("form.filters", { role: "search", oninput, onsubmit: (event) => event.preventDefault() }, controls);
  for (const control of element.elements) control.value = query()[control.name] ?? "";
  restart();
  return element;
}

/** Links to the pages on either side. `update` takes the parameters of the next page, or null. */
export function pager(cursor) {
  const onclick = () => cameFrom.set(next.getAttribute("href"), here());
  const [previous, next] = [h("a.button", { hidden: true }), h("a.button", { hidden: true, onclick }, "Next")];
  function update(following) {
    const earlier = cameFrom.get(here());
    Object.assign(previous, {
      hidden: !query()[cursor],
      textContent: earlier ? "Previous" : "First page",
      href: earlier ?? here({ [cursor]: "" }),
    });
    Object.assign(next, { hidden: !following, href: here({ [cursor]: following?.[cursor] }) });
  }
  return Object.assign(h("div.actions", {}, previous, next), { update });
}
