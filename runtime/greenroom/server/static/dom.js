// Elements are built from nodes and text, so no string is ever read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

/** `h("p.muted", {title}, "text")` */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const badge = (status) => h("span.badge", { "data-status": status }, status);
export const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const fact = (title, value) => h("div.fact", {}, h("h3", {}, title), h("pre", {}, shown(value)));
export const when = (at) =>
  new Date(typeof at === "string" ? at : at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const tokens = (usage) => (usage.input_tokens + usage.output_tokens).toLocaleString();
export const textOf = (content) => content.map((block) => (block.type === "text" ? block.text : "")).join("");
export const runLink = (id) => h("a.id", { href: `#/runs/${encodeURIComponent(id)}` }, id);
export const count = (number) => number.toLocaleString();
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
export const nameOf = (address) => address.split("/").at(-1).replace(/#\d+$/, "").replace(/%(25|2F|23)/g, decodeURIComponent);

/** An unknown cost is a dash, never zero. */
export function dollars(cost) {
  const digits = cost > 0 && cost < 1 ? { maximumSignificantDigits: 3, maximumFractionDigits: 2, roundingPriority: "morePrecision" } : {};
  return cost == null ? "–" : Number(cost).toLocaleString("en-US", { style: "currency", currency: "USD", ...digits });
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const [size, unit, part, smaller] = seconds < 3600 ? [60, "min", 1, "s"] : seconds < 86400 ? [3600, "h", 60, "min"] : [86400, "d", 3600, "h"];
  return `${Math.floor(seconds / size)} ${unit} ${Math.floor((seconds % size) / part)} ${smaller}`;
}

/** The parameters in the fragment, as an object. */
export const query = () => Object.fromEntries(new URLSearchParams(location.hash.split("?").slice(1).join("?")));

export function withQuery(path, parameters) {
  const search = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return search ? `${path}?${search}` : path;
}

/** Changes the fragment's parameters in place, so that a reload, a link or Back comes to the same view. */
export const remember = (changes) =>
  history.replaceState(history.state, "", withQuery(location.hash.split("?")[0] || "#/runs", { ...query(), ...changes }));

/** A title that ends in `#` heads a column of numbers. */
export function table(titles, body) {
  const heading = (title) => h(title.endsWith("#") ? "th.number" : "th", { scope: "col" }, title.replace(/#$/, ""));
  return h("table", {}, h("thead", {}, h("tr", {}, titles.map(heading))), body);
}

/** Messages of plain text as that text, and any other value as JSON. */
export function said(value) {
  const messages = [value].flat();
  const plain = (each) => each?.role && Array.isArray(each.content) && each.content.every((block) => block?.type === "text");
  return messages.length && messages.every(plain) ? messages.map((each) => textOf(each.content)).join("\n") : shown(value);
}

/** Keeps the elements of unchanged items, and with them the focus and whatever was typed. */
export function reconcile(parent, items, keyOf, build) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(child.key)) kept.set(child.key, child);
    else child.remove();
  }
  let next = parent.firstElementChild;
  for (const [key, item] of wanted) {
    const child = kept.get(key) ?? Object.assign(build(item), { key });
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** A form whose action runs once at a time, and whose failure is shown beside it. */
export function form(selector, action, ...children) {
  const problem = h("p.problem", { role: "alert" });
  let busy = false;
  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    busy = true;
    problem.textContent = "";
    try {
      await action(event.submitter?.value);
    } catch (error) {
      problem.textContent = error.message;
    } finally {
      busy = false;
    }
  }
  // By its second click, a double click may find the action done, or another button in this one's place.
  const onclick = (event) => event.detail > 1 && event.target.type === "submit" && event.preventDefault();
  return h(selector, { onsubmit, onclick }, ...children, problem);
}

/** A form in a dialog, which closes once its action succeeds. Until then it keeps what was typed, even if closed. */
export function dialog(title, submit, action, ...children) {
  const back = h("button", { type: "button", onclick: () => element.close() }, "Back");
  async function act() {
    await action();
    element.querySelector("form").reset();
    element.close();
  }
  const body = form("form.padded", act, h("h2", {}, title), ...children, h("div.actions", {}, submit, back));
  const element = h("dialog.card", { "aria-label": title }, body);
  return element;
}
