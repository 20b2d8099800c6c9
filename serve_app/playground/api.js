// Talking to the server.

import { Problem, problemOf } from "./problems.js";

const ROOT = new URL("..", import.meta.url).href; // under any route prefix
const HEALTH_TIMEOUT_MS = 5000;
const DATA = "data: ";
export const CHAT_URL = `${ROOT}v1/chat/completions`;

export async function describeServer(key) {
  const [server, models] = await Promise.all([get("v1", key), get("v1/models", key)]);
  const adapters = models.data.filter((model) => model.parent && !/:(causal|diffusion)$/.test(model.id));
  return { ...server, adapters: adapters.map((model) => model.id) };
}

export async function health() {
  try {
    const response = await fetch(`${ROOT}v1/health`, { signal: AbortSignal.timeout(HEALTH_TIMEOUT_MS) });
    return (await response.json()).status ?? "unreachable";
  } catch {
    return "unreachable";
  }
}

export async function renderMarkdown(text, key) {
  const response = await post(`${ROOT}render_markdown`, { text }, key);
  return (await response.json()).html;
}

export async function* streamChat(body, key, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_drafts: true } };
  const response = await post(CHAT_URL, streamed, key, signal);
  for await (const line of linesOf(response)) {
    if (line === `${DATA}[DONE]`) return;
    if (!line.startsWith(DATA)) continue;
    const chunk = JSON.parse(line.slice(DATA.length));
    if (chunk.error) throw problemOf(chunk.error);
    yield chunk;
  }
  const advice = "Once the server is back, send your message again.";
  throw new Problem(`The connection closed before the reply's end. ${advice}`, "server");
}

/** A broken connection just ends the lines. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

async function get(path, key) {
  const response = await checked(fetch(ROOT + path, { headers: headersFor(key) }));
  return response.json();
}

function post(url, body, key, signal) {
  return checked(fetch(url, { method: "POST", headers: headersFor(key), body: JSON.stringify(body), signal }));
}

function headersFor(key) {
  const headers = { "content-type": "application/json" };
  if (/[^\x20-\xff]/.test(key)) throw new Problem("The API key has a character that cannot be sent.", "key");
  if (key) headers.authorization = `Bearer ${key}`;
  return headers;
}

async function checked(fetching) {
  const response = await fetching.catch(() => {
    throw new Problem("The server did not answer. Once it is back, try again.", "connection");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Problem("This server needs a valid API key. Enter it under Settings.", "key");
  const envelope = await response.json().catch(() => null);
  if (envelope?.error?.message) throw problemOf(envelope.error);
  throw new Problem(`The server answered ${response.status}.`, "server");
}
