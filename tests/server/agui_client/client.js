// Runs the protocol's own client, whose verifier throws on an illegal stream.
// Reads {url, key, thread, messages, resume} from stdin, and prints a line for each event, then one of its messages.
import { json } from "node:stream/consumers";
import { HttpAgent } from "@ag-ui/client";

const { url, key, thread, messages, resume } = await json(process.stdin);
const headers = { Authorization: `Bearer ${key}` };
const agent = new HttpAgent({ url, headers, threadId: thread, initialMessages: messages });
await agent.runAgent(resume ? { resume } : {}, { onEvent: ({ event }) => console.log(JSON.stringify(event)) });
console.log(JSON.stringify(agent.messages));
