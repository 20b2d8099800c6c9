// The conversation, and the controls that drive it.

import { asCurl, describeServer, requestOf, streamChat } from "./api.js";
import { copyButton, element, offerFocus } from "./dom.js";
import { loadConversation, rememberFields, saveConversation, setField } from "./memory.js";
import { Reply } from "./reply.js";
import { watchStatus } from "./status.js";
import { SUGGESTIONS } from "./suggestions.js";

const $ = (id) => document.getElementById(id);
const fields = $("options").elements;
// `notes` are the replies' last lines, by their place. `tools` are those that a suggestion brought.
const newConversation = () => ({ messages: [], notes: {}, tools: [] });
let conversation = newConversation();
let images = [];
let lastReply = null;
let lastRequest = null;
let running = null;
let greetingFailed = false;

function notify(text = "") {
  $("notice").textContent = text;
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

function save() {
  saveConversation(conversation).catch(() => notify("This browser could not save the conversation, so a reload will lose it."));
}

/** Returns whether the conversation went on. If not, it is as it was, so that nothing typed is lost. */
async function continueWith(added, overrides = {}) {
  const [own, reply, controller] = [conversation, new Reply(), new AbortController()];
  const shown = [...added.filter((message) => message.role === "user").map(bubbleOf), reply.node];
  notify();
  setRunning(controller);
  for (const node of $("log").querySelectorAll(".withdrawn")) node.remove();
  $("log").append(...shown);
  try {
    lastRequest = { ...requestOf([...own.messages, ...added], fields, own.tools), ...overrides };
    for await (const chunk of streamChat(lastRequest, fields.key.value, controller.signal)) show(reply, chunk);
  } catch (error) {
    reply.note(controller.signal.aborted ? "Stopped." : "Cut short by an error.");
    if (!controller.signal.aborted) notify(error.message);
    if (reply.isEmpty && own === conversation) {
      for (const node of shown) controller.signal.aborted ? node.classList.add("withdrawn") : node.remove();
      return false;
    }
  } finally {
    setRunning(null);
  }
  if (own !== conversation) return true; // A new chat has begun meanwhile.
  own.messages.push(...added, reply.message);
  own.notes[own.messages.length - 1] = reply.noted;
  save();
  awaitUserAfter(reply);
  return true;
}

function show(reply, chunk) {
  const { scrollTop, scrollHeight, clientHeight } = $("scroller");
  $("welcome").hidden = true;
  reply.take(chunk);
  if (chunk.choices[0].delta.role || scrollHeight - scrollTop - clientHeight < 80) $("scroller").scrollTop = $("scroller").scrollHeight;
}

function awaitUserAfter(reply) {
  lastReply?.lock();
  lastReply = reply;
  if (reply.message.tool_calls) reply.askForResults((results) => running || continueWith(results));
  else offerFocus($("prompt"));
}

function restore(saved) {
  conversation = saved;
  saved.messages.forEach((message, at) => {
    if (message.role === "user") $("log").append(bubbleOf(message));
    if (message.role !== "assistant") return;
    const results = saved.messages.slice(at + 1, at + 1 + (message.tool_calls?.length ?? 0)).filter((each) => each.role === "tool");
    const reply = Reply.restored(message, saved.notes[at], results.map((result) => result.content));
    $("log").append(reply.node);
    awaitUserAfter(reply);
  });
  $("welcome").hidden = saved.messages.length > 0;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function questionOf(text, urls) {
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  return { role: "user", content: urls.length ? parts : text };
}

function bubbleOf({ content }) {
  const parts = typeof content === "string" ? [content] : content.map((part) => part.text ?? thumbnail(part.image_url.url));
  return element("div", { className: "question text" }, ...parts);
}

async function send() {
  const [text, urls] = [$("prompt").value, images];
  if (running || (!text.trim() && !urls.length)) return;
  $("prompt").value = ""; // It stays saved until it has been answered, in case of a reload.
  showImages([]);
  const wentOn = await continueWith([questionOf(text, urls)]);
  setField($("prompt"), (wentOn ? "" : text) + $("prompt").value);
  if (!wentOn) showImages([...urls, ...images]);
}

function thumbnail(url) {
  return element("img", { src: url, alt: "An attached image" });
}

function showImages(urls) {
  images = urls;
  const remover = (url, at) => {
    const onclick = () => showImages(images.filter((_, other) => other !== at));
    return element("button", { type: "button", title: "Remove", ariaLabel: "Remove this image", onclick }, thumbnail(url));
  };
  $("attachments").replaceChildren(...urls.map(remover));
}

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => showImages([...images, reader.result]);
    reader.readAsDataURL(file);
  }
}

function curlCommand() {
  try {
    const typed = $("prompt").value.trim() || !lastRequest;
    const messages = [...conversation.messages, questionOf($("prompt").value || "Hello", images)];
    return asCurl(typed ? requestOf(messages, fields, conversation.tools) : lastRequest, fields.key.value);
  } catch (error) {
    notify(error.message);
    return null;
  }
}

function clear() {
  running?.abort();
  [conversation, lastReply, lastRequest] = [newConversation(), null, null];
  save();
  $("log").replaceChildren();
  $("welcome").hidden = false;
  $("prompt").focus();
}

/** It changes neither the message box nor the settings. */
function suggest({ prompt, tools = [], ...overrides }) {
  if (running) return;
  conversation.tools = tools;
  continueWith([questionOf(prompt, [])], overrides);
}

async function greet() {
  try {
    const server = await describeServer(fields.key.value);
    const chosen = fields.model.value;
    $("models").replaceChildren(new Option(server.model, ""), ...server.adapters.map((name) => new Option(name)));
    $("models").value = server.adapters.includes(chosen) ? chosen : "";
    fields.model.value = $("models").value;
    $("demo").hidden = !server.demo;
    if (greetingFailed) notify();
    greetingFailed = false;
  } catch (error) {
    greetingFailed = true;
    notify(error.message);
  }
}

rememberFields([...$("options").querySelectorAll("[name]"), $("prompt")]);
$("composer").onsubmit = (event) => (event.preventDefault(), send());
$("options").onsubmit = (event) => event.preventDefault();
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) (event.preventDefault(), send());
};
$("prompt").onpaste = (event) => attach([...event.clipboardData.files].filter((file) => file.type.startsWith("image/")));
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
$("stop").onclick = (event) => event.detail > 1 || running?.abort(); // A double click on Send ends on this button.
$("attach").onclick = () => $("files").click();
$("files").onchange = () => (attach($("files").files), ($("files").value = ""));
$("models").onchange = () => setField(fields.model, $("models").value);
copyButton("Copy as curl", curlCommand, $("curl"));
$("clear").onclick = clear;
fields.key.onchange = greet;
$("suggestions").append(...SUGGESTIONS.map((each) => element("button", { type: "button", onclick: () => suggest(each) }, each.prompt)));
$("settings").open = !matchMedia("(max-width: 46rem)").matches;
loadConversation().then((saved) => saved && !running && !conversation.messages.length && restore(saved), () => {});
watchStatus($("status"), greet);
