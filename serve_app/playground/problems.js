// Errors in the page's words, each shown until its cause may be gone.

import { byId, fields } from "./dom.js";

const SCHEMA_PATH = /^response_format(\.json_schema)?(\.schema)?/;
let shownCause = null;

/** The cause is a setting's name, or else "request", "connection", "server" or "storage". */
export class Problem extends Error {
  constructor(message, cause) {
    super(message, { cause });
  }
}

/** The server names a request's fields, but the user knows only the labels of the settings. */
export function problemOf({ message, type, param, code }) {
  if (code === "context_length_exceeded") {
    const counts = message.replace(/^prompt is too long: /, "");
    const advice = "Shorten the message, or start a new chat.";
    return new Problem(`The conversation is too long (${counts}). ${advice}`, "request");
  }
  const [name, ...path] = (param ?? "").replace(SCHEMA_PATH, "schema").split(".");
  const field = fields.namedItem(name);
  const reason = message.replace(`${param}: `, "");
  if (!field) return new Problem(withLabels(reason), type === "server_error" ? "server" : "request");
  if (reason.startsWith(`${name} `)) return new Problem(labelOf(field) + reason.slice(name.length), field.name);
  const place = path.length ? `, at ${path.join(".")}` : "";
  return new Problem(`${labelOf(field)}${place}: ${withLabels(reason)}`, field.name);
}

export function showProblem(problem) {
  shownCause = problem.cause ?? "request";
  byId("notice").textContent = problem.message;
}

/** Returns whether the problem on show had one of these causes. */
export function dismissProblem(...causes) {
  if (!causes.includes(shownCause)) return false;
  dismissAnyProblem();
  return true;
}

export function dismissAnyProblem() {
  shownCause = null;
  byId("notice").textContent = "";
}

function labelOf(field) {
  if (field.name === "model") return "Model"; // Its picker is outside the form.
  const texts = [...field.labels[0].childNodes].filter((node) => node instanceof Text);
  return texts.map((node) => node.data).join("").trim();
}

function withLabels(text) {
  return text.replace(/\b[a-z]+(_[a-z]+)+\b/g, (name) => {
    const field = fields.namedItem(name);
    return field ? labelOf(field) : name;
  });
}
