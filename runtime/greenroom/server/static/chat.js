// Conversations, and one of them whole: a session with an agent, or a form that starts a graph.

import { get, getPage, post, repeat, report, runPath } from "./api.js";
import { inputForm, messageForm, start } from "./composer.js";
import { count, form, h, newId, plural, reconcile, when, withQuery } from "./dom.js";
import { isOver, turn } from "./turn.js";

const [FIRST_TURNS, MORE_TURNS, SESSIONS] = [30, 100, 30];
const sessionLink = (session, root) => withQuery(`#/chat/${encodeURIComponent(session)}`, { root });
const newSession = () => `chat-${newId()}`;
/** The list of conversations stays as it was while one after another is opened. */
const listing = { text: "", pages: 1 };

function conversations(current, signal) {
  const [links, none] = [h("div.sessions"), h("small.muted")];
  const more = h("button.small", { hidden: true, onclick: () => load({ pages: listing.pages + 1 }).catch(report) }, "Show more");
  const oninput = () => load({ text: search.value, pages: 1 }).catch(report);
  const search = h("input", {
    type: "search",
    "aria-label": "Search chats",
    placeholder: "Search chats",
    maxlength: 256,
    value: listing.text,
    oninput,
  });
  const link = ({ session, title, root, runs, updated_at }) =>
    h(
      "a",
      { href: sessionLink(session), title: `${session} · ${when(updated_at)}`, "aria-current": session === current && "page" },
      h("span", {}, title || session),
      h("small", {}, `${root} · ${plural(runs, "turn")}`),
    );
  let latest = 0;
  async function load(changes) {
    Object.assign(listing, changes);
    const [mine, found] = [++latest, []];
    let next = { text: listing.text, limit: SESSIONS };
    for (let left = listing.pages; left && next; left--) {
      const page = await getPage("sessions", next);
      found.push(...page.items);
      next = page.next;
    }
    if (mine !== latest) return;
    reconcile(links, found, (each) => `${each.session} ${each.runs}`, link);
    [more.hidden, none.textContent] = [!next, !found.length && listing.text ? "Nothing matches." : ""];
  }
  repeat(signal, load);
  const open = matchMedia("(min-width: 721px)").matches;
  return h("details.conversations", { open }, h("summary", {}, "Conversations"), h("div", {}, search, links, none, more));
}

/** Keeps the page at its end as it grows, unless the reader has scrolled up. Returns a switch for that. */
function followEnd(element, signal) {
  let [following, last] = [true, scrollY];
  const toEnd = () => scrollTo(0, document.documentElement.scrollHeight);
  function onscroll() {
    const atEnd = innerHeight + scrollY > document.documentElement.scrollHeight - 40;
    [following, last] = [atEnd || (following && scrollY >= last), scrollY];
  }
  const observer = new ResizeObserver(() => following && toEnd());
  observer.observe(element);
  addEventListener("scroll", onscroll, { signal });
  signal.addEventListener("abort", () => observer.disconnect());
  return (wanted) => {
    following = wanted;
    if (following) toEnd();
  };
}

/** A stored message as a client may send it. */
const sendable = ({ role, content }) => ({
  role,
  content: content.map(({ type, text, data, media_type, name }) => ({ type, text, data, media_type, name })),
});

function conversation(root, session, firstPage, signal) {
  const path = `sessions/${encodeURIComponent(session)}/turns`;
  const draft = `greenroom:${location.pathname}:${root.tenant}:${root.name}:${session}`;
  const turns = h("div.turns", {
    "data-empty": root.input_schema ? `Start ${root.name}` : `Say something to ${root.name}.`,
    onturned: direct,
  });
  const [earlier, stop] = [h("button.small"), h("button.danger", { type: "button", hidden: true, onclick: cancel }, "Stop")];
  const unfinished = () => [...turns.children].filter((each) => !isOver(each.run.status));
  let [before, remaining] = [null, firstPage.total];

  function direct() {
    const [active] = unfinished();
    for (const each of turns.children) each.watch(each === active);
    if (!active && document.activeElement === stop) composer.querySelector("textarea, input, select")?.focus();
    stop.hidden = !active;
  }

  // The latest first, or a queued turn would start when the one ahead of it stops.
  async function cancel() {
    try {
      for (const each of unfinished().reverse())
        await post(`${runPath(each.run.run_id)}/cancel`, { reason: "Stopped from the console." });
    } catch (error) {
      composer.querySelector(".problem").textContent = `It may not have stopped: ${error.message}`;
    }
  }

  /** Each `source` of turns remembers its own lost reply. */
  async function send(input, source = draft) {
    // A graph's run stands alone, unless it continues a session that is there already.
    const alone = root.input_schema && !turns.children.length;
    const id = await start(source, { input, root: root.name, ...(!alone && { session, on_busy: "queue" }) });
    if (signal.aborted) return;
    if (alone) location.hash = `#/${runPath(id)}`;
    else stayAtEnd(true);
  }

  async function sendAgain(id) {
    const { input } = await get(runPath(id));
    await send(root.input_schema || typeof input === "string" ? input : input.map(sendable), `${draft}:${id}`);
  }

  function prepend({ items, next }) {
    turns.prepend(...items.map((each) => turn(each, signal, sendAgain)).reverse());
    [before, remaining] = [next?.before, remaining - items.length];
    [older.hidden, earlier.textContent] = [!before, `Show earlier turns (${count(remaining)})`];
    direct();
  }

  async function showEarlier() {
    const page = await getPage(path, { before, limit: MORE_TURNS });
    const anchor = turns.firstElementChild;
    const { top } = anchor.getBoundingClientRect();
    stayAtEnd(false);
    prepend(page);
    scrollBy(0, anchor.getBoundingClientRect().top - top);
  }

  /** Takes in what any tab or program has added or changed. */
  async function catchUp() {
    const [known, runs] = [new Map([...turns.children].map((each) => [each.run.run_id, each])), []];
    for (let next = { session, limit: FIRST_TURNS }; next && !runs.some((run) => known.has(run.run_id));) {
      const page = await getPage("runs", next);
      runs.push(...page.items);
      next = page.next;
    }
    for (const { run_id, status, updated_at } of runs) {
      const { run } = known.get(run_id) ?? {};
      if (run && (!isOver(status) || status !== run.status || `${updated_at}` !== `${run.updated_at}`))
        known.get(run_id).refresh();
    }
    const newest = runs.findIndex((run) => known.has(run.run_id));
    for (const { run_id } of runs.slice(0, newest < 0 ? undefined : newest).reverse()) {
      turns.append(turn(await get(`${runPath(run_id)}/turn`), signal, sendAgain));
    }
    direct();
  }

  const older = form("form.earlier", showEarlier, earlier);
  const composer = (root.input_schema ? inputForm : messageForm)(draft, send, stop, root.input_schema);
  const stayAtEnd = followEnd(turns, signal);
  prepend(firstPage);
  repeat(signal, catchUp);
  return [older, turns, composer];
}

export function chatView({ root, id, query, signal }) {
  // With no session named, the one that this tab was last in.
  const last = `greenroom:${location.pathname}:${root.tenant}:chat`;
  const [session, wanted] = id ? [id, query.root] : (JSON.parse(sessionStorage.getItem(last)) ?? [newSession()]);
  sessionStorage.setItem(last, JSON.stringify([session, wanted]));
  history.replaceState(null, "", sessionLink(session, wanted));

  const roots = h(
    "select",
    { "aria-label": "Root", hidden: root.roots.length < 2, onchange: begin },
    root.roots.map((name) => h("option", { value: name }, name)),
  );
  function begin() {
    location.hash = sessionLink(newSession(), root.roots.length > 1 && roots.value);
  }
  const body = h("div.conversation");
  repeat(signal, async () => {
    const page = await getPage(`sessions/${encodeURIComponent(session)}/turns`, { limit: FIRST_TURNS });
    const name = page.items[0]?.run.root ?? wanted ?? root.name;
    const served = root.roots.includes(name);
    const own = served ? await get("root", { name }) : { ...root, name };
    if (signal.aborted) return;
    roots.value = served ? name : root.name;
    body.replaceChildren(...conversation(own, session, page, signal));
    if (!served)
      body.lastChild.replaceWith(h("p.muted", {}, `This server does not run ${name}, so the conversation cannot go on here.`));
    body.classList.toggle("starter", Boolean(own.input_schema));
    if (document.activeElement.matches("body, main")) body.querySelector("[autofocus]")?.focus({ preventScroll: true });
    return true;
  });
  const head = h("div.title", {}, h("h1", {}, "Chat"), h("span.spacer"), h("button", { onclick: begin }, "New chat"));
  return [h("div.chat", {}, h("aside", {}, head, roots, conversations(session, signal)), body)];
}
