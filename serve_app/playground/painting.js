// A reply's drafts: shown as they come, and kept for replay.

import { element } from "./dom.js";

export class Painting {
  #blocks = new Map();

  constructor(figure) {
    this.figure = figure;
    this.canvas = figure.querySelector(".canvas");
    this.picker = figure.querySelector("select");
    this.slider = figure.querySelector("input");
    this.picker.onchange = () => this.#open(this.picker.value);
    this.slider.oninput = () => this.#draw();
  }

  add(draft) {
    const block = String(draft.block);
    if (!this.#blocks.has(block)) {
      this.#blocks.set(block, []);
      this.picker.append(new Option(draft.block + 1, block));
    }
    this.#blocks.get(block).push(draft);
    this.figure.hidden = false;
    this.#open(block);
  }

  #open(block) {
    this.picker.value = block;
    this.slider.max = this.#blocks.get(block).length - 1;
    this.slider.value = this.slider.max;
    this.#draw();
  }

  #draw() {
    const draft = this.#blocks.get(this.picker.value)[this.slider.value];
    this.figure.querySelector(".step").textContent = `Step ${draft.step}`;
    this.slider.ariaValueText = `Step ${draft.step}`;
    this.canvas.replaceChildren(...draft.tokens.map((token, at) => cell(token, draft.confidence[at], draft.accepted[at])));
  }
}

function cell(token, confidence, accepted) {
  const percent = `${Math.round(100 * confidence)}%`;
  const span = element("span", { className: accepted ? "accepted" : "", title: percent }, token.replaceAll("\n", "↵") || "·");
  span.style.setProperty("--confidence", percent);
  return span;
}
