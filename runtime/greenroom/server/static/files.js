// A run's workspace: its files, and what the run changed in each.

import { get, getPage, getText, runPath } from "./api.js";
import { count, h, plural, query, reconcile, remember } from "./dom.js";

const LISTED = 200;
const LINES = 2000;
const TONES = { added: "completed", changed: "paused", deleted: "failed" };
const MARKS = { "+": ".added", "-": ".removed", "@": ".muted", "\\": ".muted" };

function diffLines(diff) {
  const lines = diff.split(/(?<=\n)/);
  // An element for each line of a very long diff would freeze the page.
  return [...lines.slice(0, LINES).map((line) => h(`div${MARKS[line[0]] ?? ""}`, {}, line)), lines.slice(LINES).join("")];
}

export function filesPanel(run) {
  const [list, total, name, text] = [h("div.paths"), h("span.muted"), h("b.id"), h("pre", { tabindex: 0, "aria-label": "Content" })];
  const prefix = h("input", { "aria-label": "Path begins with", placeholder: "Path begins with", oninput: () => refresh() });
  const whole = h("input", { type: "checkbox", onchange: () => open(chosen) });
  const toggle = h("label.check", { hidden: true }, whole, "Whole file");
  let [changes, chosen, listing, opening, content] = [new Map(), query().file, 0, 0, null];

  async function open(path) {
    const [mine, change] = [++opening, changes.get(path)];
    chosen = path;
    for (const button of list.children) button.ariaCurrent = button.dataset.path === path;
    const asDiff = change === "deleted" || (change && !whole.checked);
    const found = await getText(`${runPath(run)}/${asDiff ? "changes" : "files"}/${encodeURIComponent(path)}`).catch((error) => error.message);
    if (mine !== opening) return;
    [name.textContent, toggle.hidden] = [path, !change || change === "deleted"];
    if (content !== found) text.replaceChildren(...(asDiff ? diffLines(found) : [found]));
    content = found;
  }

  function entry([path, change]) {
    function onclick() {
      remember({ file: path });
      open(path);
    }
    const mark = change && h("span.badge", { "data-status": TONES[change] }, change);
    return h("button.quiet", { "data-path": path, title: path, onclick }, h("span.line.id", {}, path), mark);
  }

  async function refresh() {
    const mine = ++listing;
    const [files, changed] = await Promise.all([getPage(`${runPath(run)}/files`, { prefix: prefix.value, limit: LISTED }), get(`${runPath(run)}/changes`)]);
    if (mine !== listing) return;
    changes = new Map(changed.map(({ path, change }) => [path, change]));
    const paths = new Set([...changes.keys(), ...files.items.map((file) => file.path)].filter((path) => path.startsWith(prefix.value)));
    const listed = [...paths].slice(0, LISTED);
    reconcile(list, listed.map((path) => [path, changes.get(path)]), String, entry);
    const rest = files.more || paths.size > LISTED ? `. Type the start of a path to reach those after the first ${LISTED}` : "";
    total.textContent = `${plural(files.total, "file")}, ${count(changes.size)} changed${rest}`;
    element.hidden = !listed.length && !prefix.value;
    if (chosen ?? listed[0]) await open(chosen ?? listed[0]);
  }

  const viewer = h("div.viewer", {}, h("div.title", {}, name, h("span.spacer"), toggle), text);
  const title = h("div.title", {}, h("h2", {}, "Files"), total, h("span.spacer"), prefix);
  const element = h("section.card.files", { "aria-label": "Files", hidden: true }, title, list, viewer);
  return { element, refresh };
}
