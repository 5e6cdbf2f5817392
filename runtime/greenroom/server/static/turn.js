// One turn of a chat. The server's transcript has what is on record, and events add the text that is still coming.

import { follow, get, parse, post, report, runPath } from "./api.js";
import { keyOf, showInterrupts, TITLES, told } from "./cards.js";
import { markdown, typed } from "./content.js";
import { badge, fact, form, h, reconcile, runLink, when } from "./dom.js";

const REFRESH_MS = 200;
export const isOver = (status) => ["completed", "failed", "cancelled"].includes(status);
const size = (bytes) => (bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
export const chip = (file, ...more) =>
  h("span.attachment", {}, file.name ?? file.media_type ?? "A link", h("small.muted", {}, size(file.size)), more);
const bubble = (agent, content) => h("div.bubble", { "data-agent": agent }, content);

function lineOf(line) {
  if (line.type === "reply") return bubble(line.agent, markdown(line.markdown, line.text));
  const facts = h("div");
  const ontoggle = () => facts.replaceChildren(fact("Arguments", line.arguments), line.result ? fact("Result", line.result) : "");
  const summary = h(
    "summary.badge",
    { "data-status": line.status },
    line.name,
    line.status !== "completed" && ` · ${line.status}`,
  );
  return h("details.call", { ontoggle }, summary, facts);
}

/** A model may write a typed answer as JSON text, which is then not worth showing twice. */
function isWrittenIn(line, output) {
  try {
    return line.type === "reply" && JSON.stringify(parse(line.text)) === JSON.stringify(output);
  } catch {
    return false;
  }
}

/** `sendAgain` starts a new turn with this one's input. */
export function turn(first, signal, sendAgain) {
  const id = first.run.run_id;
  const [replies, coming, answer, notes, waiting] = [
    h("div.replies"),
    h("div.replies"),
    h("div.replies"),
    h("div.notes"),
    h("div.cards"),
  ];
  const [status, again, live] = [h("span"), h("button.small"), new Map()];
  let [shown, following, reading, queued] = [null, null, Promise.resolve(), false];

  function show(transcript) {
    if (JSON.stringify(transcript) === JSON.stringify(shown)) return;
    const { run, output, error, unstopped, interrupts, decisions } = (shown = transcript);
    element.run = run;
    const lines = transcript.lines.filter((line) => typeof output === "string" || !isWrittenIn(line, output));
    reconcile(replies, lines, (line) => `${line.address} ${line.status} ${line.text}`, lineOf);
    showComing();
    // A typed answer, or a tool's direct result, is in no reply's text.
    const direct = run.status === "completed" && output != null && output !== "" && !lines.some((line) => line.text === output);
    answer.replaceChildren(...(direct ? [bubble("answer", typed(output))] : []));
    showInterrupts(waiting, interrupts);
    const carded = new Set([...waiting.children].map((card) => card.key));
    const decided = decisions.filter(({ interrupt }) => !carded.has(keyOf(interrupt)));
    notes.replaceChildren(
      ...decided.map((each) => h("small.muted", {}, `${TITLES[each.interrupt.kind](each.interrupt.info)} ${told(each)}`)),
      ...(error ? [h(run.status === "failed" ? "p.problem" : "p.muted", {}, error.message)] : []),
      ...unstopped.map((address) =>
        h("p.warning", { role: "alert" }, `${address} could not be stopped, and may still take effect.`),
      ),
    );
    status.replaceChildren(run.status === "completed" ? "" : badge(run.status));
    again.textContent = { failed: "Retry", cancelled: "Send again" }[run.status] ?? "";
    element.dispatchEvent(new Event("turned", { bubbles: true }));
  }

  function showComing() {
    const recorded = new Set(shown.lines.map((line) => line.address));
    const addresses = isOver(shown.run.status) ? [] : [...live.keys()].filter((address) => !recorded.has(address));
    coming.replaceChildren(...addresses.map((address) => live.get(address)));
  }

  // In order, and at most one waiting: a busy turn has many events.
  function refresh() {
    if (queued) return;
    queued = true;
    reading = reading
      .then(async () => {
        queued = false;
        show(await get(`${runPath(id)}/turn`));
        await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
      })
      .catch(report);
  }

  function hear({ type, address, agent, text }) {
    if (type === "text" && live.has(address)) {
      live.get(address).firstChild.append(text);
    } else if (type === "text") {
      live.set(address, bubble(agent, h("div.verbatim", {}, text)));
      showComing();
    } else if (type === "retracted") {
      live.delete(address);
      showComing();
    }
    if (!["text", "reasoning", "custom", "started"].includes(type)) refresh();
  }

  /** Only one turn is followed at a time, as a browser has few connections. */
  function watch(wanted) {
    if (wanted === Boolean(following)) return;
    following?.abort();
    following = wanted ? new AbortController() : null;
    if (!wanted) return;
    live.clear();
    follow(id, AbortSignal.any([signal, following.signal]), hear);
  }

  // A failed run carries on from the step that failed, so nothing that it did is done twice.
  async function retry() {
    if (shown.run.status === "failed") return post(`${runPath(id)}/resume`).then(refresh);
    await sendAgain(id);
    again.disabled = true;
  }
  const { input, attachments, run } = first;
  const asked = h(
    "div.bubble.user",
    {},
    input !== "" && typed(input),
    attachments.length > 0 &&
      h(
        "div.attachments",
        {},
        attachments.map((each) => chip(each)),
      ),
  );
  const foot = form("form.actions.foot", retry, status, again, h("small.muted", {}, when(run.created_at), " · ", runLink(id)));
  const element = h("section.turn", { "aria-label": "Turn" }, asked, replies, coming, answer, waiting, notes, foot);
  show(first);
  return Object.assign(element, { refresh, watch });
}
