// Talking to the server.

const API = new URL("../v1", import.meta.url).href; // under any route prefix
const CHAT = `${API}/chat/completions`;
const NUMBERS = ["num_inference_steps", "canvas_length", "entropy_bound", "confidence_threshold", "temperature", "seed", "max_tokens"];

/** A request for these messages, with the settings form's values. Throws if a JSON box does not parse. */
export function requestOf(messages, fields, extraTools = []) {
  const system = fields.system.value.trim();
  const body = { messages: system ? [{ role: "system", content: system }, ...messages] : messages };
  for (const name of NUMBERS) {
    if (fields[name].value !== "") body[name] = Number(fields[name].value);
  }
  if (fields.model.value) body.model = fields.model.value;
  if (fields.decoding.value) body.decoding = fields.decoding.value;
  if (fields.enable_thinking.checked) body.enable_thinking = true;
  const tools = [parsed(fields.tools, "The tools are") ?? []].flat();
  const nameOf = (tool) => (tool?.function ?? tool)?.name;
  tools.push(...extraTools.filter((extra) => !tools.some((tool) => nameOf(tool) === nameOf(extra))));
  if (tools.length) body.tools = tools;
  const schema = parsed(fields.schema, "The schema is");
  if (schema) body.response_format = { type: "json_schema", json_schema: { name: "answer", schema } };
  return body;
}

function parsed(field, subject) {
  try {
    return field.value.trim() ? JSON.parse(field.value) : null;
  } catch (error) {
    throw new Error(`${subject} not valid JSON: ${error.message}`);
  }
}

export async function describeServer(key) {
  const read = async (url) => (await checked(fetch(url, { headers: headersFor(key) }))).json();
  const [server, models] = await Promise.all([read(API), read(`${API}/models`)]);
  return { ...server, adapters: models.data.filter((model) => model.parent && !/:(causal|diffusion)$/.test(model.id)).map((model) => model.id) };
}

export async function health() {
  try {
    return (await (await fetch(`${API}/health`, { signal: AbortSignal.timeout(5000) })).json()).status;
  } catch {
    return "unreachable";
  }
}

export async function* streamChat(body, key, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_drafts: true } };
  const response = await checked(fetch(CHAT, { method: "POST", headers: headersFor(key), body: JSON.stringify(streamed), signal }));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  const next = () => reader.read().catch(() => ({ done: true }));
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply's end. Once the server is back, send your message again.");
}

/** The key itself is left out, since the command may be pasted anywhere. */
export function asCurl(body, key) {
  const quoted = `'${JSON.stringify(body).replaceAll("'", "'\\''")}'`;
  const authorization = key ? ' -H "Authorization: Bearer $OPENAI_API_KEY"' : "";
  const curl = `curl ${CHAT} -H 'Content-Type: application/json'${authorization}`;
  // Linux limits a program's argument to 128 KiB, and the shell's own printf has no such limit.
  return new Blob([quoted]).size < 100_000 ? `${curl} -d ${quoted}` : `printf %s ${quoted} | ${curl} -d @-`;
}

function headersFor(key) {
  return { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
}

async function checked(fetching) {
  const response = await fetching.catch(() => {
    throw new Error("The server did not answer. Once it is back, try again.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs a valid API key. Enter it under Settings.");
  const envelope = await response.json().catch(() => null);
  throw new Error(envelope?.error?.message ?? `The server answered ${response.status}.`);
}
