// Runs the protocol's own client, whose verifier throws on an illegal stream.
// Reads {url, key, thread, messages, resume} from stdin, and prints the events and the messages it ends up with.
import { json } from "node:stream/consumers";
import { HttpAgent } from "@ag-ui/client";

const { url, key, thread, messages, resume } = await json(process.stdin);
const headers = { Authorization: `Bearer ${key}` };
const agent = new HttpAgent({ url, headers, threadId: thread, initialMessages: messages });
const events = [];
await agent.runAgent(resume ? { resume } : {}, { onEvent: ({ event }) => void events.push(event) });
console.log(JSON.stringify({ events, messages: agent.messages }));
