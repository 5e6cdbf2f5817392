// The root's outline as SVG, in rows from the top. A nested graph is a box around its own rows.

import { h, svg } from "./dom.js";

const [HEIGHT, GAP_X, GAP_Y, PAD, TITLE, DETOUR] = [46, 56, 56, 44, 32, 36];
const short = (label) => (label.length > 32 ? `${label.slice(0, 31)}…` : label);

/** Each box goes below all that lead to it, except along an arrow that closes a loop. */
function rowsOf(boxes, arrows) {
  const ranks = new Map(boxes.map((box) => [box.id, 0]));
  const onward = (id) => arrows.filter((each) => each.source === id && ranks.has(each.target)).map((each) => each.target);
  const [seen, order] = [new Set(), []];
  function visit(id) {
    if (seen.has(id)) return;
    seen.add(id);
    onward(id).forEach(visit);
    order.unshift(id);
  }
  boxes.forEach((box) => visit(box.id));
  for (const id of order) {
    seen.delete(id);
    for (const next of onward(id)) if (seen.has(next)) ranks.set(next, Math.max(ranks.get(next), ranks.get(id) + 1));
  }
  const rows = [];
  for (const box of boxes) (rows[ranks.get(box.id)] ??= []).push(box);
  return rows;
}

function measure(box, outline) {
  const inside = outline.boxes.filter((each) => each.parent === box.id);
  if (!inside.length) return Object.assign(box, { width: Math.max(104, short(box.label).length * 8 + 32), height: HEIGHT });
  box.rows = rowsOf(inside.map((each) => measure(each, outline)), outline.arrows).map((boxes) => ({
    boxes,
    width: boxes.reduce((sum, each) => sum + each.width + GAP_X, -GAP_X),
    height: Math.max(...boxes.map((each) => each.height)),
  }));
  box.width = Math.max(...box.rows.map((row) => row.width)) + 2 * PAD;
  box.height = box.rows.reduce((sum, row) => sum + row.height + GAP_Y, 2 * TITLE - GAP_Y);
  return box;
}

function place(box, x, y) {
  Object.assign(box, { x, y });
  let top = y + TITLE;
  for (const row of box.rows ?? []) {
    let left = x + (box.width - row.width) / 2;
    for (const each of row.boxes) {
      place(each, left, top + row.height - each.height);
      left += each.width + GAP_X;
    }
    top += row.height + GAP_Y;
  }
}

function drawBox({ x, y, width, height, kind, label, rows }) {
  const text = (style, left, top, words) => svg("text", { class: style, x: x + left, y: y + top }, words);
  const frame = svg("rect", { x, y, width, height, rx: kind === "terminal" ? HEIGHT / 2 : 10 });
  const words = rows
    ? [text("group", 12, 20, short(label))]
    : kind === "terminal"
      ? [text("", width / 2, 28, label)]
      : [text("note", width / 2, 17, kind), text("", width / 2, 35, short(label))];
  return svg("g", { "data-kind": kind }, svg("title", {}, label), frame, words);
}

function drawArrow({ kind, label }, from, to) {
  let [x1, y1, x2, y2] = [from.x + from.width / 2, from.y + from.height, to.x + to.width / 2, to.y];
  let bend = `${x1},${(y1 + y2) / 2} ${x2},${(y1 + y2) / 2}`;
  if (y2 < y1 || y2 - y1 > GAP_Y + HEIGHT) {
    // Loops go round the left, and arrows that skip a row round the right.
    const side = y2 < y1 ? -1 : 1;
    [x1, x2] = [x1 + (side * from.width) / 2, x2 + (side * to.width) / 2];
    [y1, y2] = [from.y + from.height / 2 + 8, to.y + to.height / 2 - 8];
    const out = side * (Math.max(side * x1, side * x2) + DETOUR);
    bend = `${out},${y1} ${out},${y2}`;
  }
  const path = svg("path", { class: `arrow ${kind}`, d: `M${x1},${y1} C${bend} ${x2},${y2}`, "marker-end": "url(#head)" });
  // Near the source, since arrows tend to cross in the middle.
  const at = { x: x1 + (x2 - x1) / 5, y: y1 + (y2 - y1) / 3 + 4 };
  return svg("g", {}, path, label && svg("text", { class: "note over", ...at }, short(label)));
}

export function graphView({ root }) {
  const { boxes, arrows } = root.outline;
  const whole = measure({ id: null, label: "" }, root.outline);
  place(whole, 0, 0);
  const byId = new Map(boxes.map((box) => [box.id, box]));
  const head = { id: "head", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" };
  const told = arrows.map((each) => `${byId.get(each.source).label} to ${byId.get(each.target).label}`).join("; ");
  const drawing = svg(
    "svg",
    { width: whole.width, height: whole.height, role: "img", "aria-label": `${root.name}: ${told}` },
    svg("marker", head, svg("path", { d: "M0,0 8,4 0,8z" })),
    boxes.map(drawBox),
    arrows.map((each) => drawArrow(each, byId.get(each.source), byId.get(each.target))),
  );
  const legend = h("p.muted", {}, "Dashed arrows are branches. Dotted ones carry only data.");
  return [h("div.title", {}, h("h1", {}, "Graph"), legend), h("div.card.scrolls.graph", { tabindex: 0 }, drawing)];
}
