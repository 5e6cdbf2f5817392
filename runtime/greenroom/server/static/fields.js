// Form controls made from a JSON Schema. The server has the last word on what fits.

import { parse } from "./api.js";
import { h } from "./dom.js";

const INVISIBLE = /(?![\t\n\r])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const escaped = (character) =>
  character.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join("");
/** JSON with invisible characters spelled out, so that what is approved is what was seen. */
const literal = (value) => JSON.stringify(value, null, 2).replace(INVISIBLE, escaped);

function resolve(schema, root) {
  const name = schema.$ref?.match(/^#\/\$defs\/(.+)$/)?.[1];
  return { ...root.$defs?.[name], ...schema };
}

/** `read` is called only when the control is not empty. */
function control(schema, value, label) {
  const choices = schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
  if (choices) {
    const wording = (choice) => (typeof choice === "boolean" ? (choice ? "Yes" : "No") : String(choice));
    const options = choices.map((each, at) => h("option", { value: at, selected: literal(each) === literal(value ?? null) }, wording(each)));
    const input = h("select", {}, h("option", { value: "" }, "Choose…"), options);
    return { input, read: () => choices[input.value] };
  }
  if (schema.type === "string" && String(value).search(INVISIBLE) < 0 && !String(value).includes("\r")) {
    const input = h("textarea", { rows: 1 }, String(value ?? ""));
    return { input, read: () => input.value };
  }
  const numeric = schema.type === "number" || schema.type === "integer";
  const text = value == null ? "" : literal(value);
  const input = numeric
    ? h("input", { inputmode: "decimal", value: text })
    : h("textarea.code", { rows: 1, placeholder: "JSON", spellcheck: "false" }, text);
  function read() {
    try {
      return parse(input.value);
    } catch {
      input.focus();
      throw new Error(`${label} must be ${numeric ? "a number, such as 12.5" : 'JSON, such as "text" or [1, 2]'}.`);
    }
  }
  return { input, read };
}

function field(declared, root, given, label, required) {
  const outer = resolve(declared, root);
  const kinds = (outer.anyOf ?? [outer]).map((each) => resolve(each, root));
  const solid = kinds.filter((each) => each.type !== "null");
  // A Decimal is a number or a string. It is easier to edit without its quotes, and only as text keeps every digit.
  const scalar = solid.every((each) => ["number", "string"].includes(each.type));
  const textual = scalar && typeof given === "string";
  const exact = (typed) => (scalar && solid.length > 1 && typed instanceof Number && `${typed}`.length > 15 ? `${typed}` : typed);
  const schema = solid.length === 1 ? solid[0] : textual ? { type: "string" } : {};
  const { input, read: readInput } = control(schema, given === undefined ? outer.default : given, label);
  const first = input.value;
  const edited = () => input.value !== first;
  function read() {
    if (!edited() && (given !== undefined || !required)) return given;
    if (input.value !== "") return exact(readInput());
    if (solid.length < kinds.length) return null;
    if (schema.type === "string" && !schema.enum) return "";
    if (!required && given === undefined) return undefined;
    input.focus();
    throw new Error(`Fill in ${label}.`);
  }
  input.ariaLabel = label;
  const hint = outer.description && h("small.muted", {}, outer.description);
  return { element: h("label", {}, label, input, hint), edited, read };
}

/** An object gets a control for each property. Whatever was not edited is read back exactly as given. */
export function fields(declared, given, label) {
  const schema = resolve(declared, declared);
  if (!Object.keys(schema.properties ?? {}).length) {
    const only = field(declared, declared, given, label, true);
    return { ...only, edits: only.read };
  }
  const parts = Object.entries(schema.properties).map(([name, each]) => [
    name,
    field(each, declared, given?.[name], name, schema.required?.includes(name)),
  ]);
  const values = (chosen) => Object.fromEntries(chosen.map(([name, part]) => [name, part.read()]));
  const unlisted = Object.entries(given ?? {}).filter(([name]) => !Object.hasOwn(schema.properties, name));
  const others = unlisted.length > 0 && h("pre", {}, literal(Object.fromEntries(unlisted)));
  return {
    element: h("div.fields", {}, parts.map(([, part]) => part.element), others),
    edited: () => parts.some(([, part]) => part.edited()),
    read: () => ({ ...given, ...values(parts) }),
    edits: () => values(parts.filter(([, part]) => part.edited())),
  };
}
