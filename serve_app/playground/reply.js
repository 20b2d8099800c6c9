// One reply on the page, built from a stream's chunks.

import { Answer } from "./answer.js";
import { byId, copyButton, element, offerFocus } from "./dom.js";
import { recall, remember } from "./memory.js";
import { Painting } from "./painting.js";
import { Passes } from "./passes.js";

export class Reply {
  message = { role: "assistant", content: "" };
  isWhole = false;

  constructor() {
    this.node = byId("reply").content.firstElementChild.cloneNode(true);
    this.answer = new Answer(this.#part(".answer"));
    this.painting = new Painting(this.#part(".painting"));
    this.passes = new Passes(this.#part(".passes"));
    copyButton("Copy reply", () => this.message.content, this.#part(".copy"));
  }

  /** As it was when it ended, without its drafts. */
  static restored(message, note) {
    const reply = new Reply();
    reply.take({ choices: [{ delta: message }] });
    reply.note = note ?? "";
    return reply;
  }

  /** The line below the reply. */
  get note() {
    return this.#part(".stats").textContent;
  }

  set note(text) {
    this.#part(".stats").textContent = text;
  }

  get isEmpty() {
    return !this.message.content && !this.message.reasoning_content && !this.message.tool_calls;
  }

  take(chunk) {
    const { delta, finish_reason } = chunk.choices[0];
    if (chunk.draft) this.painting.add(chunk.draft);
    if (chunk.passes) this.passes.add(chunk.passes);
    if (delta.reasoning_content) this.#addReasoning(delta.reasoning_content);
    if (delta.content) this.#addContent(delta.content);
    for (const call of delta.tool_calls ?? []) this.#addCall(call);
    if (!delta.role) this.note = "";
    if (chunk.timings) this.note = statsOf(chunk.timings, finish_reason);
  }

  offerToAskAgain(askAgain) {
    this.#part(".again").hidden = false;
    this.#part(".again").onclick = askAgain;
  }

  /** Calls `submit` with the tool messages when the user sends the results. */
  askForResults(submit) {
    const form = this.#part(".calls");
    this.showResults(recall("results") ?? []);
    offerFocus(form.querySelector("textarea"));
    form.oninput = () => remember("results", this.#results());
    form.onsubmit = (event) => {
      event.preventDefault();
      submit(this.#results());
    };
  }

  /** Fills in each of these tool messages that answers one of this reply's calls. */
  showResults(results) {
    for (const box of this.#resultBoxes()) {
      const result = results.find((each) => each.tool_call_id === box.name);
      if (result) box.value = result.content;
    }
  }

  /** Once the conversation has gone on, the results cannot be changed. */
  lock() {
    for (const box of this.#resultBoxes()) box.readOnly = true;
    this.#part(".calls button").hidden = true;
  }

  #addReasoning(text) {
    this.message.reasoning_content ??= "";
    this.message.reasoning_content += text;
    this.#part(".reasoning").hidden = false;
    this.#part(".reasoning .text").append(text);
  }

  #addContent(text) {
    this.message.content += text;
    this.answer.append(text);
    this.#part(".copy").hidden = false;
  }

  #addCall(call) {
    this.message.tool_calls ??= [];
    this.message.tool_calls.push(call);
    const { name, arguments: json, input } = call.function ?? call.custom;
    const box = element("textarea", { name: call.id, rows: 1, placeholder: "The tool's result" });
    const label = element("label", { className: "code text" }, `${name}(${json ?? input})`, box);
    this.#part(".calls").hidden = false;
    this.#part(".calls button").before(label);
  }

  #results() {
    return this.#resultBoxes().map((box) => ({ role: "tool", tool_call_id: box.name, content: box.value }));
  }

  #resultBoxes() {
    return [...this.node.querySelectorAll(".calls textarea")];
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

function statsOf(timings, finishReason) {
  let work = counted(timings.steps, "step");
  if (timings.blocks) work = `${counted(timings.blocks, "block")}, ${work}`;
  const stats = [`${Math.round(timings.predicted_per_second)} tokens/s`];
  stats.push(`${counted(timings.predicted_n, "token")} in ${work}`);
  if (timings.draft_n) stats.push(`${timings.draft_n_accepted} of ${timings.draft_n} drafted tokens kept`);
  stats.push(`${timings.cache_n} of ${timings.cache_n + timings.prompt_n} prompt tokens cached`);
  if (timings.repairs) stats.push(counted(timings.repairs, "repair"));
  if (finishReason === "length") stats.push("cut by the token limit");
  return stats.join(" · ");
}

function counted(count, noun) {
  return count === 1 ? `1 ${noun}` : `${count} ${noun}s`;
}
