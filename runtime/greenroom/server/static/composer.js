// Where a turn is written. What is typed or attached is kept until the server has it.

import { post } from "./api.js";
import { form, h, newId } from "./dom.js";
import { fields } from "./fields.js";
import { chip } from "./turn.js";

const IMAGES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
/** By draft, the attachments of messages and the forms of graphs. They last until a reload, and text lasts longer. */
const kept = new Map();
const hash = (text) => [...text].reduce((sum, each) => (Math.imul(sum, 31) + each.codePointAt(0)) | 0, 0);

/** Starts a run. Sending the same thing again after a lost reply, or a reload, reaches the run of the first try. */
export async function start(draft, body) {
  const [slot, content] = [`${draft}:unconfirmed`, String(hash(JSON.stringify(body)))];
  const [last, earlier] = sessionStorage.getItem(slot)?.split(" ") ?? [];
  const run_id = last === content ? earlier : newId();
  sessionStorage.setItem(slot, `${content} ${run_id}`);
  try {
    await post("runs", { ...body, run_id });
  } catch (error) {
    if (error.status === 413) throw new Error(`${error.message} For larger attachments, raise the server's --max-body.`);
    throw error.status ? error : new Error("No reply came from the server. Send it again: it will not be sent twice.");
  }
  sessionStorage.removeItem(slot);
  return run_id;
}

/** A file as a part of a message. A browser gives many kinds of text a wrong type or none, so the content decides. */
async function partOf(file) {
  if (!file.size) throw new Error(`${file.name} is empty.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const data = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  if (IMAGES.includes(file.type)) return { type: "image", data, media_type: file.type };
  if (file.type === "application/pdf") return { type: "file", data, media_type: file.type, name: file.name };
  if (file.type.startsWith("audio/")) return { type: "audio", data, media_type: file.type };
  if (!/[\0\ufffd]/.test(await file.text())) return { type: "file", data, media_type: "text/plain", name: file.name };
  throw new Error(`${file.name} is not an image, a PDF, audio or text in UTF-8.`);
}

/** For an agent. `send` takes a turn's input, and `stop` is a button to put beside Send. */
export function messageForm(draft, send, stop) {
  const shared = kept.get(draft) ?? kept.set(draft, { files: new Set() }).get(draft);
  const { files } = shared;
  const [chips, picker] = [h("div.attachments"), h("input", { type: "file", multiple: true, hidden: true, onchange })];
  const save = () => sessionStorage.setItem(draft, box.value);

  function attach(added) {
    for (const file of added) files.add(file);
    const button = (file) =>
      h("button", { type: "button", "aria-label": `Remove ${file.name}`, onclick: () => remove(file) }, "×");
    chips.replaceChildren(...[...files].map((file) => chip(file, button(file))));
  }
  function remove(file) {
    files.delete(file);
    attach([]);
    box.focus();
  }
  function onchange() {
    attach(picker.files);
    picker.value = "";
    box.focus();
  }
  function take(event) {
    const given = (event.clipboardData ?? event.dataTransfer).files;
    if (given.length) event.preventDefault();
    attach(given);
  }
  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    element.requestSubmit();
  }
  async function submit() {
    const [text, attached] = [box.value, [...files]];
    if (!text.trim() && !attached.length) return;
    const parts = await Promise.all(attached.map(partOf));
    await send(parts.length ? { role: "user", content: [...(text ? [{ type: "text", text }] : []), ...parts] } : text);
    shared.clear(text, attached);
  }
  // The newest form clears what was sent, since the chat may have been opened again before the reply came.
  shared.clear = (text, attached) => {
    // What was typed or attached meanwhile stays.
    if (box.value.startsWith(text)) box.value = box.value.slice(text.length);
    for (const file of attached) files.delete(file);
    attach([]);
    save();
  };

  const attributes = { "aria-label": "Message", placeholder: "Message", rows: 1, autofocus: true };
  const box = h(
    "textarea",
    { ...attributes, onkeydown, oninput: save, onpaste: take, ondrop: take },
    sessionStorage.getItem(draft),
  );
  const buttons = [
    h("button", { type: "button", onclick: () => picker.click() }, "Attach"),
    stop,
    h("button.primary", {}, "Send"),
  ];
  const element = form("form.composer", submit, chips, box, picker, buttons);
  attach([]);
  return element;
}

/** For a graph: fields for its input type. */
export function inputForm(draft, send, stop, schema) {
  const input = kept.get(draft) ?? kept.set(draft, fields(schema, undefined, "Input")).get(draft);
  const button = h("button.primary", {}, "Start");
  // The fields keep their values, so only an edit shows that another run is wanted.
  async function submit() {
    await send(input.read());
    button.disabled = true;
  }
  const element = form("form.card.padded", submit, input.element, h("div.actions", {}, button, stop));
  element.addEventListener("input", () => (button.disabled = false));
  return element;
}
