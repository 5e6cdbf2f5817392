// A root's outline as SVG. Dagre lays out each level, and a nested graph is one box in the level around it.

import { get, repeat } from "./api.js";
import { h, remember, svg } from "./dom.js";

const [PAD, TITLE, LINE] = [18, 34, 17];
// As in the stylesheet.
const FONTS = { name: "600 14px", note: "400 11px", tool: "400 12px" };
const short = (label) => (label.length > 48 ? `${label.slice(0, 47)}…` : label);
const ruler = document.createElement("canvas").getContext("2d");

function widthOf(text, style) {
  ruler.font = `${FONTS[style]} system-ui, sans-serif`;
  return Math.ceil(ruler.measureText(text).width);
}

const typesOf = ({ takes, gives }) => [takes, gives].filter(Boolean).map(short).join(" → ");

function linesOf(box) {
  const kind = !["terminal", "node"].includes(box.kind) && box.kind;
  const tools = box.tools.map((tool) => [short(tool), "tool"]);
  return [[kind, "note"], [short(box.label), "name"], [typesOf(box), "note"], ...tools].filter(([text]) => text);
}

/** A plain tool is listed in each agent that has it. As boxes, shared tools would make a web of arrows. */
function withToolsListed({ boxes, arrows }) {
  const isPlain = (box) => box.kind === "tool" && !arrows.some((arrow) => arrow.source === box.id);
  const plain = new Map(boxes.filter(isPlain).map((box) => [box.id, box.label]));
  const [listed, drawn] = [true, false].map((wanted) => arrows.filter((arrow) => plain.has(arrow.target) === wanted));
  const named = (arrow) => plain.get(arrow.target) + (arrow.label && ` (${arrow.label})`);
  const withTools = (box) => ({ ...box, tools: listed.filter((arrow) => arrow.source === box.id).map(named) });
  return { boxes: boxes.filter((box) => !plain.has(box.id)).map(withTools), arrows: drawn };
}

function leaf(box) {
  const lines = linesOf(box);
  const [width, height] = [Math.max(56, ...lines.map((line) => widthOf(...line))) + 28, lines.length * LINE + 14];
  const texts = lines.map(([text, style], at) => svg("text", { class: style, x: width / 2, y: 20 + at * LINE }, text));
  return { width, height, parts: [svg("rect", { width, height, rx: box.kind === "terminal" ? height / 2 : 9 }), ...texts] };
}

function group(box, outline) {
  const inner = level(box.id, outline);
  const title = [short(box.label), typesOf(box)].filter(Boolean).join(": ");
  const [width, height] = [Math.max(inner.width, widthOf(title, "name")) + 2 * PAD, inner.height + TITLE + PAD];
  const inside = svg("g", { transform: `translate(${(width - inner.width) / 2},${TITLE})` }, inner.parts);
  return { width, height, parts: [svg("rect", { width, height, rx: 12 }), svg("text", { class: "group", x: PAD, y: 22 }, title), inside] };
}

/** A line through the points, with its corners rounded. */
function pathThrough(points) {
  const toward = (from, to) => {
    const share = Math.min(0.5, 14 / (Math.hypot(to.x - from.x, to.y - from.y) || 1));
    return `${from.x + (to.x - from.x) * share},${from.y + (to.y - from.y) * share}`;
  };
  const corners = points.slice(1, -1).map((point, at) => `L${toward(point, points[at])} Q${point.x},${point.y} ${toward(point, points[at + 2])}`);
  return `M${points[0].x},${points[0].y} ${corners.join(" ")} L${points.at(-1).x},${points.at(-1).y}`;
}

function drawArrow({ kind, label, points, x, y }) {
  const path = svg("path", { class: `arrow ${kind}`, d: pathThrough(points), "marker-end": "url(#head)" });
  return svg("g", {}, path, label && svg("text", { class: "note label", x, y: y + 4 }, label));
}

/** The boxes directly inside `parent`. An arrow from or to a box deeper down is drawn at the box that holds it. */
function level(parent, outline) {
  const boxes = outline.boxes.filter((box) => box.parent === parent);
  const holder = (id) => {
    const box = outline.boxes.find((each) => each.id === id);
    return box && (box.parent === parent ? id : holder(box.parent));
  };
  const arrows = outline.arrows
    .map((arrow) => ({ ...arrow, from: holder(arrow.source), to: holder(arrow.target), label: short(arrow.label) }))
    .filter(({ source, from, to, target }) => from && to && (from !== to || (source === from && target === to)));
  const graph = new dagre.graphlib.Graph({ multigraph: true });
  graph.setGraph({ nodesep: 28, ranksep: 52, edgesep: 20 });
  for (const box of boxes) graph.setNode(box.id, box.kind === "graph" ? group(box, outline) : leaf(box));
  for (const [at, arrow] of arrows.entries()) {
    if (arrow.label) Object.assign(arrow, { width: widthOf(arrow.label, "note") + 8, height: 16, labelpos: "c" });
    graph.setEdge(arrow.from, arrow.to, arrow, String(at));
  }
  dagre.layout(graph);

  // Dagre aims at a box's centre, which from the side would cut across its neighbours.
  for (const { from, to, points } of arrows.filter((arrow) => arrow.from !== arrow.to)) {
    points.splice(0, 1, ...port(graph.node(from), points[1], graph));
    points.splice(-1, 1, ...port(graph.node(to), points.at(-2), graph).reverse());
  }
  const drawn = boxes.map((box) => {
    const { x, y, width, height, parts } = graph.node(box.id);
    const transform = `translate(${x - width / 2},${y - height / 2})`;
    return svg("g", { "data-kind": box.kind, transform }, svg("title", {}, box.label), parts);
  });
  const points = arrows.flatMap((arrow) => arrow.points);
  const extent = (axis, size) => Math.max(graph.graph()[size], ...points.map((point) => point[axis] + 2));
  return { width: extent("x", "width"), height: extent("y", "height"), parts: [...arrows.map(drawArrow), ...drawn] };
}

/** Where an arrow leaves a box for a point, and where it is clear of every box in that rank. */
function port(box, point, graph) {
  const rank = graph.nodes().map((id) => graph.node(id)).filter((each) => each.y === box.y);
  const x = box.x + Math.max(-box.width / 3, Math.min(box.width / 3, point.x - box.x));
  const at = (distance) => ({ x, y: box.y + Math.sign(point.y - box.y) * distance });
  return [at(box.height / 2), at(Math.max(...rank.map((each) => each.height)) / 2 + 10)];
}

function drawing({ name, outline }) {
  const { width, height, parts } = level(null, withToolsListed(outline));
  const labels = new Map(outline.boxes.map((box) => [box.id, box.label]));
  const told = outline.arrows.map((each) => `${labels.get(each.source)} to ${labels.get(each.target)}`).join("; ");
  const head = { id: "head", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" };
  const size = { width: width + 4, height: height + 4, viewBox: `-2 -2 ${width + 4} ${height + 4}` };
  return svg("svg", { ...size, role: "img", "aria-label": `${name}: ${told}` }, svg("marker", head, svg("path", { d: "M0,0 8,4 0,8z" })), parts);
}

export function graphView({ root, query, signal }) {
  const canvas = h("div.card.scrolls.graph", { tabindex: 0 });
  const options = root.roots.map((name) => h("option", { selected: name === query.root, value: name }, name));
  const choice = h("select", { "aria-label": "Root", hidden: options.length < 2, onchange }, options);
  const fit = h("input", { type: "checkbox", checked: true, onchange: () => canvas.classList.toggle("actual", !fit.checked) });
  function onchange() {
    remember({ root: choice.value });
    draw();
  }
  const draw = () =>
    repeat(signal, async () => {
      const chosen = await get("root", { name: choice.value });
      if (chosen.name === choice.value) canvas.replaceChildren(drawing(chosen));
      return true;
    });
  draw();
  const legend = h("p.muted", {}, "Dashed arrows are branches, dotted ones carry only data, and pale ones lead to what an agent can call.");
  return [h("div.title", {}, h("h1", {}, "Graph"), choice, h("span.spacer"), h("label.check", {}, fit, "Fit to the page")), canvas, legend];
}
