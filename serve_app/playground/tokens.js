// A figure's tokens, and a line below them about the chosen one. A tooltip would need a mouse.

import { element } from "./dom.js";

const MOVES = { ArrowLeft: -1, ArrowRight: 1 };

export function tokenCell(token, className, description) {
  const cell = element("span", { className, ariaHidden: "true" }, token.replaceAll("\n", "↵") || "·");
  cell.dataset.description = description;
  return cell;
}

export class Tokens {
  #canvas;
  #readout;
  #chosenAt = null;

  constructor(figure) {
    this.#canvas = figure.querySelector(".canvas");
    this.#readout = figure.querySelector(".readout");
    this.#canvas.onclick = (event) => this.#point(event);
    this.#canvas.onpointermove = (event) => this.#point(event);
    this.#canvas.onkeydown = (event) => this.#move(event);
  }

  /** The summary shows until a token is chosen. A choice keeps its position, so it can be followed through a replay. */
  replace(cells, summary) {
    this.#canvas.replaceChildren(...cells);
    this.#readout.textContent = summary;
    this.#choose(this.#chosenAt);
  }

  append(cells, summary) {
    this.#canvas.append(...cells);
    if (this.#chosenAt === null) this.#readout.textContent = summary;
  }

  #point(event) {
    this.#choose([...this.#canvas.children].indexOf(event.target));
  }

  #move(event) {
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    this.#readout.ariaLive = "polite"; // Any sooner, a screen reader would read out every step.
    this.#choose(this.#chosenAt === null ? 0 : this.#chosenAt + MOVES[event.key]);
    this.#canvas.querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
  }

  #choose(at) {
    const cell = this.#canvas.children[at];
    if (!cell) return;
    this.#chosenAt = at;
    this.#canvas.querySelector(".chosen")?.classList.remove("chosen");
    cell.classList.add("chosen");
    this.#readout.textContent = `“${cell.textContent}”: ${cell.dataset.description}`;
  }
}
