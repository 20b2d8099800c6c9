// The conversation: its turns, how each can end, and what is saved of it.

import { streamChat } from "./api.js";
import { Composer } from "./composer.js";
import { loadConversation, saveConversation } from "./database.js";
import { byId, fields, offerFocus } from "./dom.js";
import { clearLog, markWithdrawn, removeWithdrawn, showTurn } from "./log.js";
import { remember } from "./memory.js";
import { dismissAnyProblem, dismissProblem, Problem, showProblem } from "./problems.js";
import { Reply } from "./reply.js";
import { questionOf, requestOf } from "./request.js";
import { followingEnd, scrollToEnd } from "./scroll.js";

const composer = new Composer(() => {
  dismissProblem("request");
  loaded.then(save);
});
let conversation = newConversation();
let replies = [];
let running = null; // the AbortController of the reply that is being written
const loaded = restore();

function newConversation() {
  return {
    messages: [],
    notes: {}, // each reply's last line, by its place in the messages
    tools: [], // those that a suggestion brought
    overrides: {}, // the settings that a suggestion brought, for the latest request
    openTurn: null, // the messages that have no whole reply yet: { added, isTyped, partialReply, note }
  };
}

export async function send() {
  await loaded;
  if (running || composer.isEmpty) return;
  const question = composer.question;
  composer.clear();
  takeTurn({ added: [question], isTyped: true });
}

/** It changes neither the message box nor the settings. */
export async function suggest({ prompt, tools = [], ...overrides }) {
  await loaded;
  if (running) return;
  conversation.tools = tools;
  takeTurn({ added: [questionOf(prompt)] }, overrides);
}

export function stop() {
  running?.abort();
}

export async function startNewChat() {
  await loaded;
  stop();
  conversation = newConversation();
  replies = [];
  remember("results", []);
  dismissAnyProblem();
  clearLog();
  save();
  byId("prompt").focus();
}

/** The request for what is typed, or else the latest one again. Both take the settings as they are now. */
export function currentRequest() {
  const { messages, tools, overrides, openTurn } = conversation;
  if (!composer.isEmpty) return requestOf([...messages, composer.question], tools, {});
  if (openTurn) return requestOf([...messages, ...openTurn.added], tools, overrides);
  if (messages.length) return requestOf(messages.slice(0, -1), tools, overrides);
  throw new Problem("There is no request to copy yet. Type a message first.", "request");
}

/** The user's later choice beats a suggestion's. */
export function dropOverride(name) {
  if (!(name in conversation.overrides)) return;
  delete conversation.overrides[name];
  save();
}

export function renderAnswers() {
  for (const reply of replies) reply.answer.render();
}

async function takeTurn({ added, isTyped }, overrides = {}) {
  if (running) return;
  const own = conversation;
  const reply = new Reply();
  reply.note = "Waiting for the model…";
  dismissAnyProblem();
  removeWithdrawn();
  const nodes = showTurn(added, reply);
  own.overrides = overrides;
  own.openTurn = { added, isTyped, partialReply: reply.message, note: "Cut short when the page closed." };
  save();
  const error = await streamInto(reply, [...own.messages, ...added]);
  if (own !== conversation) return; // A new chat has begun meanwhile.
  followingEnd(() => {
    const isUnanswered = reply.isEmpty && !reply.isWhole;
    if (isUnanswered) withdraw(reply, nodes, error);
    else keep(reply);
    if (error) showProblem(error);
  });
  save();
}

/** Returns the error that ended the reply, if one did. */
async function streamInto(reply, messages) {
  setRunning(new AbortController());
  try {
    const request = requestOf(messages, conversation.tools, conversation.overrides);
    for await (const chunk of streamChat(request, fields.key.value, running.signal)) {
      followingEnd(() => reply.take(chunk));
    }
    reply.isWhole = true;
    return null;
  } catch (error) {
    if (running.signal.aborted) {
      reply.note = "Stopped.";
      return null;
    }
    reply.note = "Cut short by an error.";
    return error;
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  for (const button of byId("suggestions").children) button.disabled = Boolean(running);
}

function keep(reply) {
  conversation.messages.push(...conversation.openTurn.added, reply.message);
  conversation.notes[conversation.messages.length - 1] = reply.note;
  conversation.openTurn = null;
  awaitUserAfter(reply);
}

/** An unanswered question goes back to the message box. If a new one is there, it stays in the log. */
function withdraw(reply, nodes, error) {
  const turn = conversation.openTurn;
  markWithdrawn(nodes);
  if (turn.isTyped && composer.isEmpty) {
    conversation.openTurn = null;
    composer.question = turn.added[0];
    if (error) removeWithdrawn();
  } else {
    turn.note = reply.note;
    const isQuestion = turn.added[0].role === "user"; // Tool results are sent again from their own form.
    if (isQuestion) reply.offerToAskAgain(() => takeTurn(turn, conversation.overrides));
  }
}

function awaitUserAfter(reply) {
  replies.at(-1)?.lock();
  replies.push(reply);
  if (reply.message.tool_calls) reply.askForResults((results) => takeTurn({ added: results }));
  else offerFocus(byId("prompt"));
}

async function save() {
  try {
    await saveConversation({ ...conversation, imageUrls: composer.imageUrls });
    dismissProblem("storage");
  } catch {
    const isWorthSaying = conversation.messages.length && !byId("notice").textContent;
    const message = "This browser could not save the conversation, so a reload will lose it.";
    if (isWorthSaying) showProblem(new Problem(message, "storage"));
  }
}

async function restore() {
  const { saved, isCopy } = await loadConversation().catch(() => ({}));
  if (!saved) return;
  const { imageUrls = [], ...rest } = saved;
  conversation = { ...newConversation(), ...rest }; // Release 0.1.0 saved only messages, notes and tools.
  composer.attach(imageUrls);
  showMessages();
  if (conversation.openTurn) showOpenTurn();
  scrollToEnd();
  if (isCopy) save();
}

function showMessages() {
  let added = [];
  conversation.messages.forEach((message, at) => {
    if (message.role !== "assistant") {
      added.push(message);
      return;
    }
    const reply = Reply.restored(message, conversation.notes[at]);
    replies.at(-1)?.showResults(added);
    showTurn(added, reply);
    awaitUserAfter(reply);
    added = [];
  });
}

function showOpenTurn() {
  const { added, partialReply, note } = conversation.openTurn;
  const reply = Reply.restored(partialReply, note);
  const nodes = showTurn(added, reply);
  if (reply.isEmpty) withdraw(reply, nodes);
  else keep(reply);
  save();
}

// This keeps what a reply has written so far.
addEventListener("pagehide", () => {
  if (running) save();
});
// The tab that was last looked at is the one that a new tab copies, and the last to be forgotten.
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) loaded.then(save);
});
