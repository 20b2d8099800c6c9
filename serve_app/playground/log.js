// The questions and replies on the page.

import { byId, element, thumbnail } from "./dom.js";
import { partsOf } from "./request.js";
import { scrollToEnd } from "./scroll.js";

const log = byId("log");

/** Shows the questions among `messages`, and the reply to them. Returns their nodes. */
export function showTurn(messages, reply) {
  const questions = messages.filter((message) => message.role === "user");
  const nodes = [...questions.map(bubbleOf), reply.node];
  log.append(...nodes);
  byId("welcome").hidden = true;
  scrollToEnd();
  return nodes;
}

/** They are no part of the conversation, and stay only until the next turn. */
export function markWithdrawn(nodes) {
  for (const node of nodes) node.classList.add("withdrawn");
}

export function removeWithdrawn() {
  for (const node of log.querySelectorAll(".withdrawn")) node.remove();
  byId("welcome").hidden = log.hasChildNodes();
}

export function clearLog() {
  log.replaceChildren();
  byId("welcome").hidden = false;
}

function bubbleOf(question) {
  const { text, imageUrls } = partsOf(question);
  return element("div", { className: "question text" }, ...imageUrls.map(thumbnail), text);
}
