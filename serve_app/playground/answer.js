// A reply's text. It shows at once as it was written, and the server's rendering of its Markdown catches up.

import { renderMarkdown } from "./api.js";
import { copyButton, element, fields, sleep } from "./dom.js";
import { followingEnd } from "./scroll.js";

const JSON_OBJECT = /^\s*\{\s*("|\}|$)/;
const JSON_ARRAY = /^\s*\[(\s*(["{[]|$)|[\d\s,.-]*\]\s*$)/;
// Each rendering takes the whole text, so a long one is sent less often.
const SHORTEST_PAUSE_MS = 250;
const PAUSE_MS_PER_CHARACTER = 0.02;

export class Answer {
  #node;
  #text = "";
  #renderedLength = 0;
  #isRendering = false;
  #isWanted = false; // since the last attempt began
  #unrendered = element("span", { className: "unrendered" });
  #blocksHtml = [];

  constructor(node) {
    this.#node = node;
  }

  append(text) {
    this.#text += text;
    this.#showUnrendered();
    this.render();
  }

  /** If the server cannot render, the text stays as it was written until this is called again. */
  async render() {
    this.#isWanted = true;
    if (this.#isRendering) return;
    this.#isRendering = true;
    while (this.#isWanted && this.#renderedLength < this.#text.length) {
      this.#isWanted = false;
      const text = this.#text;
      const blocks = await blocksOf(text).catch(() => null);
      if (blocks) followingEnd(() => this.#show(blocks, text.length));
      await sleep(Math.max(SHORTEST_PAUSE_MS, PAUSE_MS_PER_CHARACTER * text.length));
    }
    this.#isRendering = false;
  }

  /** Blocks that have not changed stay as they are, and so does a selection in them. */
  #show(blocks, length) {
    const html = blocks.map((block) => block.outerHTML);
    let same = 0;
    while (same < html.length && html[same] === this.#blocksHtml[same]) same++;
    this.#unrendered.remove();
    while (this.#node.children.length > same) this.#node.lastChild.remove();
    this.#node.append(...blocks.slice(same));
    this.#blocksHtml = html;
    this.#renderedLength = length;
    this.#showUnrendered();
  }

  /** It continues the last line where it can, so that it does not jump when it is rendered. */
  #showUnrendered() {
    this.#unrendered.textContent = this.#text.slice(this.#renderedLength);
    if (!this.#unrendered.textContent || this.#node.contains(this.#unrendered)) return;
    const lines = this.#node.lastElementChild?.querySelectorAll("li, p, pre > code") ?? [];
    const lastLine = lines[lines.length - 1] ?? this.#node.querySelector(":scope > :is(p, .text):last-child");
    (lastLine ?? this.#node).append(this.#unrendered);
  }
}

async function blocksOf(text) {
  if (JSON_OBJECT.test(text) || JSON_ARRAY.test(text)) return [element("div", { className: "code text" }, text)];
  // The server has escaped all that the model wrote.
  const { content } = element("template", { innerHTML: await renderMarkdown(text, fields.key.value) });
  content.querySelectorAll("a").forEach(openElsewhere);
  content.querySelectorAll("pre").forEach(addCaption);
  content.querySelectorAll("table").forEach(letScroll);
  return [...content.children];
}

function openElsewhere(link) {
  Object.assign(link, { title: link.href, target: "_blank", rel: "noreferrer" });
}

function addCaption(pre) {
  const code = pre.firstElementChild;
  code.textContent = code.textContent.replace(/\n$/, "");
  const language = element("span", {}, code.className.replace("language-", ""));
  const button = copyButton("Copy", () => code.textContent);
  const caption = element("figcaption", { className: "quiet" }, language, button);
  pre.tabIndex = 0;
  wrap(pre, element("figure", { className: "listing" }, caption));
}

function letScroll(table) {
  wrap(table, element("div", { className: "table", tabIndex: 0 }));
}

function wrap(node, wrapper) {
  node.replaceWith(wrapper);
  wrapper.append(node);
}
