// A request's body, from its messages and the settings.

import { fields } from "./dom.js";
import { Problem } from "./problems.js";

const NUMBERS = [
  "num_inference_steps",
  "canvas_length",
  "entropy_bound",
  "confidence_threshold",
  "temperature",
  "seed",
  "max_tokens",
];

/** Throws if a JSON box does not parse. */
export function requestOf(messages, extraTools, overrides) {
  const body = { messages: [...messages] };
  const system = fields.system.value.trim();
  if (system) body.messages.unshift({ role: "system", content: system });
  for (const name of NUMBERS) {
    if (fields[name].value !== "") body[name] = Number(fields[name].value);
  }
  if (fields.model.value) body.model = fields.model.value;
  if (fields.decoding.value) body.decoding = fields.decoding.value;
  if (fields.enable_thinking.checked) body.enable_thinking = true;
  const tools = toolsWith(extraTools);
  if (tools.length) body.tools = tools;
  const schema = parsed(fields.schema, "The schema is");
  if (schema) body.response_format = { type: "json_schema", json_schema: { name: "answer", schema } };
  return { ...body, ...overrides };
}

export function questionOf(text, imageUrls = []) {
  if (!imageUrls.length) return { role: "user", content: text };
  const images = imageUrls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...images, { type: "text", text }] };
}

export function partsOf({ content }) {
  if (typeof content === "string") return { text: content, imageUrls: [] };
  const imageUrls = content.slice(0, -1).map((part) => part.image_url.url);
  return { text: content.at(-1).text, imageUrls };
}

function toolsWith(extraTools) {
  const nameOf = (tool) => (tool?.function ?? tool)?.name;
  const own = [parsed(fields.tools, "The tools are") ?? []].flat();
  const ownNames = own.map(nameOf);
  return [...own, ...extraTools.filter((tool) => !ownNames.includes(nameOf(tool)))];
}

function parsed(field, subject) {
  if (!field.value.trim()) return null;
  try {
    return JSON.parse(field.value);
  } catch (error) {
    throw new Problem(`${subject} not valid JSON: ${error.message}`, field.name);
  }
}
