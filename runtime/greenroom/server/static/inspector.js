// One step in full: what it took, what it gave, and for a model, the exact request.

import { get, runPath } from "./api.js";
import { badge, count, dollars, fact, h, plural, runLink, said, shown } from "./dom.js";
import { titleOf } from "./timeline.js";

const LATEST_MESSAGES = 20;

/** Its content is made when it is first opened. */
function folded(title, content) {
  const ontoggle = () => details.children.length === 1 && details.append(...[content()].flat());
  const details = h("details", { ontoggle }, h("summary", {}, title));
  return details;
}

function blockText(block) {
  if (block.type === "tool_call") return `→ ${block.name}(${block.arguments})`;
  if (block.type === "tool_result") return `← ${block.name}: ${block.content.map(blockText).join("")}`;
  if (block.type === "reasoning") return `(reasoning) ${block.text}`;
  return block.text ?? `[${block.name ?? block.media_type ?? block.type}]`;
}

const messageText = (message) => message.content.map(blockText).join("\n");
const messageFact = (message) => fact(message.role, messageText(message));

function requestParts(request) {
  const { model, served_model, settings, tools, messages } = request;
  const earlier = messages.slice(0, -LATEST_MESSAGES);
  return h(
    "section.request",
    {},
    h("h2", {}, `Request to ${model}`, served_model !== model && ` (served by ${served_model})`),
    Object.keys(settings).length > 0 && fact("Settings", settings),
    tools.length > 0 && folded(plural(tools.length, "tool"), () => tools.map((tool) => fact(tool.name, `${tool.description}\n${shown(tool.parameters)}`))),
    earlier.length > 0 && folded(plural(earlier.length, "earlier message"), () => earlier.map(messageFact)),
    messages.slice(earlier.length).map(messageFact),
    folded("As JSON", () => h("pre", {}, shown(request))),
  );
}

/** What only the journal has. A tool's events have all of its input and output. */
async function recorded(run, step) {
  if (step.kind === "model") {
    if (step.status === "running") return [h("p.muted", {}, "The request is recorded when the call ends.")];
    return (await get(`${runPath(run)}/requests`, { address: step.address, first: step.first, last: step.cursor })).map(requestParts);
  }
  if (step.run) return [h("p", {}, "This is the run ", runLink(step.run))];
  if (step.arguments || !step.cursor) return [];
  const { inputs, output, state } = await get(`${runPath(run)}/steps/${step.cursor}`);
  return [
    ...inputs.map(({ source, value }) => fact(source ? `Input from ${source.split("/").at(-1)}` : "Input", said(value))),
    step.kind === "agent" && !inputs.length && h("p.muted", {}, "This agent's input is in the request of its first model call."),
    step.status === "completed" && fact("Output", said(output)),
    ...Object.entries(state).map(([field, [operation, value]]) => fact(`State: ${operation} ${field}`, value)),
  ].filter(Boolean);
}

function heard(step) {
  const { usage, error } = step;
  const facts = {
    Error: error?.traceback || error?.message,
    ...Object.fromEntries(Object.entries(step.arguments ?? {}).map(([name, value]) => [`Argument: ${name}`, shown(value) || '""'])),
    Reasoning: step.reasoning,
    Reply: step.message ? messageText({ content: step.message.content.filter((block) => block.type !== "reasoning") }) : step.text,
    Result: step.result,
    Emitted: step.emitted.length && step.emitted,
    Tokens: usage && `${count(usage.input_tokens)} in (${count(usage.cached_tokens)} cached), ${count(usage.output_tokens)} out`,
    Cost: usage?.cost && dollars(usage.cost),
  };
  return Object.entries(facts).filter(([, value]) => value).map(([title, value]) => fact(title, value));
}

/** `fork` is given a step to run again from. */
export function inspector(run, statusOf, fork) {
  const [name, status, address] = [h("h2"), h("span"), h("p.id.muted")];
  const [live, stored] = [h("div.facts"), h("div.facts")];
  const button = h("button", { onclick: () => fork(step) }, "Fork from here");
  const body = h("div.padded", { hidden: true }, h("div.title", {}, name, status, h("span.spacer"), button), address, live, stored);
  const hint = h("p.empty", {}, "Choose a step to see its input and output.");
  let step, painted, asked;
  let reading = Promise.resolve();

  // One request at a time, so holding an arrow key down asks only for the step that it stops at.
  async function read(version) {
    if (version !== asked) return;
    const again = () => h("button", { onclick: () => read(version) }, "Try again");
    const parts = await recorded(run, step).catch((error) => [h("p.problem", {}, error.message, " ", again())]);
    if (version === asked) stored.replaceChildren(...parts);
  }

  function show(chosen = step) {
    if (!(step = chosen)) return;
    const version = `${step.address} ${step.cursor} ${statusOf(step)}`;
    const liveVersion = [version, step.text.length, step.reasoning.length, step.emitted.length].join();
    if (painted === liveVersion) return;
    painted = liveVersion;
    [hint.hidden, body.hidden] = [true, false];
    [name.textContent, address.textContent] = [titleOf(step), step.address];
    status.replaceChildren(badge(statusOf(step)));
    live.replaceChildren(...heard(step));
    if (asked === version) return;
    asked = version;
    stored.replaceChildren();
    reading = reading.then(() => read(version));
  }

  return { element: h("section.card.inspector", { "aria-label": "Step" }, hint, body), show };
}
