// What a model or a program gave, made readable. All of it stays text.

import { h } from "./dom.js";
import { isRecord } from "./fields.js";

const TAGS = new Set("p br hr blockquote pre code em strong s span a ul ol li table thead tbody tr th td".split(" "));
const MAX_DEPTH = 6;

function node(given) {
  if (typeof given === "string") return given;
  const { tag, href, start, align } = given;
  const children = given.children.map(node);
  // A reply's headings rank below the page's own.
  if (/^h[1-6]$/.test(tag)) return h(`h${Math.min(6, Number(tag[1]) + 3)}`, {}, children);
  if (tag === "a") return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
  return h(TAGS.has(tag) ? tag : "span", { start, "data-align": align }, children);
}

/** The server's tree of a reply's Markdown. With none, the text is shown as it is. */
export const markdown = (tree, text) => (tree ? h("div.markdown", {}, tree.map(node)) : h("div.verbatim", {}, text));

/** A typed value: fields by name, lists by item, and text with its line breaks. */
export function typed(value, depth = 0) {
  if (typeof value === "string" && value) return h("span.verbatim", {}, value);
  const parts = depth < MAX_DEPTH && (Array.isArray(value) || isRecord(value)) ? Object.entries(value) : [];
  if (!parts.length) return h("span.code", {}, JSON.stringify(value));
  if (Array.isArray(value))
    return h(
      "ul.typed",
      {},
      value.map((each) => h("li", {}, typed(each, depth + 1))),
    );
  return h(
    "dl.typed",
    {},
    parts.flatMap(([name, each]) => [h("dt", {}, name), h("dd", {}, typed(each, depth + 1))]),
  );
}
