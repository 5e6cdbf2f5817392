// A run's events, folded into a tree of steps.

import { nameOf, textOf } from "./dom.js";

const OUTCOMES = { done: "completed", stopped: "cancelled" };
// Live text is timed by another clock than the journal's, and has no cursor of its own.
const LIVE = ["text", "reasoning", "retracted"];

export class Steps {
  all = new Map();
  /** Seconds of work. Pauses are left out, or a day's wait would flatten every bar. */
  clock = 0;
  /** The latest to-do list of the topmost agent that keeps one. */
  plan = null;
  #last = null;
  #idle = true;

  /** The clock as it reads now, for a run that is at work. */
  get now() {
    return this.clock + (this.#idle ? 0 : Math.max(0, Date.now() / 1000 - this.#last));
  }

  #at(address) {
    if (!this.all.has(address)) {
      let parent;
      for (let above = address; !parent && above.includes("/"); parent = this.all.get(above)) {
        above = above.slice(0, above.lastIndexOf("/"));
      }
      const place = { address, name: nameOf(address), parent, children: [], depth: parent ? parent.depth + 1 : 0 };
      const step = { ...place, start: this.clock, kind: "step", status: "running", text: "", reasoning: "", emitted: [] };
      this.all.set(address, step);
      parent?.children.push(step);
      if (parent?.kind === "tool" && step.name === "model") parent.kind = "agent";
    }
    return this.all.get(address);
  }

  /** Returns the step that the event changed. */
  add(event) {
    // A child may end while its parent is idle.
    if (!LIVE.includes(event.type) && event.type !== "child") {
      // No event ends a run that only waits, but its root begins again afterwards.
      const wakes = event.type === "started" && event.kind === "run";
      if (!this.#idle && !wakes) this.clock += Math.max(0, event.at - this.#last);
      [this.#last, this.#idle] = [event.at, event.type === "end"];
    }
    // What a step emits has an address of its own, just below the step's. So has its wait for a child.
    const isBelow = event.type === "custom" || (event.type === "waiting" && !this.all.has(event.address));
    const step = this.#at(isBelow ? event.address.replace(/\/[^/]*$/, "") : event.address);
    if (!LIVE.includes(event.type) && !isBelow) [step.first, step.cursor] = [step.first ?? event.cursor, event.cursor];
    const begin = (fields) => Object.assign(step, { status: "running", end: null, error: null }, fields);
    const end = (status, fields) => Object.assign(step, { status, end: this.clock, error: event.error }, fields);
    switch (event.type) {
      case "started":
        return begin({ kind: event.kind });
      case "tool_call":
        return begin({ kind: step.kind === "agent" ? "agent" : "tool", name: event.name, arguments: event.arguments });
      case "text":
      case "reasoning":
        return Object.assign(step, { agent: event.agent, [event.type]: step[event.type] + event.text });
      case "retracted":
        return Object.assign(step, { text: "", reasoning: "" });
      case "message": {
        const { content, usage } = event.message;
        const calls = content.filter((block) => block.type === "tool_call").map((call) => call.name);
        return end("completed", { agent: event.agent, text: textOf(content), usage, calls, message: event.message });
      }
      case "tool_result": {
        const result = event.result.content.map((block) => block.text ?? `[${block.type}]`).join("");
        return end(event.result.is_error ? "failed" : "completed", { result });
      }
      case "interrupt": {
        const { kind, info } = event.interrupt;
        return end("paused", kind === "approval" ? { kind: "tool", arguments: info.arguments } : {});
      }
      case "child": {
        const child = { kind: "child", run: event.run_id };
        return ["queued", "running"].includes(event.status) ? begin(child) : end(event.status, child);
      }
      case "waiting":
        return Object.assign(step, { setAside: event.set_aside });
      case "custom":
        step.emitted.push(event.data);
        if (step.name === "write_todos" && Array.isArray(event.data?.todos) && !(this.plan?.depth < step.depth)) {
          this.plan = { todos: event.data.todos, depth: step.depth };
        }
        return step;
      case "finished":
        return end(OUTCOMES[event.outcome] ?? event.outcome);
      case "end":
        for (const each of this.all.values()) {
          const open = each.status === "running" || (each.status === "paused" && event.status !== "paused");
          if (open) Object.assign(each, { status: event.status, end: each.end ?? this.clock });
        }
        return end(event.status);
      default:
        return step;
    }
  }
}
