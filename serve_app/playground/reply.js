// One reply on the page, built from a stream's chunks.

import { markdown } from "./markdown.js";
import { copyButton, element, offerFocus } from "./dom.js";
import { Painting } from "./painting.js";
import { showPasses } from "./passes.js";

export class Reply {
  message = { role: "assistant", content: "" };

  constructor() {
    this.node = document.querySelector("#reply").content.firstElementChild.cloneNode(true);
    this.painting = new Painting(this.#part(".painting"));
    copyButton("Copy reply", () => this.message.content, this.#part(".copy"));
  }

  /** As it was when it ended, without its drafts. */
  static restored(message, note, results) {
    const reply = new Reply();
    reply.take({ choices: [{ delta: message }] });
    reply.note(note);
    reply.node.querySelectorAll(".calls textarea").forEach((box, at) => (box.value = results[at] ?? ""));
    return reply;
  }

  get noted() {
    return this.#part(".stats").textContent;
  }

  get isEmpty() {
    return !this.message.content && !this.message.reasoning_content && !this.message.tool_calls;
  }

  take(chunk) {
    const { delta, finish_reason } = chunk.choices[0];
    if (chunk.draft) this.painting.add(chunk.draft);
    if (chunk.passes) showPasses(this.#part(".passes"), chunk.passes);
    if (delta.reasoning_content) {
      this.message.reasoning_content = (this.message.reasoning_content ?? "") + delta.reasoning_content;
      this.#part(".reasoning").hidden = false;
      this.#part(".reasoning .text").append(delta.reasoning_content);
    }
    if (delta.content) {
      this.message.content += delta.content;
      this.#showAnswer();
      this.#part(".copy").hidden = false;
    }
    for (const call of delta.tool_calls ?? []) this.#addCall(call);
    if (chunk.timings) this.note(statsOf(chunk.timings) + (finish_reason === "length" ? " · cut by the token limit" : ""));
  }

  note(text) {
    this.#part(".stats").textContent = text;
  }

  /** Calls `submit` with the tool messages when the user sends the results. */
  askForResults(submit) {
    const form = this.#part(".calls");
    offerFocus(form.querySelector("textarea"));
    form.onsubmit = (event) => {
      event.preventDefault();
      const boxes = [...form.querySelectorAll("textarea")];
      submit(boxes.map((box, at) => ({ role: "tool", tool_call_id: this.message.tool_calls[at].id, content: box.value })));
    };
  }

  /** Once the conversation has gone on, the results cannot be changed. */
  lock() {
    for (const box of this.#part(".calls").querySelectorAll("textarea")) box.readOnly = true;
    this.#part(".calls button").hidden = true;
  }

  /** Blocks that have not changed stay as they are, and so does a selection in them. */
  #showAnswer() {
    const [answer, nodes] = [this.#part(".answer"), markdown(this.message.content)];
    let same = 0;
    while (same < nodes.length && nodes[same].isEqualNode(answer.children[same] ?? null)) same++;
    while (answer.children.length > same) answer.lastChild.remove();
    answer.append(...nodes.slice(same));
  }

  #addCall(call) {
    (this.message.tool_calls ??= []).push(call);
    const { name, arguments: json, input } = call.function ?? call.custom;
    const box = element("textarea", { rows: 1, placeholder: "The tool's result" });
    this.#part(".calls").hidden = false;
    this.#part(".calls button").before(element("label", { className: "code text" }, `${name}(${json ?? input})`, box));
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

function statsOf(timings) {
  const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  const blocks = timings.blocks ? `${counted(timings.blocks, "block")}, ` : "";
  return [
    `${Math.round(timings.predicted_per_second)} tokens/s`,
    `${counted(timings.predicted_n, "token")} in ${blocks}${counted(timings.steps, "step")}`,
    ...(timings.draft_n ? [`${timings.draft_n_accepted} of ${timings.draft_n} drafted tokens kept`] : []),
    `${timings.cache_n} of ${timings.cache_n + timings.prompt_n} prompt tokens cached`,
    ...(timings.repairs ? [counted(timings.repairs, "repair")] : []),
  ].join(" · ");
}
