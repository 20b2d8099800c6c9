// The conversation, and the controls that drive it.

import { asCurl, describeServer, requestOf, streamChat } from "./api.js";
import { element } from "./dom.js";
import { Reply } from "./reply.js";
import { SUGGESTIONS } from "./suggestions.js";

const $ = (id) => document.getElementById(id);
const fields = $("options").elements;
let messages = [];
let images = [];
let lastReply = null;
let lastRequest = null;
let running = null;

function notify(text = "") {
  $("notice").textContent = text;
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

/** Returns whether the conversation went on. If not, it is as it was, so that nothing typed is lost. */
async function continueWith(added, shown = []) {
  const reply = new Reply();
  const controller = new AbortController();
  const before = messages;
  notify();
  setRunning(controller);
  $("log").append(...shown, reply.node);
  try {
    lastRequest = requestOf([...messages, ...added], fields);
    for await (const chunk of streamChat(lastRequest, fields.key.value, controller.signal)) {
      const { scrollTop, scrollHeight, clientHeight } = $("scroller");
      $("welcome").hidden = true;
      reply.take(chunk);
      if (chunk.choices[0].delta.role || scrollHeight - scrollTop - clientHeight < 80) $("scroller").scrollTop = $("scroller").scrollHeight;
    }
  } catch (error) {
    reply.note(controller.signal.aborted ? "Stopped." : "Cut short by an error.");
    if (!controller.signal.aborted) notify(error.message);
    if (reply.isEmpty && !controller.signal.aborted) {
      for (const node of [...shown, reply.node]) node.remove();
      return false;
    }
  } finally {
    setRunning(null);
  }
  if (messages !== before) return true; // A new chat has begun meanwhile.
  messages = [...messages, ...added, reply.message];
  lastReply?.lock();
  lastReply = reply;
  if (reply.message.tool_calls) reply.askForResults((results) => running || continueWith(results));
  else $("prompt").focus();
  return true;
}

function questionOf(text, urls) {
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  return { role: "user", content: urls.length ? parts : text };
}

async function send() {
  const [text, urls] = [$("prompt").value, images];
  if (running || (!text.trim() && !urls.length)) return;
  $("prompt").value = "";
  showImages([]);
  const bubble = element("div", { className: "question text" }, ...urls.map(thumbnail), text);
  if (!(await continueWith([questionOf(text, urls)], [bubble]))) {
    $("prompt").value = text + $("prompt").value;
    showImages([...urls, ...images]);
  }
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

async function copyCurl() {
  try {
    const typed = $("prompt").value.trim() || !lastRequest;
    const body = typed ? requestOf([...messages, questionOf($("prompt").value || "Hello", images)], fields) : lastRequest;
    const command = asCurl(body, fields.key.value);
    // Browsers offer the clipboard only on HTTPS and localhost.
    if (!navigator.clipboard) return void window.prompt("Copy this command:", command);
    await navigator.clipboard.writeText(command);
    $("curl").textContent = "Copied";
    setTimeout(() => ($("curl").textContent = "Copy as curl"), 1500);
  } catch (error) {
    notify(error.message);
  }
}

function clear() {
  running?.abort();
  [messages, lastReply, lastRequest] = [[], null, null];
  $("log").replaceChildren();
  $("welcome").hidden = false;
  $("prompt").focus();
}

function suggest({ prompt, think = false, tools, decoding }) {
  if (decoding) fields.decoding.value = decoding;
  fields.enable_thinking.checked = think;
  fields.tools.value = tools ? JSON.stringify(tools) : "";
  $("prompt").value = prompt;
  send();
}

async function greet() {
  try {
    const server = await describeServer(fields.key.value);
    $("model").textContent = server.model;
    $("demo").hidden = !server.demo;
    notify();
  } catch (error) {
    notify(error.message);
  }
}

$("composer").onsubmit = (event) => (event.preventDefault(), send());
$("options").onsubmit = (event) => event.preventDefault();
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) (event.preventDefault(), send());
};
$("prompt").onpaste = (event) => attach([...event.clipboardData.files].filter((file) => file.type.startsWith("image/")));
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
$("stop").onclick = () => running?.abort();
$("attach").onclick = () => $("files").click();
$("files").onchange = () => (attach($("files").files), ($("files").value = ""));
$("curl").onclick = copyCurl;
$("clear").onclick = clear;
fields.key.onchange = greet;
$("suggestions").append(...SUGGESTIONS.map((each) => element("button", { type: "button", onclick: () => suggest(each) }, each.prompt)));
$("settings").open = !matchMedia("(max-width: 46rem)").matches;
greet();
