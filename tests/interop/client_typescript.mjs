// One cell of the client matrix, with the official TypeScript SDK. Prints what it saw, as JSON.
import {
  Client,
  SSEClientTransport,
  StreamableHTTPClientTransport,
} from "@modelcontextprotocol/client";

const { url, revision, headers, prefix, tag, steps } = JSON.parse(process.argv[2]);
const modern = revision >= "2026";
const client = new Client(
  { name: "matrix", version: "1" },
  {
    capabilities: { sampling: {}, ...(steps.includes("elicitation") && { elicitation: {} }) },
    ...(modern
      ? { versionNegotiation: { mode: "auto" } }
      : { supportedProtocolVersions: [revision] }),
  },
);
client.setRequestHandler("sampling/createMessage", async ({ params }) => ({
  role: "assistant",
  model: "none",
  content: { type: "text", text: `about ${params.messages[0].content.text}` },
}));
if (steps.includes("elicitation")) {
  client.setRequestHandler("elicitation/create", async ({ params }) => ({
    action: "accept",
    content: { name: `after ${params.message}` },
  }));
}
const Transport = revision === "2024-11-05" ? SSEClientTransport : StreamableHTTPClientTransport;
const transport = new Transport(new URL(url), { requestInit: { headers } });
await client.connect(transport);
if (transport instanceof SSEClientTransport) {
  // The SDK drops progress that it reads in the same chunk as the result, as a busy machine may.
  const deliver = transport.onmessage;
  transport.onmessage = (...message) => setImmediate(deliver, ...message);
}

const call = async (name, args = {}, options = {}) =>
  (await client.callTool({ name: prefix + name, arguments: args }, options)).content[0]?.text;
const watched = async () =>
  (await client.listResources()).resources.find(({ uri }) => uri.endsWith("watched-resource")).uri;

const run = {
  list: async () => (await client.listTools()).tools.some(({ name }) => name === `${prefix}add`),
  call: () => call("add", { a: 2, b: 3 }),
  elicitation: () => call("greet"),
  sampling: () => call("think"),
  resources: async () => (await client.readResource({ uri: await watched() })).contents[0].text,
  async prompts() {
    const { prompts } = await client.listPrompts();
    const { name } = prompts.find(({ name }) => name === `${prefix}test_prompt_with_arguments`);
    const prompt = await client.getPrompt({ name, arguments: { arg1: "salt", arg2: "pepper" } });
    return prompt.messages[0].content.text;
  },
  async progress() {
    const seen = [];
    await call("test_tool_with_progress", {}, { onprogress: (p) => seen.push(p.progress) });
    return seen;
  },
  async subscriptions() {
    const uri = await watched();
    const update = new Promise((resolve) =>
      client.setNotificationHandler("notifications/resources/updated", resolve),
    );
    await (modern
      ? client.listen({ resourceSubscriptions: [uri] })
      : client.subscribeResource({ uri }));
    await call("touch");
    return (await update).params.uri === uri;
  },
  async cancellation() {
    const control = new AbortController();
    const hanging = call("hang", { tag }, { signal: control.signal }).catch(() => {});
    await call("until", { event: `${tag} started` });
    control.abort();
    await hanging;
    return (await call("until", { event: `${tag} cancelled` })) === `${tag} cancelled`;
  },
};

const seen = { revision: client.getNegotiatedProtocolVersion() };
for (const step of steps) seen[step] = await run[step]();
await transport.terminateSession?.();
await client.close();
console.log(JSON.stringify(seen));
