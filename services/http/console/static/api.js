// Talks to the gateway. The token stays in this tab, and travels only in a header.

const MODERN = "2026-07-28";
const TARGET = "target-mqtt-client-id";
const PATIENCE_MS = 15_000;

export class SignedOut extends Error {}

export const gateway = {}; // The latest overview.

const bearer = (token = sessionStorage.token) => ({ Authorization: `Bearer ${token}` });

async function send(path, options) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`console/api/${path}`, { headers: bearer(), signal, ...options })
    .catch(() => Promise.reject(new Error("The gateway does not answer.")));
  if (response.status === 401) throw new SignedOut("The token is wrong or has expired.");
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

export const get = (path, query = {}) => send(`${path}?${new URLSearchParams(query)}`);
export const post = (path, body) => send(path, { method: "POST", body: JSON.stringify(body) });

// Wraps `get` so that an answer which a later request has overtaken comes out as undefined.
export function latest(path) {
  let newest = 0;
  return async (query) => {
    const own = ++newest;
    const answer = await get(path, query);
    return own === newest ? answer : undefined;
  };
}

const utf8 = (text) => String.fromCharCode(...new TextEncoder().encode(text));

function headerValue(value) {
  const text = String(value);
  const plain = /^[!-~]([ -~]*[!-~])?$/.test(text) && !text.startsWith("=?base64?");
  return plain ? text : `=?base64?${btoa(utf8(text))}?=`;
}

// One `tools/call` at the MCP endpoint, as any client makes it. Gives the JSON-RPC response.
export async function callTool(entry, values, target, more) {
  const params = { name: entry.listed, arguments: { ...values }, ...more };
  params._meta = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientInfo": { name: "trunkline-console", version: gateway.version },
    "io.modelcontextprotocol/clientCapabilities": { elicitation: { form: {} } },
  };
  const headers = {
    ...bearer(),
    Accept: "application/json, text/event-stream",
    "Content-Type": "application/json",
    "MCP-Protocol-Version": MODERN,
    "Mcp-Method": "tools/call",
    "Mcp-Name": entry.listed,
  };
  for (const [name, path] of entry.mirrors) {
    const value = path.reduce((holder, key) => holder?.[key], values);
    if (value != null) headers[`Mcp-Param-${name}`] = headerValue(value);
  }
  if (target && gateway.target_from === "tool_params") params.arguments[TARGET] = target;
  if (target && gateway.target_from === "http_headers") headers[TARGET] = utf8(target);
  if (target && gateway.target_from === "jwt_claims") {
    Object.assign(headers, bearer((await post("token", { name: target })).token));
  }
  const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method: "tools/call", params });
  try {
    const response = await fetch(`.${gateway.path}`, { method: "POST", headers, body });
    const text = await response.text();
    const events = text.split("\n").filter((line) => line.startsWith("data:"));
    return JSON.parse(text.startsWith("{") ? text : events.at(-1).slice("data:".length));
  } catch {
    throw new Error("No answer came from the gateway. The call may have run.");
  }
}
