// A reply's drafts: shown as they come, and kept for replay.

import { tokenCell, Tokens } from "./tokens.js";

export class Painting {
  #blocks = new Map();

  constructor(figure) {
    this.figure = figure;
    this.tokens = new Tokens(figure);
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
    const cells = draft.tokens.map((token, at) => cellOf(token, draft.confidence[at], draft.accepted[at]));
    const mean = draft.confidence.reduce((sum, each) => sum + each, 0) / draft.confidence.length;
    this.tokens.replace(cells, `${percent(mean)} sure on average. Pick a token.`);
  }
}

function cellOf(token, confidence, isAccepted) {
  const verdict = isAccepted ? "accepted" : "not accepted";
  const cell = tokenCell(token, "", `${percent(confidence)} sure, ${verdict}`);
  cell.classList.toggle("accepted", isAccepted);
  cell.style.setProperty("--confidence", percent(confidence));
  return cell;
}

function percent(fraction) {
  return `${Math.round(100 * fraction)}%`;
}
