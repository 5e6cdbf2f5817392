// Form controls made from a JSON Schema. The server has the last word on what fits.

import { parse } from "./api.js";
import { h } from "./dom.js";

// Beyond these, a value is easier to edit as JSON.
const [MAX_DEPTH, MAX_ITEMS] = [6, 50];
const INVISIBLE = /(?![\t\n\r])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const escaped = (character) =>
  character
    .split("")
    .map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`)
    .join("");
/** JSON with invisible characters spelled out, so that what is approved is what was seen. */
export const literal = (value) => JSON.stringify(value, null, 2).replace(INVISIBLE, escaped);

export const isRecord = (value) => Object.prototype.toString.call(value) === "[object Object]";
const isPlainText = (value) => typeof value === "string" && value.search(INVISIBLE) < 0 && !value.includes("\r");
const small = (label, name, onclick) => h("button.small", { type: "button", "aria-label": `${label} ${name}`, onclick }, label);
const hint = (schema) => schema.description && h("small.muted", {}, schema.description);
const changed = (element) => element.dispatchEvent(new Event("input", { bubbles: true }));

// Each editor below is {element, edited, read}. Its `place` is {root, label, path, depth}:
// the whole schema, the name on the screen, the name in messages, and how far down it is.
const below = (place, label, path) => ({ ...place, label, path, depth: place.depth + 1 });

function resolve(schema, root) {
  const name = schema.$ref?.match(/^#\/\$defs\/(.+)$/)?.[1];
  return { ...root.$defs?.[name], ...schema };
}

function typedJson(input, path, numeric) {
  try {
    JSON.parse(input.value, (_, value) => {
      if (value === Infinity || value === -Infinity) throw new RangeError();
    });
    return parse(input.value);
  } catch (error) {
    input.focus();
    if (error instanceof RangeError) throw new Error(`${path} has a number that is too large.`);
    throw new Error(`${path} must be ${numeric ? "a number, such as 12.5" : 'JSON, such as "text" or [1, 2]'}.`);
  }
}

/** A control that shows `value` exactly. `read` is called only when it is not empty. */
function control(schema, value, path) {
  const choices = schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
  const chosen = choices?.findIndex((each) => literal(each) === literal(value ?? null));
  if (choices && (value == null || chosen >= 0)) {
    const wording = (choice) => (typeof choice === "boolean" ? (choice ? "Yes" : "No") : String(choice));
    const options = choices.map((each, at) => h("option", { value: at, selected: at === chosen }, wording(each)));
    const input = h("select", {}, h("option", { value: "" }, "Choose…"), options);
    return { input, read: () => choices[input.value] };
  }
  if (schema.type === "string" && isPlainText(value ?? "")) {
    const input = h("textarea", { rows: 1 }, value);
    return { input, read: () => input.value };
  }
  const numeric = schema.type === "number" || schema.type === "integer";
  const text = value == null ? "" : literal(value);
  const input = numeric
    ? h("input", { inputmode: "decimal", value: text })
    : h("textarea.code", { rows: 1, placeholder: "JSON", spellcheck: "false" }, text);
  return { input, read: () => typedJson(input, path, numeric) };
}

function single(outer, kinds, given, { label, path }, { required, nullable }) {
  // A Decimal is a number or a string. It is easier to edit without its quotes, and only as text keeps every digit.
  const decimal = kinds.length > 1 && kinds.every((each) => ["number", "string"].includes(each.type));
  const exact = (typed) => (decimal && typed instanceof Number && `${typed}`.length > 15 ? `${typed}` : typed);
  const schema = kinds.length === 1 ? kinds[0] : decimal && typeof given === "string" ? { type: "string" } : {};
  const { input, read: readInput } = control(schema, given === undefined ? outer.default : given, path);
  const first = input.value;
  const edited = () => input.value !== first;
  function read() {
    if (!edited() && (given !== undefined || !required)) return given;
    if (input.value !== "") return exact(readInput());
    if (nullable) return null;
    if (schema.type === "string" && !schema.enum) return "";
    if (!required && given === undefined) return undefined;
    input.focus();
    throw new Error(`Fill in ${path}.`);
  }
  input.ariaLabel = path;
  input.addEventListener("input", () => input.classList.toggle("edited", given !== undefined && edited()));
  return { element: h("label", {}, label, input, hint(outer)), edited, read };
}

function record(schema, given, place) {
  const parts = Object.entries(schema.properties).map(([name, each]) => {
    const path = place.depth ? `${place.path}.${name}` : name;
    const value = given && Object.hasOwn(given, name) ? given[name] : undefined;
    return [name, editor(each, value, below(place, name, path), schema.required?.includes(name))];
  });
  const values = (chosen) => Object.fromEntries(chosen.map(([name, part]) => [name, part.read()]));
  const unlisted = Object.entries(given ?? {}).filter(([name]) => !Object.hasOwn(schema.properties, name));
  const others = unlisted.length > 0 && h("pre", {}, literal(Object.fromEntries(unlisted)));
  return {
    element: h(
      "div.fields",
      {},
      parts.map(([, part]) => part.element),
      others,
    ),
    edited: () => parts.some(([, part]) => part.edited()),
    read: () => ({ ...given, ...values(parts) }),
    edits: () => values(parts.filter(([, part]) => part.edited())),
  };
}

function list(schema, given, place) {
  const items = new Set();
  let [made, resized] = [0, false];
  function add(value) {
    const path = `${place.path} ${++made}`;
    const item = editor(schema.items, value, below(place, "", path), true);
    function remove() {
      items.delete(item);
      row.remove();
      resized = true;
      more.focus();
      changed(more);
    }
    const row = h("div.item", {}, item.element, small("Remove", path, remove));
    items.add(item);
    more.before(row);
    return row;
  }
  const more = small("Add", `to ${place.path}`, () => {
    add(undefined).querySelector("input, select, textarea, button").focus();
    resized = true;
    changed(more);
  });
  const element = h("div.items", {}, more);
  for (const value of given ?? []) add(value);
  return {
    element,
    edited: () => resized || [...items].some((item) => item.edited()),
    read: () => [...items].map((item) => item.read()),
  };
}

/** A record or a list under its name. One that may be left out is built only when it is there, as it may hold itself. */
function group(build, outer, given, { label, path }, { required, nullable }) {
  const value = given === undefined ? outer.default : given;
  const optional = nullable || (!required && value == null);
  const first = value == null && optional ? null : build(value);
  let inner = first;
  const body = h("div");
  const toggle = small("", path, () => {
    inner = inner ? null : (first ?? build(undefined));
    show();
    changed(toggle);
  });
  function show() {
    toggle.textContent = inner ? "Clear" : "Set";
    toggle.ariaLabel = `${toggle.textContent} ${path}`;
    body.replaceChildren(inner?.element ?? h("span.muted", {}, "None"));
  }
  show();
  const edited = () => inner !== first || Boolean(inner?.edited());
  function read() {
    if (!edited() && (given !== undefined || !required)) return given;
    return inner ? inner.read() : nullable ? null : undefined;
  }
  const legend = (label || optional) && h("legend", {}, label, optional && toggle);
  return { element: h("fieldset", {}, legend, hint(outer), body), edited, read };
}

function editor(declared, given, place, required) {
  const outer = resolve(declared, place.root);
  const choices = (outer.anyOf ?? [outer]).map((each) => resolve(each, place.root));
  const kinds = choices.filter((each) => each.type !== "null");
  const presence = { required, nullable: kinds.length < choices.length };
  const schema = kinds.length === 1 && place.depth < MAX_DEPTH ? kinds[0] : {};
  const value = (given === undefined ? outer.default : given) ?? undefined;
  const fitsRecord = Object.keys(schema.properties ?? {}).length && isRecord(value ?? {});
  const fitsList = isRecord(schema.items) && !schema.prefixItems && Array.isArray(value ?? []) && !(value?.length > MAX_ITEMS);
  const build = fitsRecord ? record : fitsList ? list : null;
  if (!build) return single(outer, kinds, given, place, presence);
  return group((shown) => build(schema, shown, place), outer, given, place, presence);
}

/** Controls for a value of this schema, at any depth. Whatever was not edited is read back exactly as given. */
export function fields(declared, given, label) {
  const [schema, place] = [resolve(declared, declared), { root: declared, label, path: label, depth: 0 }];
  if (Object.keys(schema.properties ?? {}).length) return record(schema, given, place);
  const only = editor(declared, given, place, true);
  return { ...only, edits: only.read };
}
